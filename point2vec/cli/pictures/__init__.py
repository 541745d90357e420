"""Saves coloured clouds and maps of embeddings, in the format that a file's name asks for."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from point2vec.cli.files import require_suffix
from point2vec.cli.pictures.maps import lay_out
from point2vec.cli.pictures.panels import Panel
from point2vec.utils.errors import import_extra, require
from point2vec.utils.files import replacing

# Each suffix has a module of its name, with `write_clouds` and, for maps, `write_map`.
CLOUD_SUFFIXES = (".png", ".html", ".ply")
MAP_SUFFIXES = (".png", ".html")


def save_clouds(panels: Sequence[Panel], path: Path) -> None:
    """Save clouds as a grid (.png), a page where they can be rotated (.html) or points (.ply)."""
    with replacing(path) as temp_path:
        _writer(path).write_clouds(panels, temp_path)


def save_map(embeddings: np.ndarray, names: list[str], groups: list[str], path: Path) -> None:
    """Save a 2-D map of embeddings (B, D), each of which has a name and belongs to a group."""
    is_finite = np.isfinite(embeddings).all()
    require(is_finite, "Embeddings are not finite. Try an earlier checkpoint.")
    with replacing(path) as temp_path:
        embedding_map = lay_out(embeddings, names, groups)
        _writer(path).write_map(embedding_map, temp_path)


def _writer(path: Path) -> ModuleType:
    """Imported on demand, since the plotting libraries are slow to load and plotly is optional."""
    return importlib.import_module(path.suffix.lower(), __package__)


def picture_check(path: Path, suffixes: Sequence[str]) -> None:
    """Refuse, before the work, what could not be drawn."""
    require_suffix(path, suffixes)
    if path.suffix.lower() == ".html":
        import_extra("plotly", "html", "Drawing an HTML page")
