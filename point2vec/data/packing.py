"""A folder's clouds are prepared once, and packed into memory-mapped files in the cache."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from point2vec.cloud import SIZE, Cloud, Parts, attributes_of_each, fingerprint, require_width
from point2vec.data.batches import Split
from point2vec.data.catalog import Catalog, Entry
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.preprocessing import Preprocessing, fitting_rows, without_strays
from point2vec.data.sketches import SKETCH_WIDTH, sketch_object
from point2vec.formats import cloud_state
from point2vec.utils.errors import UserError
from point2vec.utils.files import cache_home, cache_root, cached, each_file, warn_of_first_few

_SAMPLED_POINTS = 100_000  # from which the channels' scaling is fitted
_TRAIN_OFFSET = 2**32  # sets a benchmark's training fingerprints apart from its test ones


@dataclass
class CloudSet(Split):
    """Prepared clouds, which lie end to end in one long record."""

    open: Callable[[], Cloud]  # all points of the split, usually as memory maps
    spans: np.ndarray  # (clouds, 2): each one's first row there, and one past its last
    labels: np.ndarray  # (clouds,): classes, or as floats the numbers to predict
    sources: np.ndarray  # (clouds, 2): each one's file, and its position among that file's clouds
    files: Sequence[str] = ("",)
    identities: Fingerprints | None = None  # None for clouds that point2vec has made itself

    @classmethod
    def in_memory(cls, clouds: Sequence[Cloud]) -> Self:
        points = np.concatenate([cloud.points for cloud in clouds])
        part_labels = [cloud.parts for cloud in clouds if cloud.parts is not None]
        parts = np.concatenate(part_labels) if part_labels else None
        attributes = {}
        for name, values in attributes_of_each(clouds).items():
            attributes[name] = np.concatenate(values)
        open_joined = partial(Cloud, points, parts=parts, attributes=attributes)

        lengths = np.array([len(cloud.points) for cloud in clouds])
        ends = lengths.cumsum()
        spans = np.stack([ends - lengths, ends], axis=1)
        labels = np.array([cloud.label for cloud in clouds])
        sources = np.zeros_like(spans)  # all count as coming from one nameless file
        sources[:, 1] = np.arange(len(clouds))
        return cls(open_joined, spans, labels, sources)

    @cached_property
    def _joined(self) -> Cloud:
        return self.open()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the files again; pickling a memory map would copy it.
        state = dict(vars(self))
        state.pop("_joined", None)
        return state

    def __len__(self) -> int:
        return len(self.labels)

    def cloud(self, index: int) -> Cloud:
        start, end = self.spans[index]
        cloud = self._joined.take(slice(start, end))
        points = np.array(cloud.points)  # a copy, since the memory map is read-only
        label = self.labels[index].item()
        return replace(cloud, points=points, label=label)

    @property
    def fingerprints(self) -> Fingerprints:
        if self.identities is None:
            return super().fingerprints
        return self.identities

    def source(self, index: int) -> tuple[str, int]:
        file, position = self.sources[index].tolist()
        return self.files[file], position

    def sample_attributes(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """The named attributes' values at a few evenly spaced points of each cloud."""
        starts, ends = self.spans.T
        points_per_cloud = _SAMPLED_POINTS // max(len(self), 1)
        points_per_cloud = max(points_per_cloud, 1)
        steps = np.arange(points_per_cloud)[:, None]
        rows = starts + steps * (ends - starts) // points_per_cloud
        sample = {}
        for name, values in self._joined.attributes.items():
            if name in names:
                sample[name] = values[rows.ravel()]
        return sample

    def sizes(self) -> np.ndarray:
        first_rows = self.spans[:, 0]
        return np.array(self._joined.attributes[SIZE][first_rows])

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        return replace(
            self,
            spans=self.spans[indices],
            labels=self.labels[indices],
            sources=self.sources[indices],
            identities=None if self.identities is None else self.identities.take(indices),
        )

    held_out = subset


def pack(
    catalog: Catalog, preprocessing: Preprocessing
) -> tuple[dict[str, CloudSet], Parts | None, list[str]]:
    """The splits that have clouds, the part labels seen, and a problem for each file left out."""
    if catalog.is_unsplit:
        return _pack_unsplit(catalog, preprocessing)
    cloud_sets = {}
    parts_seen = []
    problems = list(catalog.problems)
    warnings = []
    for split in catalog.splits:
        folder, contents = _cached_split(catalog, split, preprocessing)
        cloud_set = _open_split(catalog, split, folder, contents["channels"])
        if cloud_set is not None:
            cloud_sets[split] = cloud_set
        parts_seen += contents["parts_seen"]
        for _, problem in contents["problems"]:
            problems.append(problem)
        warnings += contents["warnings"]
    warn_of_first_few(warnings)
    parts = parts_of_classes(parts_seen, catalog.class_names)
    return cloud_sets, parts, problems


def _pack_unsplit(
    catalog: Catalog, preprocessing: Preprocessing
) -> tuple[dict[str, CloudSet], Parts | None, list[str]]:
    """Pack all files as the one split `unsplit`, so that a cloud can move to another split."""
    all_entries = []
    for entries in catalog.splits.values():
        all_entries += entries
    all_entries.sort(key=lambda entry: entry.path.parts)
    merged = replace(catalog, splits={"unsplit": all_entries}, is_unsplit=False)
    cloud_sets, parts, problems = pack(merged, preprocessing)
    if not cloud_sets:
        return cloud_sets, parts, problems

    all_clouds = cloud_sets["unsplit"]
    for split, entries in catalog.splits.items():
        paths = {str(entry.path) for entry in entries}
        indices = []
        for index in range(len(all_clouds)):
            path, _ = all_clouds.source(index)
            if path in paths:
                indices.append(index)
        if indices:
            cloud_sets[split] = all_clouds.subset(indices)
    return cloud_sets, parts, problems


def _cached_split(
    catalog: Catalog, split: str, preprocessing: Preprocessing
) -> tuple[Path, dict[str, Any]]:
    """A split's folder in the cache, and its table of contents. It is packed if need be."""
    root = catalog.root.resolve().as_posix()
    source = [catalog.layout, root, catalog.variant, catalog.version, preprocessing.cache_key]
    cache_dir = cache_home(split, source)
    file_states = [_entry_state(entry, catalog.root) for entry in catalog.splits[split]]
    build = partial(_pack_split, catalog, split, preprocessing)
    still_holds = partial(_are_still_bad, catalog, split, preprocessing)
    return cached(cache_dir, [catalog.class_names, file_states], build, still_holds)


def _entry_state(entry: Entry, root: Path) -> list[object]:
    # The name keeps its folders, since files from an archive can share their name, size and time.
    name = str(entry.path).removeprefix(f"{root}{os.sep}")
    return [name, entry.label, *cloud_state(entry.path, entry.label_file)]


def _are_still_bad(
    catalog: Catalog, split: str, preprocessing: Preprocessing, contents: dict[str, Any]
) -> bool:
    """A file may have failed for a passing reason, such as a missing extra or a disk's error."""
    entries = catalog.splits[split]
    saved_problems = dict(contents["problems"])
    current_problems: dict[int, str] = {}

    def read(file: int) -> None:
        for _ in _prepared_clouds(catalog, entries[file], preprocessing):
            pass

    list(each_file(list(saved_problems), read, "Reading", current_problems))
    return current_problems == saved_problems


# Writing a split


def _pack_split(
    catalog: Catalog, split: str, preprocessing: Preprocessing, folder: Path
) -> dict[str, Any]:
    """Write a split's files into `folder`, and return its table of contents."""
    source = str(catalog.root) if catalog.root.exists() else "the generated shapes"
    if split != "unsplit":
        source = f"the {split} split of {source}"
    print(f"Packing {source} into {cache_root()}", file=sys.stderr)
    entries = catalog.splits[split]
    problems: dict[int, str] = {}
    sketches = bytearray()

    with (folder / "points").open("wb") as points, (folder / "parts").open("wb") as parts:
        writer = _Writer(folder, points, parts)

        def pack_file(file: int) -> None:
            entry = entries[file]
            clouds = _prepared_clouds(catalog, entry, preprocessing)
            for position, (raw, cloud) in enumerate(clouds):
                cloud_hash = fingerprint(raw.points).item()
                writer.append(cloud, entry.path, (file, position), cloud_hash)
                if not catalog.is_benchmark:
                    sketches.extend(sketch_object(raw, preprocessing).tobytes())

        list(each_file(range(len(entries)), pack_file, "Packing", problems))

    index = np.array(writer.index, dtype=np.int64)
    np.save(folder / "index.npy", index.reshape(-1, 6))
    (folder / "sketches").write_bytes(sketches)
    return {
        "parts_seen": [[label, sorted(seen)] for label, seen in writer.parts_seen.items()],
        "problems": list(problems.items()),
        "channels": list(writer.channel_widths.items()),
    }


class _Writer:
    """Appends clouds to a split's files: one of points, one of part labels, and one a channel."""

    def __init__(self, folder: Path, points_file: BinaryIO, parts_file: BinaryIO) -> None:
        self.index: list[tuple[int, ...]] = []  # start, end, label, file, position, fingerprint
        self.parts_seen: dict[int, set[int]] = defaultdict(set)  # by class
        self.channel_widths: dict[str, int] = {}
        self._folder = folder
        self._points_file = points_file
        self._parts_file = parts_file
        self._rows_written = 0

    def append(self, cloud: Cloud, path: Path, source: tuple[int, int], cloud_hash: int) -> None:
        self._register_channels(cloud, path)
        for number, name in enumerate(self.channel_widths):
            self._append_channel(cloud, name, self._folder / f"channel_{number}")
        self._points_file.write(cloud.points.tobytes())
        if cloud.parts is not None:
            self._append_parts(cloud.parts, cloud.label)
        start = self._rows_written
        end = start + len(cloud.points)
        self.index.append((start, end, cloud.label, *source, cloud_hash))
        self._rows_written = end

    def _append_parts(self, parts: np.ndarray, label: int) -> None:
        self._parts_file.write(parts.astype(np.int32).tobytes())
        self.parts_seen[label].update(np.unique(parts).tolist())

    def _register_channels(self, cloud: Cloud, path: Path) -> None:
        """A cloud that is refused leaves no channel behind."""
        widths = {}
        for name, values in cloud.attributes.items():
            width = values.shape[1]
            expected_width = self.channel_widths.get(name) or width
            require_width(name, width, expected_width, path)
            widths[name] = width
        self.channel_widths.update(widths)

    def _append_channel(self, cloud: Cloud, name: str, path: Path) -> None:
        """The rows of the clouds that lack the channel, earlier ones too, are filled with NaN."""
        shape = len(cloud.points), self.channel_widths[name]
        blank = np.full(shape, np.nan, np.float32)
        row_bytes = blank[0].nbytes
        values = cloud.attributes.get(name, blank)
        with path.open("ab") as file:
            missing_rows = self._rows_written - file.tell() // row_bytes
            while missing_rows > 0:
                filler = blank[:missing_rows]
                file.write(filler.tobytes())
                missing_rows -= len(filler)
            file.write(values.tobytes())


def _prepared_clouds(
    catalog: Catalog, entry: Entry, preprocessing: Preprocessing
) -> Iterator[tuple[Cloud, Cloud]]:
    """Each cloud of a file, as it was read and as it is packed."""
    class_count = len(catalog.class_names)
    for index, raw in enumerate(catalog.read(entry)):
        name = f"{entry.path}, cloud {index}" if index else entry.path
        if class_count and not 0 <= raw.label < class_count:
            raise UserError(
                f"{name}: label {raw.label} is out of range; there are {class_count} classes."
            )
        cloud = preprocessing.prepare(raw, name)
        if raw.parts is None:  # with parts, every point is kept, because every point is scored
            cloud = without_strays(cloud)
            rows = fitting_rows(cloud.points, least=0)
            cloud = cloud.take(rows)
        elif raw.parts.min() < 0 or raw.parts.max() >= 2**31:
            raise UserError(f"{name}: part labels must lie between 0 and 2**31 - 1.")
        yield raw, cloud


# Reading a split


def _open_split(
    catalog: Catalog, split: str, folder: Path, channels: list[tuple[str, int]]
) -> CloudSet | None:
    """The packed clouds in `folder`, or None if there are none."""
    index = np.load(folder / "index.npy")
    if not len(index):
        return None
    paths = [str(entry.path) for entry in catalog.splits[split]]
    spans = index[:, 0:2]
    labels = index[:, 2].copy()
    sources = index[:, 3:5]
    hashes = index[:, 5]
    if catalog.is_benchmark:  # its splits stay as published, so duplicates must count as distinct
        hashes = hashes + np.arange(len(index))
        if split == "train":
            hashes += _TRAIN_OFFSET
    if catalog.numbers is not None:
        files = sources[:, 0]
        labels = np.array([catalog.numbers[paths[file]] for file in files])
    open_joined = partial(_map_files, folder, channels)
    sketches = np.fromfile(folder / "sketches", np.float32).reshape(-1, SKETCH_WIDTH)
    return CloudSet(open_joined, spans, labels, sources, paths, Fingerprints(hashes, sketches))


def _map_files(folder: Path, channels: list[tuple[str, int]]) -> Cloud:
    points = _map_floats(folder / "points", width=3)
    parts = None
    parts_path = folder / "parts"
    if parts_path.stat().st_size > 0:
        parts = np.memmap(parts_path, np.int32, mode="r")
    attributes = {}
    for number, (name, width) in enumerate(channels):
        attributes[name] = _map_floats(folder / f"channel_{number}", width)
    return Cloud(points, parts=parts, attributes=attributes)


def _map_floats(path: Path, width: int) -> np.ndarray:
    return np.memmap(path, np.float32, mode="r").reshape(-1, width)


def parts_of_classes(seen: Sequence[Sequence[Any]], class_names: Sequence[str]) -> Parts | None:
    """Each class's part labels. `seen` has pairs of a class and some of its part labels."""
    if not seen:
        return None
    class_count = max(len(class_names), 1)  # unlabelled clouds form one class
    parts_by_class: list[set[int]] = [set() for _ in range(class_count)]
    for label, parts in seen:
        parts_by_class[max(label, 0)].update(parts)
    return tuple(tuple(sorted(parts)) for parts in parts_by_class)
