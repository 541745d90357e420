"""A folder's clouds are prepared once, and packed into memory-mapped files in the cache."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from point2vec.cloud import SIZE, Cloud, Parts, attributes_of_each, fingerprint, require_width
from point2vec.data.batches import Split
from point2vec.data.catalog import Catalog, Entry
from point2vec.data.preprocessing import Preprocessing, fitting_rows, without_strays
from point2vec.formats import cloud_state
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import cache_home, cache_root, cached, each_file, warn_of_first_few

_SAMPLE = 100_000


@dataclass
class CloudSet(Split):
    """Prepared clouds, which lie end to end in one long record."""

    open: Callable[[], Cloud]  # all points of the split, usually as memory maps
    spans: np.ndarray  # (clouds, 2): each one's first row there, and one past its last
    labels: np.ndarray  # (clouds,): classes, or as floats the numbers to predict
    sources: np.ndarray  # (clouds, 2): each one's file, and its place among that file's clouds
    files: Sequence[str] = ("",)
    hashes: np.ndarray | None = None  # (clouds,), from `fingerprint`

    @classmethod
    def in_memory(cls, clouds: Sequence[Cloud]) -> Self:
        parts = [cloud.parts for cloud in clouds if cloud.parts is not None]
        points = np.concatenate([cloud.points for cloud in clouds])
        attributes = {name: np.concatenate(of) for name, of in attributes_of_each(clouds).items()}
        joined = partial(
            Cloud, points, parts=np.concatenate(parts) if parts else None, attributes=attributes
        )
        ends = np.cumsum([len(cloud.points) for cloud in clouds])
        spans = np.stack([np.r_[0, ends[:-1]], ends], axis=1)
        sources = np.arange(len(clouds))[:, None] * [0, 1]
        return cls(joined, spans, np.array([cloud.label for cloud in clouds]), sources)

    @cached_property
    def _joined(self) -> Cloud:
        return self.open()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the files again; pickling a memory map would copy it.
        return {key: value for key, value in vars(self).items() if key != "_joined"}

    def __len__(self) -> int:
        return len(self.labels)

    def cloud(self, index: int) -> Cloud:
        rows = self._joined.take(slice(*self.spans[index]))
        return replace(rows, points=np.array(rows.points), label=self.labels[index].item())

    @property
    def fingerprints(self) -> np.ndarray:
        return super().fingerprints if self.hashes is None else self.hashes

    def source(self, index: int) -> tuple[str, int]:
        file, place = self.sources[index].tolist()
        return self.files[file], place

    def sample_attributes(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Their values at a few evenly spaced points of each cloud."""
        attributes = {name: of for name, of in self._joined.attributes.items() if name in names}
        (firsts, ends), count = self.spans.T, _SAMPLE // max(len(self), 1) or 1
        rows = firsts + np.arange(count)[:, None] * (ends - firsts) // count
        return {name: values[rows.ravel()] for name, values in attributes.items()}

    def sizes(self) -> np.ndarray:
        return np.array(self._joined.attributes[SIZE][self.spans[:, 0]])

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        return replace(
            self,
            spans=self.spans[indices],
            labels=self.labels[indices],
            sources=self.sources[indices],
            hashes=None if self.hashes is None else self.hashes[indices],
        )

    held_out = subset


def pack(
    catalog: Catalog, how: Preprocessing
) -> tuple[dict[str, CloudSet], Parts | None, list[str]]:
    """The splits that have clouds, the part labels seen, and a problem for each file left out.

    A folder without splits is packed as one, `unsplit`, so that a cloud can change its side.
    """
    if catalog.is_unsplit:
        entries = sorted(chain(*catalog.splits.values()), key=lambda entry: entry.path.parts)
        whole = replace(catalog, splits={"unsplit": entries}, is_unsplit=False)
        sets, parts, problems = pack(whole, how)
        for split, own in catalog.splits.items() if sets else ():
            packed, named = sets["unsplit"], {str(entry.path) for entry in own}
            if rows := [row for row in range(len(packed)) if packed.source(row)[0] in named]:
                sets[split] = packed.subset(rows)
        return sets, parts, problems
    splits, seen, problems, notes = {}, [], list(catalog.problems), []
    source = catalog.layout, catalog.root.resolve().as_posix(), catalog.variant, catalog.version
    for split, entries in catalog.splits.items():
        folder, contents = cached(
            cache_home(split, [*source, how.cache_key]),
            [catalog.class_names, [_state(entry, catalog.root) for entry in entries]],
            partial(_pack_split, catalog, split, how),
            partial(_are_still_bad, catalog, split, how),
        )
        if len(index := np.load(folder / "index.npy")):
            mapped = partial(_map, folder, contents["channels"])
            paths = [str(entry.path) for entry in entries]
            spans, labels, sources, hashes = np.split(index, [2, 3, 5], axis=1)
            if catalog.is_benchmark:  # whose splits stay as published, with any twins in them
                hashes = hashes + np.arange(len(index))[:, None] + (split == "train") * 2**32
            if catalog.numbers is not None:
                labels = np.array([catalog.numbers[paths[file]] for file in sources[:, 0]])
            splits[split] = CloudSet(mapped, spans, labels.flatten(), sources, paths, hashes[:, 0])
        seen += contents["parts_seen"]
        problems += [problem for _, problem in contents["problems"]]
        notes += contents["warnings"]
    warn_of_first_few(notes)
    return splits, parts_of_classes(seen, catalog.class_names), problems


def _state(entry: Entry, root: Path) -> list[object]:
    # With its folders, since files from an archive can share their name, size and time.
    name = str(entry.path).removeprefix(f"{root}{os.sep}")
    return [name, entry.label, *cloud_state(entry.path)]


def _pack_split(catalog: Catalog, split: str, how: Preprocessing, folder: Path) -> dict[str, Any]:
    source = catalog.root if catalog.root.exists() else "the generated shapes"
    of_split = "" if split == "unsplit" else f"the {split} split of "
    print(f"Packing {of_split}{source} into {cache_root()}", file=sys.stderr)
    entries, channels, problems = catalog.splits[split], _ChannelFiles(folder), dict[int, str]()
    rows: list[tuple[int, ...]] = []  # first, end, label, file, place in the file, fingerprint
    seen: dict[int, set[int]] = defaultdict(set)

    def append(file: int) -> None:
        for place, (cloud, hashed) in enumerate(_prepared(catalog, entries[file], how)):
            first = rows[-1][1] if rows else 0
            channels.append(cloud, first, entries[file].path)
            rows.append((first, first + len(cloud.points), cloud.label, file, place, hashed))
            points.write(cloud.points.tobytes())
            if cloud.parts is not None:
                parts.write(cloud.parts.astype(np.int32).tobytes())
                seen[cloud.label].update(np.unique(cloud.parts).tolist())

    with (folder / "points").open("wb") as points, (folder / "parts").open("wb") as parts:
        list(each_file(range(len(entries)), append, "Packing", problems))
    np.save(folder / "index.npy", np.array(rows, dtype=np.int64).reshape(-1, 6))
    return {
        "parts_seen": [[label, sorted(labels)] for label, labels in seen.items()],
        "problems": list(problems.items()),
        "channels": list(channels.widths.items()),
    }


def _are_still_bad(
    catalog: Catalog, split: str, how: Preprocessing, contents: dict[str, Any]
) -> bool:
    """A file may have failed for a passing reason, such as a missing extra or a disk's error."""
    then, now, entries = dict(contents["problems"]), dict[int, str](), catalog.splits[split]
    list(each_file([*then], lambda i: len([*_prepared(catalog, entries[i], how)]), "Reading", now))
    return now == then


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


def _prepared(catalog: Catalog, entry: Entry, how: Preprocessing) -> Iterator[tuple[Cloud, int]]:
    """Each cloud of a file, with its fingerprint."""
    classes = len(catalog.class_names)
    for index, raw in enumerate(catalog.read(entry)):
        name = f"{entry.path}, cloud {index}" if index else entry.path
        require(
            not classes or 0 <= raw.label < classes,
            f"{name}: label {raw.label} is out of range; there are {classes} classes.",
        )
        cloud = how.prepare(raw, name)
        if raw.parts is None:  # with parts, every point is kept, because every point is scored
            cloud = without_strays(cloud)
            cloud = cloud.take(fitting_rows(cloud.points, least=0))
        elif raw.parts.min() < 0 or raw.parts.max() >= 2**31:
            raise UserError(f"{name}: part labels must lie between 0 and 2**31 - 1.")
        yield cloud, fingerprint(raw.points).item()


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


def parts_of_classes(seen: Sequence[Sequence[Any]], class_names: Sequence[str]) -> Parts | None:
    """`seen` has pairs of a class and some of its part labels."""
    of_class: list[set[int]] = [set() for _ in range(len(class_names) or 1)]
    for label, parts in seen:
        of_class[max(label, 0)].update(parts)
    return tuple(tuple(sorted(own)) for own in of_class) if seen else None
