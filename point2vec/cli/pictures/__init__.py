"""Saves coloured clouds and maps of embeddings, in the format that a file's name asks for."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from point2vec.cli.files import IS_OWN, IsOwn, require_suffix
from point2vec.cli.pictures.maps import lay_out
from point2vec.cli.pictures.panels import Panel
from point2vec.utils.errors import import_extra, require

# Each suffix has a module of its name, with `write_clouds` and, for maps, `write_map`.
CLOUD_SUFFIXES = (".png", ".html", ".ply")
MAP_SUFFIXES = (".png", ".html")


def save_clouds(panels: Sequence[Panel], path: str | Path) -> None:
    """Save clouds as a grid (.png), a page where they can be rotated (.html) or points (.ply)."""
    writer = _writer(Path(path), CLOUD_SUFFIXES)
    require(panels, f"There are no clouds to draw in {path}. Give at least one.")
    writer.write_clouds(panels, Path(path))


def save_map(
    embeddings: np.ndarray, names: Sequence[str], groups: Sequence[str], path: str | Path
) -> None:
    """Save a 2-D map of embeddings (B, D), each of which has a name and belongs to a group."""
    writer = _writer(Path(path), MAP_SUFFIXES)
    require(
        len(embeddings) == len(names) == len(groups) > 0,
        "A map needs at least one embedding, and a name and a group for each.",
    )
    require(np.isfinite(embeddings).all(), "Embeddings are not finite. Try an earlier checkpoint.")
    writer.write_map(lay_out(embeddings, names, groups), Path(path))


def _writer(path: Path, suffixes: Sequence[str]) -> ModuleType:
    """Imported on demand, since the plotting libraries are slow to load and plotly is optional."""
    suffix = path.suffix.lower()
    require(suffix in suffixes, f"Cannot draw {path}. End its name in {' or '.join(suffixes)}.")
    return importlib.import_module(suffix, __package__)


def picture_check(path: Path, suffixes: Sequence[str]) -> IsOwn:
    """Refuse, before the work, what could not be drawn. It returns the check of an earlier file."""
    require_suffix(path, suffixes)
    if path.suffix.lower() == ".html":
        import_extra("plotly", "html", "Drawing an HTML page")
    return IS_OWN[f"picture{path.suffix.lower()}"]
