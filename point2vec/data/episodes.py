"""Few-shot episodes: the published pickles, or seeded draws from any labelled data set."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cloud import Cloud
from point2vec.data.corpus import Splits
from point2vec.data.packing import CloudSet
from point2vec.data.preprocessing import Preprocessing, without_strays
from point2vec.formats.tensors import NUMPY_NAMES
from point2vec.utils.errors import UserError, require

TEST_CLOUDS_PER_CLASS = 20


class _NumpyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy.core", "numpy._core"), name
        if key not in NUMPY_NAMES:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not NumPy data")
        return NUMPY_NAMES[key]


def holds_published_episodes(folder: Path) -> bool:
    return any(folder.glob("*way_*shot/*.pkl"))


def read_episode(path: Path, way: int, preprocessing: Preprocessing) -> Splits[CloudSet]:
    without_channels = replace(preprocessing, channels=())
    cloud_sets = {}
    for split, clouds in _unpickle_episode(path).items():
        labels = sorted({cloud.label for cloud in clouds})
        if labels != list(range(way)):
            raise UserError(f"{path}: expected labels 0 to {way - 1}, found {labels}.")
        prepared = []
        for cloud in clouds:
            cloud = without_channels.prepare(cloud, path)
            prepared.append(without_strays(cloud))
        cloud_sets[split] = CloudSet.in_memory(prepared)
    names = tuple(str(label) for label in range(way))
    return Splits[CloudSet].of("few-shot", preprocessing, cloud_sets, names, is_benchmark=True)


def _unpickle_episode(path: Path) -> dict[str, list[Cloud]]:
    splits: dict[str, list[Cloud]] = {"train": [], "test": []}
    try:
        with path.open("rb") as file:
            episode = _NumpyUnpickler(file).load()
        for split, clouds in splits.items():
            for item in episode[split]:
                points = np.asarray(item[0], np.float64)
                label = int(item[1])
                clouds.append(Cloud(points[:, :3], label))
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path}: is not a readable few-shot episode ({error}).") from error
    return splits


def draw_episode(splits: Splits, way: int, shot: int, seed: list[int]) -> Splits:
    """`shot` training clouds and up to 20 held-out ones, for each of `way` random classes."""
    train = splits.train
    test = splits.held_out("test")
    if test is None or not splits.class_names:
        raise UserError("Few-shot episodes need a folder for each class, with several files each.")
    usable = []
    for label in range(len(splits.class_names)):
        train_count = np.count_nonzero(train.labels == label)
        if train_count >= shot and label in test.labels:
            usable.append(label)
    require(
        len(usable) >= way,
        f"--way {way} --shot {shot}: only {len(usable)} classes have {shot} training clouds.",
    )
    random = np.random.default_rng(seed)
    classes = random.choice(usable, way, replace=False)
    support = _draw_clouds(train, classes, shot, random)
    query = _draw_clouds(test, classes, TEST_CLOUDS_PER_CLASS, random)
    names = tuple(splits.class_names[label] for label in classes)
    return replace(
        splits, train=support, val=None, test=query, unsplit=None, all_train=None, class_names=names
    )


def _draw_clouds(
    clouds: CloudSet, classes: np.ndarray, count: int, random: np.random.Generator
) -> CloudSet:
    """Up to `count` clouds of each class, labelled by that class's position in `classes`."""
    indices = []
    labels = []
    for new_label, label in enumerate(classes):
        members = np.flatnonzero(clouds.labels == label)
        for index in random.permutation(members)[:count]:
            indices.append(index)
            labels.append(new_label)
    return replace(clouds.subset(indices), labels=np.array(labels))
