"""Clouds packed once into memory-mapped files."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from point2vec.channels import require_width
from point2vec.cloud import Cloud
from point2vec.datasets.cache_folders import cache_root, cached, file_state
from point2vec.datasets.catalog import Catalog, Entry
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.preparation import IS_STRAY, Preparation, fitting_rows, without_strays
from point2vec.errors import UserError, require
from point2vec.progress import progress

_VERSION = 5  # raise it when the same files would be packed differently


class Packed(NamedTuple):
    clouds: CloudSet
    parts_seen: dict[int, list[int]]  # by class
    problems: list[str]  # one for each file that was left out
    warnings: list[str]  # from reading, kept so that later runs show them too


def pack(catalog: Catalog, split: str, how: Preparation) -> Packed:
    """Open the split's cache, building it first if the files have changed."""
    source = catalog.layout, catalog.root.resolve().as_posix(), catalog.variant, catalog.version
    files = [_fingerprint(entry, catalog.root) for entry in catalog.splits[split]]
    folder, contents = cached(
        split,
        [_VERSION, *source, asdict(how)],
        [catalog.class_names, files],
        partial(_build, catalog, split, how),
    )
    index = np.load(folder / "index.npy")
    mapped = partial(_map, folder, contents["channels"])
    paths = [str(entry.path) for entry in catalog.splits[split]]
    clouds = CloudSet(mapped, index[:, :2], index[:, 2].copy(), index[:, 3:], paths)
    return Packed(clouds, dict(contents["parts_seen"]), contents["problems"], contents["warnings"])


def _fingerprint(entry: Entry, root: Path) -> list[object]:
    # With its folders, since files from an archive can share their name, size and time.
    name = str(entry.path).removeprefix(f"{root}{os.sep}")
    return [name, entry.label, *file_state(entry.path)]


def _build(catalog: Catalog, split: str, how: Preparation, folder: Path) -> dict[str, Any]:
    source = catalog.root if catalog.root.exists() else "the generated shapes"
    print(f"Packing the {split} split of {source} into {cache_root()}", file=sys.stderr)
    rows: list[tuple[int, ...]] = []  # first, end, label, file, place in the file
    seen: dict[int, set[int]] = defaultdict(set)
    problems, channels = [], _ChannelFiles(folder)
    with (folder / "points").open("wb") as points, (folder / "parts").open("wb") as parts:
        for file, entry in enumerate(progress(catalog.splits[split], "Packing")):
            try:
                for place, sample in enumerate(_prepared(catalog, entry, how)):
                    first = rows[-1][1] if rows else 0
                    channels.append(sample, first, entry.path)
                    rows.append((first, first + len(sample.points), sample.label, file, place))
                    points.write(sample.points.tobytes())
                    if sample.parts is not None:
                        parts.write(sample.parts.astype(np.int32).tobytes())
                        seen[sample.label].update(np.unique(sample.parts).tolist())
            except UserError as error:
                problems.append(str(error))
    np.save(folder / "index.npy", np.array(rows, dtype=np.int64).reshape(-1, 5))
    return {
        "parts_seen": [[label, sorted(labels)] for label, labels in seen.items()],
        "problems": problems,
        "channels": list(channels.widths.items()),
    }


class _ChannelFiles:
    """A file for each channel that some cloud has, with NaN in the rows of the other clouds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.widths: dict[str, int] = {}

    def append(self, cloud: Cloud, rows_before: int, name: Path) -> None:
        for key, values in cloud.attributes.items():
            require_width(key, values.shape[1], self.widths.get(key) or values.shape[1], name)
        self.widths |= {key: values.shape[1] for key, values in cloud.attributes.items()}
        for index, (key, width) in enumerate(self.widths.items()):
            blank = np.full((len(cloud.points), width), np.nan, np.float32)
            with (self.folder / f"channel_{index}").open("ab") as file:
                while (lacking := rows_before - file.tell() // blank[0].nbytes) > 0:
                    file.write(blank[:lacking].tobytes())
                file.write(cloud.attributes.get(key, blank).tobytes())


def _prepared(catalog: Catalog, entry: Entry, how: Preparation) -> Iterator[Cloud]:
    for index, cloud in enumerate(catalog.read(entry)):
        label, parts = cloud.label, cloud.parts
        name = f"{entry.path}, cloud {index}" if index else entry.path
        classes = len(catalog.class_names)
        require(
            not classes or 0 <= label < classes,
            f"{name}: label {label} is out of range; there are {classes} classes.",
        )
        cloud = how.apply(cloud, name)
        wanted = {
            key: of for key, of in cloud.attributes.items() if key in (*how.channels, IS_STRAY)
        }
        cloud = replace(cloud, attributes=wanted)
        if parts is None:  # with parts, every point is kept, because every point is scored
            cloud = without_strays(cloud)
            cloud = cloud.take(fitting_rows(cloud.points, least=0))
        else:
            require(
                parts.min() >= 0 and parts.max() < 2**31,
                f"{name}: part labels must lie between 0 and 2**31 - 1.",
            )
        yield cloud


def _map(folder: Path, channels: list[tuple[str, int]]) -> Cloud:
    has_parts = (folder / "parts").stat().st_size > 0
    return Cloud(
        np.memmap(folder / "points", np.float32, mode="r").reshape(-1, 3),
        parts=np.memmap(folder / "parts", np.int32, mode="r") if has_parts else None,
        attributes={
            name: np.memmap(folder / f"channel_{index}", np.float32, mode="r").reshape(-1, width)
            for index, (name, width) in enumerate(channels)
        },
    )
