"""From a file to its points."""

from point2vec.formats.companions import is_companion
from point2vec.formats.limits import MAX_POINTS
from point2vec.formats.reading import SUFFIXES, read_cloud, read_points

__all__ = ["MAX_POINTS", "SUFFIXES", "is_companion", "read_cloud", "read_points"]
