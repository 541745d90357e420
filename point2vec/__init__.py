"""Self-supervised learning on point clouds.

The public interface is the names in `__all__` and the command line. All else is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from point2vec.threads import configure_threads as _configure_threads

if TYPE_CHECKING:
    from point2vec import callbacks, ops, plugins
    from point2vec.cloud import Cloud
    from point2vec.datasets.items import collate
    from point2vec.errors import Point2VecWarning, UserError
    from point2vec.formats import read_cloud, read_points
    from point2vec.inference.model import Model, load
    from point2vec.tasks import Classify, Pretrain, Segment, SegmentScenes
    from point2vec.training.datamodule import DataModule

__version__ = "0.2.0"
__all__ = [
    "Classify",
    "Cloud",
    "DataModule",
    "Model",
    "Point2VecWarning",
    "Pretrain",
    "Segment",
    "SegmentScenes",
    "UserError",
    "callbacks",
    "collate",
    "load",
    "ops",
    "plugins",
    "read_cloud",
    "read_points",
]

_SUBMODULES = ("callbacks", "ops", "plugins")
_HOMES = {
    "Classify": "tasks",
    "Cloud": "cloud",
    "DataModule": "training.datamodule",
    "Model": "inference.model",
    "Point2VecWarning": "errors",
    "Pretrain": "tasks",
    "Segment": "tasks",
    "SegmentScenes": "tasks",
    "UserError": "errors",
    "collate": "datasets.items",
    "load": "inference.model",
    "read_cloud": "formats",
    "read_points": "formats",
}

_configure_threads()  # before anything imports torch


def __getattr__(name: str) -> Any:
    """Import on first use, so that `point2vec --help` need not wait for torch."""
    if name in _SUBMODULES:
        return importlib.import_module(f"point2vec.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"point2vec.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'point2vec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
