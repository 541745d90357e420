"""Pictures of coloured clouds and maps of embeddings, as PNG, HTML or PLY."""

from point2vec.inference.pictures.colours import feature_colours, label_colours
from point2vec.inference.pictures.panel import Panel
from point2vec.inference.pictures.save import (
    CLOUD_SUFFIXES,
    MAP_SUFFIXES,
    is_picture,
    save_clouds,
    save_map,
)

__all__ = [
    "CLOUD_SUFFIXES",
    "MAP_SUFFIXES",
    "Panel",
    "feature_colours",
    "is_picture",
    "label_colours",
    "save_clouds",
    "save_map",
]
