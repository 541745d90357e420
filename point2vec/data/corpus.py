"""A whole data set, ready for training: its splits, classes and preprocessing."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from point2vec.cloud import UNLABELLED, Cloud, Parts, fingerprint
from point2vec.data.batches import Split, as_labelled_cloud, split_item
from point2vec.data.benchmarks import find_benchmark
from point2vec.data.catalog import Catalog, choose_held_out, strata, stratified_share
from point2vec.data.config import PROCEDURAL, DataConfig
from point2vec.data.downloads import how_to_get
from point2vec.data.folders import LAYOUTS, find_own_files
from point2vec.data.generated import find_generated
from point2vec.data.packing import CloudSet, pack, parts_of_classes
from point2vec.data.preprocessing import Preprocessing
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import list_problems, require_no_bad_files

S = TypeVar("S", bound=Split)
_OF_SCENES = ("voxel_size", "classes", "labels_per_class", "unit", "fully_labelled")


@dataclass(frozen=True)
class Splits(Generic[S]):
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
            if len(values) and hasattr(splits[split], "labels"):
                values = values + splits[split].labels.view(np.int64)
            contents.update(np.sort(values).tobytes() + b"/")
        facts: Any = {"is_benchmark": is_benchmark, "digest": contents.hexdigest()[:8]}
        return cls(name, how, **splits, class_names=class_names, parts=parts, **facts)

    @property
    def training_fingerprints(self) -> np.ndarray:
        return (self.train if self.all_train is None else self.all_train).fingerprints

    @property
    def has_numbers(self) -> bool:
        """Its one class's name is then that of the column."""
        return isinstance(self.train, CloudSet) and self.train.labels.dtype.kind == "f"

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
            facts.append(f"{self.left_out:,} not scored since they were trained on")
        labels = f"{len(self.class_names)} classes" if self.class_names else "unlabelled"
        facts.append(f"predicting {self.class_names[0]}" if self.has_numbers else labels)
        if self.parts and not how.voxel_size:
            facts.append(f"{len({label for own in self.parts for label in own})} parts")
        facts.append("in any pose" if how.up_axis == "any" else f"{how.up_axis} up")
        if how.voxel_size:
            facts.append(f"voxels of {how.voxel_size:g} m")
        elif how.scale:
            facts.append(f"scale {how.scale:g}")
        return f"{self.name}: {', '.join(facts)}"


def open_objects(config: DataConfig, usual: Preprocessing, seed: int = 0) -> Splits[CloudSet]:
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
    labels = (config.target,) if config.target else catalog.class_names, catalog.parts or parts
    corpus = Splits[CloudSet].of(name, how, splits, *labels, catalog.is_benchmark)
    return _with_shares(corpus, config, seed)


def open_arrays(
    given: Mapping[str, Sequence[Any]], config: DataConfig, usual: Preprocessing, seed: int
) -> Splits[CloudSet]:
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
    if 0 < len(with_parts) < len(everything):
        raise UserError("Only some clouds have a label for each point.")
    class_names = tuple(map(str, names or range(max(found) + 1)))
    splits = {
        split: replace(CloudSet.in_memory(of), hashes=np.concatenate(hashes[split]))
        for split, of in clouds.items()
    }
    parts = parts_of_classes(with_parts, class_names)
    corpus = Splits[CloudSet].of("arrays", how, splits, class_names, parts)
    return _with_shares(corpus, config, seed)


def _with_shares(corpus: Splits[CloudSet], config: DataConfig, seed: int) -> Splits[CloudSet]:
    """Take the validation clouds out of the training split, and then the labels that are kept."""
    train, val = corpus.train, corpus.val
    if not len(train):
        return corpus
    if config.val_fraction:
        require(val is None, "data.val_fraction is set, but the data has a val split.")
        keys = [str(index) for index in range(len(train))]
        chosen = choose_held_out(keys, strata(train.labels).tolist(), config.val_fraction)
        require(chosen, "data.val_fraction: no class has two clouds, so none can be held out.")
        val = train.subset(sorted(chosen))
        train = train.subset([index for index in range(len(train)) if index not in chosen])
    if config.label_fraction is not None:
        corpus = replace(corpus, all_train=train)
        train = train.subset(stratified_share(train.labels, config.label_fraction, seed))
    return replace(corpus, train=train, val=val)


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
        for option in ("label_column", "columns", "labels", "target"):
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
