"""Generated objects with labelled parts, so that the demo and the tests need no download."""

from point2vec.datasets.shapes.catalogue import PARTS, generate

__all__ = ["PARTS", "generate"]
