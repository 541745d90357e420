"""Self-supervised learning on point clouds.

The public interface is the names in `__all__` and the command line. All else is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from point2vec import callbacks, ops, plugins
    from point2vec.cloud import Cloud
    from point2vec.data.items import collate
    from point2vec.formats import read_cloud, read_points
    from point2vec.model.model import Model, load
    from point2vec.scenes.task import SegmentScenes
    from point2vec.train.datamodule import DataModule
    from point2vec.train.tasks import Classify, Pretrain, Regress, Segment
    from point2vec.utils.errors import Point2VecWarning, UserError

__version__ = "0.4.0"
__all__ = [
    "Classify",
    "Cloud",
    "DataModule",
    "Model",
    "Point2VecWarning",
    "Pretrain",
    "Regress",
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
    "Classify": "train.tasks",
    "Cloud": "cloud",
    "DataModule": "train.datamodule",
    "Model": "model.model",
    "Point2VecWarning": "utils.errors",
    "Pretrain": "train.tasks",
    "Regress": "train.tasks",
    "Segment": "train.tasks",
    "SegmentScenes": "scenes.task",
    "UserError": "utils.errors",
    "collate": "data.items",
    "load": "model.model",
    "read_cloud": "formats",
    "read_points": "formats",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `point2vec --help` need not wait for torch."""
    if name in __all__:
        importlib.import_module("point2vec.utils.cpu").configure_threads()
    if name in _SUBMODULES:
        return importlib.import_module(f"point2vec.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"point2vec.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'point2vec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
