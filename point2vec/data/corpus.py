"""A whole data set, ready for training: its splits, classes and preprocessing.

A folder's clouds are prepared once, and packed into memory-mapped files in the cache.
"""

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np

from point2vec.cloud import UNLABELLED, Cloud, Parts, attributes_of_each, fingerprint, require_width
from point2vec.data.batches import Split, as_labelled_cloud, split_item
from point2vec.data.benchmarks import find_benchmark
from point2vec.data.catalog import Catalog, Entry, choose_held_out, stratified_share
from point2vec.data.config import PROCEDURAL, DataConfig
from point2vec.data.downloads import how_to_get
from point2vec.data.folders import LAYOUTS, find_own_files
from point2vec.data.generated import find_generated
from point2vec.data.preprocessing import Preprocessing, fitting_rows, without_strays
from point2vec.formats import cloud_state
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import (
    cache_home,
    cache_root,
    cached,
    each_file,
    list_problems,
    require_no_bad_files,
    warn_of_first_few,
)

S = TypeVar("S", bound=Split)
_OF_SCENES = ("voxel_size", "classes", "labels_per_class")
_SAMPLE = 100_000


@dataclass
class CloudSet(Split):
    """Prepared clouds, which lie end to end in one long record."""

    open: Callable[[], Cloud]  # all points of the split, usually as memory maps
    spans: np.ndarray  # (clouds, 2): each one's first row there, and one past its last
    labels: np.ndarray  # (clouds,)
    sources: np.ndarray  # (clouds, 2): each one's file, and its place among that file's clouds
    files: Sequence[str] = ("",)
    hashes: np.ndarray | None = None  # (clouds,), from `fingerprint`

    @classmethod
    def in_memory(cls, clouds: Sequence[Cloud]) -> Self:
        parts = [cloud.parts for cloud in clouds if cloud.parts is not None]
        joined = partial(
            Cloud,
            np.concatenate([cloud.points for cloud in clouds]),
            parts=np.concatenate(parts) if parts else None,
            attributes={
                name: np.concatenate(of) for name, of in attributes_of_each(clouds).items()
            },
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
        return replace(rows, points=np.array(rows.points), label=int(self.labels[index]))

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

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        return replace(
            self,
            spans=self.spans[indices],
            labels=self.labels[indices],
            sources=self.sources[indices],
            hashes=None if self.hashes is None else self.hashes[indices],
        )

    held_out = subset


@dataclass(frozen=True)
class Corpus(Generic[S]):
    name: str
    preprocessing: Preprocessing  # that its clouds have had, with the channels' scaling
    train: S
    val: S | None = None
    test: S | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None
    is_benchmark: bool = False
    unsplit: S | None = None  # all of a folder that has no splits of its own
    left_out: int = 0  # held-out clouds that were trained on
    all_train: S | None = None  # the training split, before data.label_fraction took its share
    digest: str = ""  # of the clouds and their labels, to tell one state of a folder from another

    @classmethod
    def of(
        cls,
        name: str,
        how: Preprocessing,
        splits: Mapping[str, Any],
        class_names: tuple[str, ...] = (),
        parts: Parts | None = None,
        is_benchmark: bool = False,
    ) -> Self:
        how = how.fitted_to(splits["train"].sample_attributes)
        contents = hashlib.sha256(repr((class_names, parts)).encode())
        for split in sorted(splits):
            values = splits[split].fingerprints
            values = values + getattr(splits[split], "labels", 0) if len(values) else values
            contents.update(np.sort(values).tobytes() + b"/")
        facts: Any = {"is_benchmark": is_benchmark, "digest": contents.hexdigest()[:8]}
        return cls(name, how, **splits, class_names=class_names, parts=parts, **facts)

    @property
    def training_fingerprints(self) -> np.ndarray:
        return (self.train if self.all_train is None else self.all_train).fingerprints

    @property
    def may_choose_on_held_out(self) -> bool:
        """The papers choose on a benchmark's test split. A user's own is for the final score."""
        return self.is_benchmark or self.val is not None or self.test is None

    def held_out(self, prefer: str) -> S | None:
        """The "val" or "test" split, or else the other one."""
        first, second = (self.val, self.test) if prefer == "val" else (self.test, self.val)
        return second if first is None else first

    def to_evaluate(self, prefer: str) -> S:
        if (split := self.held_out(prefer)) is None:
            require(
                not self.left_out,
                f"The model was trained on all {self.left_out:,} clouds or tiles that could be "
                "scored, so a score would mean nothing. Give it data that it has not seen.",
            )
            raise UserError(f"The data ({self.name}) has no val or test split to evaluate on.")
        return split

    def summary(self) -> str:
        splits, how = {"train": self.train, "val": self.val, "test": self.test}, self.preprocessing
        facts = [split.describe(name) for name, split in splits.items() if split is not None]
        if self.left_out:
            facts.append(f"{self.left_out:,} more that were trained on and are not scored")
        facts.append(f"{len(self.class_names)} classes" if self.class_names else "unlabelled")
        if self.parts and not how.voxel_size:
            facts.append(f"{len({label for own in self.parts for label in own})} parts")
        facts.append("in any pose" if how.up_axis == "any" else f"{how.up_axis} up")
        if how.voxel_size:
            facts.append(f"voxels of {how.voxel_size:g} m")
        elif how.scale:
            facts.append(f"scale {how.scale:g}")
        return f"{self.name}: {', '.join(facts)}"


def open_objects(config: DataConfig, usual: Preprocessing, seed: int = 0) -> Corpus[CloudSet]:
    """Recognise and pack a folder. `usual` counts where the config is silent."""
    config.refuse(_OF_SCENES, "scenes. Start from -c pretrain_scenes or -c segment_scenes")
    catalog = recognise(replace(config, channels=config.preprocessing(usual).channel_names))
    how = config.preprocessing(usual, catalog.is_benchmark)
    how = how if catalog.is_benchmark else how.for_own_clouds()
    require_no_bad_files(() if config.skip_bad_files else catalog.problems, False, catalog.root)
    splits, parts, problems = pack(catalog, how)
    if problems and catalog.is_benchmark:
        raise UserError(describe_problems(catalog, problems))
    require_no_bad_files(problems, config.skip_bad_files, catalog.root)
    require(splits, f"{catalog.root}: has no readable cloud.")
    splits.setdefault("train", next(iter(splits.values())).subset([]))  # `test` needs none
    name = catalog.layout + (f" {catalog.variant}" if catalog.variant else "")
    labels = catalog.class_names, catalog.parts or parts
    corpus = Corpus[CloudSet].of(name, how, splits, *labels, catalog.is_benchmark)
    return _with_shares(corpus, config, seed)


def open_arrays(
    given: Mapping[str, Sequence[Any]], config: DataConfig, usual: Preprocessing, seed: int
) -> Corpus[CloudSet]:
    """Items are those that `collate` takes, except that a label may also be a class's name."""
    how = config.preprocessing(usual).for_own_clouds()
    require(not how.voxel_size, "Scenes are read from files: give DataModule a folder.")
    items = {name: [split_item(of[i]) for i in range(len(of))] for name, of in given.items()}
    first_labels = [x for of in items.values() for item in of for x in item[1:2]]
    names = sorted({label for label in first_labels if isinstance(label, str)})
    clouds: dict[str, list[Cloud]] = defaultdict(list)
    hashes = defaultdict(list)
    for split, members in items.items():
        require(members, f"The {split} split has no clouds.")
        for index, (points, *labels) in enumerate(members):
            name = f"{split} cloud {index}"
            if names:
                is_named = labels and isinstance(labels[0], str)
                require(is_named, f"{name}: has no class name, as others do.")
                labels[0] = names.index(labels[0])
            cloud = as_labelled_cloud((points, *labels) if labels else points, name)
            clouds[split].append(how.prepare(cloud, name))
            hashes[split].append(fingerprint(cloud.points))

    everything = [cloud for of in clouds.values() for cloud in of]
    found = {cloud.label for cloud in everything}
    require(
        found == {UNLABELLED} or min(found) >= 0,
        "Either every cloud or none must have a label, and labels count from 0.",
    )
    with_parts = [(x.label, np.unique(x.parts).tolist()) for x in everything if x.parts is not None]
    require(
        len(with_parts) in (0, len(everything)), "Only some clouds have a label for each point."
    )
    class_names = tuple(map(str, names or range(max(found) + 1)))
    splits = {
        split: replace(CloudSet.in_memory(of), hashes=np.concatenate(hashes[split]))
        for split, of in clouds.items()
    }
    corpus = Corpus[CloudSet].of(
        "arrays", how, splits, class_names, _parts(with_parts, class_names)
    )
    return _with_shares(corpus, config, seed)


def _with_shares(corpus: Corpus[CloudSet], config: DataConfig, seed: int) -> Corpus[CloudSet]:
    """Take the validation clouds out of the training split, and then the labels that are kept."""
    train, val = corpus.train, corpus.val
    if not len(train):
        return corpus
    if config.val_fraction:
        require(val is None, "data.val_fraction is set, but the data has a val split.")
        keys = [str(index) for index in range(len(train))]
        chosen = choose_held_out(keys, train.labels.tolist(), config.val_fraction)
        require(chosen, "data.val_fraction: no class has two clouds, so none can be held out.")
        val = train.subset(sorted(chosen))
        train = train.subset([index for index in range(len(train)) if index not in chosen])
    if config.label_fraction is not None:
        corpus = replace(corpus, all_train=train)
        train = train.subset(stratified_share(train.labels, config.label_fraction, seed))
    return replace(corpus, train=train, val=val)


def _parts(seen: Sequence[Sequence[Any]], class_names: Sequence[str]) -> Parts | None:
    """`seen` has pairs of a class and some of its part labels."""
    of_class: list[set[int]] = [set() for _ in range(len(class_names) or 1)]
    for label, parts in seen:
        of_class[max(label, 0)].update(parts)
    return tuple(tuple(sorted(own)) for own in of_class) if seen else None


def recognise(config: DataConfig) -> Catalog:
    data_dir = config.data_dir
    require(data_dir, "No data: give --data.data_dir, or try `point2vec fit -c demo`.")
    require(
        data_dir != PROCEDURAL,
        "The procedural shapes have no files and no classes. They are for pretraining only.",
    )
    catalog = find_generated(str(data_dir)) if config.is_generated else _find_on_disk(config)
    require(
        config.variant is None or catalog.variant is not None,
        f"data.variant is {config.variant!r}, but {data_dir} ({catalog.layout}) has no variants.",
    )
    if catalog.is_benchmark:
        meant_for = f"your own folders, but {data_dir} is {catalog.layout}"
        for option in ("label_column", "columns", "labels"):
            require(getattr(config, option) is None, f"data.{option} is for {meant_for}.")
    return catalog


def _find_on_disk(config: DataConfig) -> Catalog:
    root = config.root
    problem = "is not a folder" if root.exists() else "does not exist"
    if root.is_dir():
        try:
            if catalog := find_benchmark(root, config) or find_own_files(root, config):
                return catalog
        except OSError as error:
            raise UserError(f"{error.filename}: cannot be listed ({error.strerror}).") from error
        problem = "holds no point cloud files"
    advice = how_to_get(root) or f" Point --data.data_dir at the data. Expected:\n\n{LAYOUTS}\n"
    raise UserError(
        f"{root} {problem}.{advice}\nTo try point2vec without any data: point2vec fit -c demo"
    )


def describe_problems(catalog: Catalog, problems: list[str]) -> str:
    advice = how_to_get(catalog.root, catalog.download) if catalog.download else ""
    return list_problems(problems, catalog.root) + advice


# Packing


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
        file_of = {entry.path: file for file, entry in enumerate(entries)}
        for split, own in catalog.splits.items() if sets else ():
            row_of = {file: row for row, file in enumerate(sets["unsplit"].sources[:, 0].tolist())}
            files = (file_of[entry.path] for entry in own)
            if rows := [row_of[file] for file in files if file in row_of]:
                sets[split] = sets["unsplit"].subset(rows)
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
            splits[split] = CloudSet(mapped, spans, labels.flatten(), sources, paths, hashes[:, 0])
        seen += contents["parts_seen"]
        problems += [problem for _, problem in contents["problems"]]
        notes += contents["warnings"]
    warn_of_first_few(notes)
    return splits, _parts(seen, catalog.class_names), problems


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
    for index, cloud in enumerate(catalog.read(entry)):
        label, parts = cloud.label, cloud.parts
        name = f"{entry.path}, cloud {index}" if index else entry.path
        classes = len(catalog.class_names)
        require(
            not classes or 0 <= label < classes,
            f"{name}: label {label} is out of range; there are {classes} classes.",
        )
        raw, cloud = cloud.points, how.prepare(cloud, name)
        if parts is None:  # with parts, every point is kept, because every point is scored
            cloud = without_strays(cloud)
            cloud = cloud.take(fitting_rows(cloud.points, least=0))
        else:
            require(
                parts.min() >= 0 and parts.max() < 2**31,
                f"{name}: part labels must lie between 0 and 2**31 - 1.",
            )
        yield cloud, fingerprint(raw).item()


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
