"""A whole data set, ready for training: its splits, classes and preprocessing."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from point2vec.cloud import UNLABELLED, Cloud, Parts, fingerprint
from point2vec.data.batches import Split
from point2vec.data.benchmarks import find_benchmark
from point2vec.data.catalog import Catalog, choose_held_out, strata, stratified_share
from point2vec.data.config import PROCEDURAL, DataConfig
from point2vec.data.copies import counted_once, groups_of
from point2vec.data.downloads import how_to_get
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.folders import LAYOUTS, find_own_files
from point2vec.data.generated import find_generated
from point2vec.data.items import as_labelled_cloud, split_item
from point2vec.data.packing import CloudSet, pack, parts_of_classes
from point2vec.data.preprocessing import Preprocessing
from point2vec.data.sketches import sketch_object
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import list_problems, require_no_bad_files

S = TypeVar("S", bound=Split)
_SCENE_SETTINGS = ("voxel_size", "classes", "labels_per_class", "unit", "fully_labelled")


@dataclass(frozen=True)
class Splits(Generic[S]):
    name: str
    preprocessing: Preprocessing  # as applied to its clouds, with the channels' fitted scaling
    train: S
    val: S | None = None
    test: S | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None
    is_benchmark: bool = False
    unsplit: S | None = None  # all of a folder that has no split folders
    left_out: int = 0  # held-out clouds that were trained on
    all_train: S | None = None  # the training split, before data.label_fraction thinned it
    digest: str = ""  # of the clouds and their labels, to tell one state of a folder from another

    @classmethod
    def of(
        cls,
        name: str,
        preprocessing: Preprocessing,
        splits: Mapping[str, Any],
        class_names: tuple[str, ...] = (),
        parts: Parts | None = None,
        is_benchmark: bool = False,
    ) -> Self:
        """Gather splits, and fit the channels' scaling to the training split."""
        preprocessing = preprocessing.fitted_to(splits["train"].sample_attributes)
        digest = _digest(splits, class_names, parts)
        return cls(
            name,
            preprocessing,
            **splits,
            class_names=class_names,
            parts=parts,
            is_benchmark=is_benchmark,
            digest=digest,
        )

    @property
    def training_fingerprints(self) -> Fingerprints:
        if self.all_train is not None:
            return self.all_train.fingerprints
        return self.train.fingerprints

    @property
    def has_numbers(self) -> bool:
        """Whether the labels are regression targets. The one class name is then their column."""
        return isinstance(self.train, CloudSet) and self.train.labels.dtype.kind == "f"

    @property
    def may_choose_on_held_out(self) -> bool:
        """The papers choose on a benchmark's test split. A user's is kept for the final score."""
        return self.is_benchmark or self.val is not None or self.test is None

    def held_out(self, prefer: str) -> S | None:
        """The "val" or "test" split, or else the other one."""
        if self.val is None:
            return self.test
        if self.test is None or prefer == "val":
            return self.val
        return self.test

    def to_evaluate(self, prefer: str) -> S:
        split = self.held_out(prefer)
        if split is not None:
            return split
        if self.left_out:
            raise UserError(
                f"The model was trained on all {self.left_out:,} clouds or tiles that could be "
                "scored, so a score would mean nothing. Give it data that it has not seen."
            )
        raise UserError(f"The data ({self.name}) has no val or test split to evaluate on.")

    def summary(self) -> str:
        facts = []
        for name in ("train", "val", "test"):
            split = getattr(self, name)
            if split is not None:
                facts.append(split.describe(name))
        if self.left_out:
            facts.append(f"{self.left_out:,} not scored since they were trained on")
        facts += self._describe_labels()
        facts += _describe_geometry(self.preprocessing)
        return f"{self.name}: {', '.join(facts)}"

    def _describe_labels(self) -> list[str]:
        if self.has_numbers:
            facts = [f"predicting {self.class_names[0]}"]
        elif self.class_names:
            facts = [f"{len(self.class_names)} classes"]
        else:
            facts = ["unlabelled"]
        if self.parts and not self.preprocessing.voxel_size:
            part_labels: set[int] = set()
            for class_parts in self.parts:
                part_labels.update(class_parts)
            facts.append(f"{len(part_labels)} parts")
        return facts


def _describe_geometry(preprocessing: Preprocessing) -> list[str]:
    up_axis = preprocessing.up_axis
    facts = ["in any pose" if up_axis == "any" else f"{up_axis} up"]
    if preprocessing.voxel_size:
        facts.append(f"voxels of {preprocessing.voxel_size:g} m")
    elif preprocessing.scale:
        facts.append(f"scale {preprocessing.scale:g}")
    return facts


def _digest(splits: Mapping[str, Any], class_names: tuple[str, ...], parts: Parts | None) -> str:
    """A short hash of each split's clouds and labels, whatever their order."""
    description = repr((class_names, parts))
    hasher = hashlib.sha256(description.encode())
    for name in sorted(splits):
        split = splits[name]
        values = split.fingerprints.hashes
        if len(values) and hasattr(split, "labels"):
            values = values + split.labels.view(np.int64)
        hasher.update(np.sort(values).tobytes())
        hasher.update(b"/")
    return hasher.hexdigest()[:8]


def open_objects(config: DataConfig, defaults: Preprocessing, seed: int = 0) -> Splits[CloudSet]:
    """Recognise and pack a folder. `defaults` counts where the config is silent."""
    config.refuse(_SCENE_SETTINGS, "scenes. Start from -c pretrain_scenes or -c segment_scenes")
    channels = config.preprocessing(defaults).channel_names
    catalog = recognise(replace(config, channels=channels))
    preprocessing = config.preprocessing(defaults, catalog.is_benchmark)
    if not catalog.is_benchmark:
        preprocessing = preprocessing.for_own_clouds()
    cloud_sets, parts = _pack_and_check(catalog, preprocessing, config.skip_bad_files)

    name = catalog.layout
    if catalog.variant:
        name += f" {catalog.variant}"
    class_names = catalog.class_names
    if config.target:
        class_names = (config.target,)
    parts = catalog.parts or parts
    splits = Splits[CloudSet].of(
        name, preprocessing, cloud_sets, class_names, parts, catalog.is_benchmark
    )
    return _apply_fractions(splits, config, seed)


def _pack_and_check(
    catalog: Catalog, preprocessing: Preprocessing, skip_bad_files: bool
) -> tuple[dict[str, CloudSet], Parts | None]:
    root = catalog.root
    if not skip_bad_files:  # report what is known to be wrong before the slow packing
        require_no_bad_files(catalog.problems, skip=False, root=root)
    cloud_sets, parts, problems = pack(catalog, preprocessing)
    if problems and catalog.is_benchmark:
        raise UserError(describe_problems(catalog, problems))
    require_no_bad_files(problems, skip_bad_files, root)
    require(cloud_sets, f"{root}: has no readable cloud.")
    cloud_sets = counted_once(catalog, cloud_sets)
    if "train" not in cloud_sets:  # the command `test` needs no training clouds
        any_split = next(iter(cloud_sets.values()))
        cloud_sets["train"] = any_split.subset([])
    return cloud_sets, parts


def open_arrays(
    datasets: Mapping[str, Sequence[Any]], config: DataConfig, defaults: Preprocessing, seed: int
) -> Splits[CloudSet]:
    """Items are those that `collate` takes, except that a label may also be a class's name."""
    preprocessing = config.preprocessing(defaults).for_own_clouds()
    require(not preprocessing.voxel_size, "Scenes are read from files: give DataModule a folder.")
    items = {}
    for split, dataset in datasets.items():
        items[split] = [split_item(dataset[index]) for index in range(len(dataset))]
    names = _names_among_labels(items)

    clouds = {}
    fingerprints = {}
    all_clouds = []
    for split in items:
        clouds[split], fingerprints[split] = _prepare_items(
            items[split], split, names, preprocessing
        )
        all_clouds += clouds[split]
    class_names, parts = _classes_and_parts(all_clouds, names)

    cloud_sets = {}
    for split in clouds:
        cloud_set = CloudSet.in_memory(clouds[split])
        cloud_sets[split] = replace(cloud_set, identities=fingerprints[split])
    splits = Splits[CloudSet].of("arrays", preprocessing, cloud_sets, class_names, parts)
    return _apply_fractions(splits, config, seed)


def _names_among_labels(items: Mapping[str, Sequence[Any]]) -> list[str]:
    """The class names that the items have in place of numbers, sorted."""
    names = set()
    for split_items in items.values():
        for _, *labels in split_items:
            if labels and isinstance(labels[0], str):
                names.add(labels[0])
    return sorted(names)


def _prepare_items(
    items: Sequence[Any], split: str, class_names: list[str], preprocessing: Preprocessing
) -> tuple[list[Cloud], Fingerprints]:
    """One split's prepared clouds, and their fingerprints."""
    require(items, f"The {split} split has no clouds.")
    clouds = []
    hashes = []
    sketches = []
    for index, (points, *labels) in enumerate(items):
        name = f"{split} cloud {index}"
        if class_names:
            is_named = labels and isinstance(labels[0], str)
            require(is_named, f"{name}: has no class name, as others do.")
            labels[0] = class_names.index(labels[0])
        item = (points, *labels) if labels else points
        cloud = as_labelled_cloud(item, name)
        clouds.append(preprocessing.prepare(cloud, name))
        hashes.append(fingerprint(cloud.points))
        sketches.append(sketch_object(cloud, preprocessing))
    return clouds, Fingerprints(np.concatenate(hashes), np.stack(sketches))


def _classes_and_parts(
    clouds: list[Cloud], names: list[str]
) -> tuple[tuple[str, ...], Parts | None]:
    """Check that the clouds are labelled alike. Classes without `names` are named by number."""
    labels = {cloud.label for cloud in clouds}
    if labels != {UNLABELLED} and min(labels) < 0:
        raise UserError("Either every cloud or none must have a label, and labels count from 0.")
    parts_seen = []
    for cloud in clouds:
        if cloud.parts is not None:
            part_labels = np.unique(cloud.parts).tolist()
            parts_seen.append((cloud.label, part_labels))
    if 0 < len(parts_seen) < len(clouds):
        raise UserError("Only some clouds have a label for each point.")
    class_count = max(labels) + 1
    class_names = tuple(str(name) for name in names or range(class_count))
    return class_names, parts_of_classes(parts_seen, class_names)


def _apply_fractions(splits: Splits[CloudSet], config: DataConfig, seed: int) -> Splits[CloudSet]:
    """Take `val_fraction` out of the training split, and keep `label_fraction` of the rest."""
    train = splits.train
    val = splits.val
    if not len(train):
        return splits
    if config.val_fraction:
        require(val is None, "data.val_fraction is set, but the data has a val split.")
        train, val = _hold_out(train, config.val_fraction)
    if config.label_fraction is not None:
        splits = replace(splits, all_train=train)
        labelled = stratified_share(train.labels, config.label_fraction, seed)
        train = train.subset(labelled)
    return replace(splits, train=train, val=val)


def _hold_out(clouds: CloudSet, fraction: float) -> tuple[CloudSet, CloudSet]:
    """The clouds that remain, and those that are held out. A copy follows its original."""
    groups = groups_of([clouds])
    leaders = np.unique(groups)
    keys = [str(index) for index in leaders]
    classes = strata(clouds.labels[leaders]).tolist()
    chosen = choose_held_out(keys, classes, fraction)
    require(chosen, "data.val_fraction: no class has two clouds, so none can be held out.")
    is_held_out = np.isin(groups, leaders[list(chosen)])
    return clouds.subset(np.flatnonzero(~is_held_out)), clouds.subset(np.flatnonzero(is_held_out))


def recognise(config: DataConfig) -> Catalog:
    """Find out what `data_dir` holds, and refuse the settings that do not apply to it."""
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
        for option in ("label_column", "columns", "labels", "target"):
            if getattr(config, option) is not None:
                raise UserError(
                    f"data.{option} is for your own folders, but {data_dir} is {catalog.layout}."
                )
    return catalog


def _find_on_disk(config: DataConfig) -> Catalog:
    root = config.root
    if root.is_dir():
        try:
            catalog = find_benchmark(root, config) or find_own_files(root, config)
        except OSError as error:
            raise UserError(f"{error.filename}: cannot be listed ({error.strerror}).") from error
        if catalog is not None:
            return catalog
        problem = "holds no point cloud files"
    elif root.exists():
        problem = "is not a folder"
    else:
        problem = "does not exist"
    advice = how_to_get(root) or f" Point --data.data_dir at the data. Expected:\n\n{LAYOUTS}\n"
    raise UserError(
        f"{root} {problem}.{advice}\nTo try point2vec without any data: point2vec fit -c demo"
    )


def describe_problems(catalog: Catalog, problems: list[str]) -> str:
    message = list_problems(problems, catalog.root)
    if catalog.download:
        message += how_to_get(catalog.root, catalog.download)
    return message
