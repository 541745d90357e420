"""Saving a picture in the format that its file name asks for."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from point2vec.errors import require
from point2vec.inference.pictures.embedding_map import lay_out
from point2vec.inference.pictures.panel import Panel
from point2vec.inference.pictures.ply import SIGNATURE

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


def is_picture(path: Path) -> bool:
    """Whether an existing file is a drawing. A PLY file could as well be somebody's scan."""
    if path.suffix.lower() != ".ply":
        return True
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(100)


def _writer(path: Path, suffixes: Sequence[str]) -> ModuleType:
    """Imported on demand, since the plotting libraries are slow to load and plotly is optional."""
    suffix = path.suffix.lower()
    require(suffix in suffixes, f"Cannot draw {path}. End its name in {' or '.join(suffixes)}.")
    return importlib.import_module(suffix, __package__)
