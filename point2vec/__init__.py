"""Self-supervised learning on point clouds.

The public interface is the names in `__all__` and the command line. All else is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from point2vec.threads import configure_threads as _configure_threads

if TYPE_CHECKING:
    from point2vec import ops
    from point2vec.errors import Point2VecWarning, UserError
    from point2vec.formats import read_points
    from point2vec.inference.model import Model, load

__version__ = "0.1.0"
__all__ = ["Model", "Point2VecWarning", "UserError", "load", "ops", "read_points"]

_HOMES = {
    "Model": "inference.model",
    "load": "inference.model",
    "read_points": "formats",
    "Point2VecWarning": "errors",
    "UserError": "errors",
}

_configure_threads()  # before anything imports torch


def __getattr__(name: str) -> Any:
    """Import on first use, so that `point2vec --help` need not wait for torch."""
    if name == "ops":
        return importlib.import_module("point2vec.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(f"point2vec.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'point2vec' has no attribute {name!r}")
