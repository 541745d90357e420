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
from point2vec.utils.errors import UserError, require

TEST_CLOUDS_PER_CLASS = 20
_NUMPY_NAMES = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    # NumPy says here how it rebuilds its objects, so no private module needs naming.
    ("numpy._core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
    ("numpy._core.multiarray", "scalar"): np.int32(0).__reduce__()[0],
    ("numpy._core.numeric", "_frombuffer"): np.empty(1).__reduce_ex__(5)[0],
}


class _NumpyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy.core", "numpy._core"), name
        if key not in _NUMPY_NAMES:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not NumPy data")
        return _NUMPY_NAMES[key]


def holds_published_episodes(folder: Path) -> bool:
    return any(folder.glob("*way_*shot/*.pkl"))


def read_episode(path: Path, way: int, how: Preprocessing) -> Splits[CloudSet]:
    try:
        with path.open("rb") as file:
            episode = _NumpyUnpickler(file).load()
        splits = {
            split: [Cloud(np.asarray(x[0], np.float64)[:, :3], int(x[1])) for x in episode[split]]
            for split in ("train", "test")
        }
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path}: is not a readable few-shot episode ({error}).") from error
    sets, plain = {}, replace(how, channels=())
    for split, clouds in splits.items():
        found = sorted({cloud.label for cloud in clouds})
        require(found == [*range(way)], f"{path}: expected labels 0 to {way - 1}, found {found}.")
        sets[split] = CloudSet.in_memory([without_strays(plain.prepare(x, path)) for x in clouds])
    names = tuple(map(str, range(way)))
    return Splits[CloudSet].of("few-shot", how, sets, names, is_benchmark=True)


def draw_episode(corpus: Splits, way: int, shot: int, seed: list[int]) -> Splits:
    """`shot` training clouds and up to 20 held-out ones, for each of `way` random classes."""
    train, test = corpus.train, corpus.held_out("test")
    if test is None or not corpus.class_names:
        raise UserError("Few-shot episodes need a folder for each class, with several files each.")
    usable = [
        label
        for label in range(len(corpus.class_names))
        if (train.labels == label).sum() >= shot and (test.labels == label).any()
    ]
    require(
        len(usable) >= way,
        f"--way {way} --shot {shot}: only {len(usable)} classes have {shot} training clouds.",
    )
    random = np.random.default_rng(seed)
    classes = random.choice(usable, way, replace=False)

    def draw(clouds: CloudSet, count: int) -> CloudSet:
        picks = [random.permutation(np.flatnonzero(clouds.labels == c))[:count] for c in classes]
        labels = np.repeat(np.arange(way), [len(pick) for pick in picks])
        return replace(clouds.subset(np.concatenate(picks)), labels=labels)

    return replace(
        corpus,
        train=draw(train, shot),
        val=None,
        unsplit=None,
        all_train=None,
        test=draw(test, TEST_CLOUDS_PER_CLASS),
        class_names=tuple(corpus.class_names[label] for label in classes),
    )
