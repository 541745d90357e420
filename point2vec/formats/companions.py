"""Files that have a cloud's suffix, but only accompany one."""

import json
import os
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

_COLMAP_TABLES = ("cameras", "images", "rigs", "frames")


def is_companion(path: str | os.PathLike[str]) -> bool:
    """Whether a folder's listing should pass over this file.

    Such are the buffer of a .gltf file beside it, and COLMAP's tables beside its points3D.
    """
    path = Path(path)
    if path.stem in _COLMAP_TABLES and path.with_stem("points3D").exists():
        return True
    if path.suffix.lower() != ".bin":
        return False
    return path.name in _gltf_buffers(path.parent.absolute(), path.parent.stat().st_mtime_ns)


@lru_cache(maxsize=64)  # so that a folder of many .bin files is listed once, until it changes
def _gltf_buffers(folder: Path, modified: int) -> frozenset[str]:
    names = set()
    for path in folder.glob("*.[gG][lL][tT][fF]"):
        try:
            uris = [buffer.get("uri", "") for buffer in json.loads(path.read_bytes())["buffers"]]
            names |= {Path(unquote(uri)).name for uri in uris if not uri.startswith("data:")}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            continue  # reading the .gltf file itself reports what is wrong with it
    return frozenset(names)
