"""Clouds packed once into memory-mapped files, which ranks, workers and later runs share."""

import hashlib
import json
import os
import shutil
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from point2vec.cloud import Cloud
from point2vec.datasets.catalog import Catalog, Entry
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.preparation import Axis, fitting_rows, prepare
from point2vec.errors import Point2VecWarning, UserError, require
from point2vec.progress import progress

_VERSION = 2  # raise it when the same files would be packed differently
_KEEP_FOR = 14 * 24 * 3600  # seconds since a cache was last opened
_OPTIONAL_READERS = ("laspy", "lazrs", "lzf", "pye57", "pyproj")


class Packed(NamedTuple):
    clouds: CloudSet
    parts_seen: dict[int, list[int]]  # by class
    problems: list[str]  # one for each file that was left out
    warnings: list[str]  # from reading, kept so that later runs show them too


def cache_root() -> Path:
    if chosen := os.environ.get("POINT2VEC_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "point2vec"


def pack(catalog: Catalog, split: str, up_axis: Axis, scale: float | None) -> Packed:
    """Open the split's cache, building it first if the files have changed."""
    source = catalog.layout, catalog.root.resolve().as_posix(), catalog.variant, catalog.version
    home = cache_root() / f"{split}-{_digest([_VERSION, *source, up_axis, scale])}"
    # A file that was left out for want of an extra becomes readable once that is installed.
    readers = [find_spec(name) is not None for name in _OPTIONAL_READERS]
    files = [_fingerprint(entry, catalog.root) for entry in catalog.splits[split]]
    folder = home / _digest([catalog.class_names, readers, files])
    try:
        if not _is_whole(folder):
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / "lock"):
                if not _is_whole(folder):  # another rank may have built it meanwhile
                    _clear_away(home, folder)
                    _build(catalog, split, up_axis, scale, home / "draft")
                    (home / "draft").rename(folder)
        with suppress(OSError):  # a shared cache may be read-only
            os.utime(folder)
        return _open(folder)
    except OSError as error:
        raise UserError(
            f"{home}: the data cache cannot be written ({error.strerror or error}). "
            "Set POINT2VEC_CACHE to a writable folder with enough space."
        ) from error


def _clear_away(home: Path, damaged: Path) -> None:
    """Remove wrecks, and outdated caches once no run can still be reading them."""
    for folder in filter(Path.is_dir, list(home.iterdir())):
        if folder in (damaged, home / "draft") or time.time() - folder.stat().st_mtime > _KEEP_FOR:
            shutil.rmtree(folder)


def _digest(description: list[object]) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]


def _fingerprint(entry: Entry, root: Path) -> list[object]:
    # With its folders, since files from an archive can share their name, size and time.
    name = str(entry.path).removeprefix(f"{root}{os.sep}")
    if not entry.path.exists():  # generated, or a broken link that reading will report
        return [name, entry.label]
    status, readable = entry.path.stat(), os.access(entry.path, os.R_OK)
    return [name, entry.label, status.st_size, status.st_mtime_ns, readable]


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "contents.json").read_text())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _build(catalog: Catalog, split: str, up_axis: Axis, scale: float | None, folder: Path) -> None:
    entries = catalog.splits[split]
    source = catalog.root if catalog.root.exists() else "the generated shapes"
    print(f"Packing the {split} split of {source} into {cache_root()}", file=sys.stderr)
    folder.mkdir()
    rows: list[tuple[int, int, int]] = []  # first, end, label
    seen: dict[int, set[int]] = defaultdict(set)
    problems = []
    with (
        (folder / "points").open("wb") as points,
        (folder / "parts").open("wb") as parts,
        warnings.catch_warnings(record=True, action="always", category=Point2VecWarning) as caught,
    ):
        for entry in progress(entries, "Packing"):
            try:
                for sample in _prepared(catalog, entry, up_axis, scale):
                    first = rows[-1][1] if rows else 0
                    rows.append((first, first + len(sample.points), sample.label))
                    points.write(sample.points.tobytes())
                    if sample.parts is not None:
                        parts.write(sample.parts.astype(np.int32).tobytes())
                        seen[sample.label].update(np.unique(sample.parts).tolist())
            except UserError as error:
                problems.append(str(error))
    np.save(folder / "index.npy", np.array(rows, dtype=np.int64).reshape(-1, 3))
    contents = {
        "sizes": {path.name: path.stat().st_size for path in folder.iterdir()},
        "parts_seen": [[label, sorted(labels)] for label, labels in seen.items()],
        "problems": problems,
        "warnings": [str(warning.message) for warning in caught],
    }
    (folder / "contents.json").write_text(json.dumps(contents))


def _prepared(
    catalog: Catalog, entry: Entry, up_axis: Axis, scale: float | None
) -> Iterator[Cloud]:
    for index, cloud in enumerate(catalog.read(entry)):
        raw, label, parts = cloud.points, cloud.label, cloud.parts
        name = f"{entry.path}, cloud {index}" if index else entry.path
        classes = len(catalog.class_names)
        require(
            not classes or 0 <= label < classes,
            f"{name}: label {label} is out of range; there are {classes} classes.",
        )
        points = prepare(raw, up_axis, scale, name)
        if parts is None:  # with parts, every point is kept, because every point is scored
            points = points[fitting_rows(points, least=0)]
        else:
            require(
                parts.min() >= 0 and parts.max() < 2**31,
                f"{name}: part labels must lie between 0 and 2**31 - 1.",
            )
        yield Cloud(points, label, parts)


def _open(folder: Path) -> Packed:
    index = np.load(folder / "index.npy")
    contents = json.loads((folder / "contents.json").read_text())
    clouds = CloudSet(partial(_map, folder), index[:, :2], index[:, 2].copy())
    return Packed(clouds, dict(contents["parts_seen"]), contents["problems"], contents["warnings"])


def _map(folder: Path) -> Cloud:
    has_parts = (folder / "parts").stat().st_size > 0
    return Cloud(
        np.memmap(folder / "points", np.float32, mode="r").reshape(-1, 3),
        parts=np.memmap(folder / "parts", np.int32, mode="r") if has_parts else None,
    )
