"""The seven corruptions of ModelNet-C (Ren, Pan and Liu, 2022): drawn, or from its own files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from point2vec.cloud import Cloud
from point2vec.data.benchmarks import read_shard
from point2vec.data.catalog import Entry
from point2vec.data.downloads import how_to_get
from point2vec.data.packing import CloudSet
from point2vec.data.preprocessing import IS_STRAY, Preprocessing, without_strays
from point2vec.utils.display import Rows, progress
from point2vec.utils.errors import require

LEVELS = range(1, 6)
POINTS = 1024  # for which the levels are defined. A smaller cloud gains or loses in proportion.
Change = Callable[[Cloud, Generator], Cloud]  # of a cloud in the unit sphere


def scale(level: int, cloud: Cloud, random: Generator) -> Cloud:
    most = 1.5 + level / 10
    scaled = mapped(cloud, np.diag(random.uniform(1 / most, most, 3)))
    return replace(scaled, points=scaled.points / np.linalg.norm(scaled.points, axis=1).max())


def jitter(level: int, cloud: Cloud, random: Generator) -> Cloud:
    return replace(cloud, points=random.normal(cloud.points, level / 100))


def rotate(level: int, cloud: Cloud, random: Generator) -> Cloud:
    from scipy.spatial.transform import Rotation  # slow to import

    angles = random.uniform(-6 * level, 6 * level, 3)
    return mapped(cloud, Rotation.from_euler("xyz", angles, degrees=True).as_matrix())


def dropout_global(level: int, cloud: Cloud, random: Generator) -> Cloud:
    count = len(cloud.points)
    return cloud.take(random.permutation(count)[: max(count * (7 - level) // 8, 2)])


def dropout_local(level: int, cloud: Cloud, random: Generator) -> Cloud:
    for size in _cluster_sizes(level, cloud, random):
        distances = np.linalg.norm(cloud.points - random.choice(cloud.points), axis=1)
        cloud = cloud.take(distances.argsort()[size:])
    return cloud


def add_global(level: int, cloud: Cloud, random: Generator) -> Cloud:
    directions = random.normal(size=(max(_in_proportion(10 * level, cloud), 1), 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return with_points(cloud, directions * np.cbrt(random.random((len(directions), 1))), random)


def add_local(level: int, cloud: Cloud, random: Generator) -> Cloud:
    clusters = [
        random.normal(random.choice(cloud.points), random.uniform(0.075, 0.125), (size, 3))
        for size in _cluster_sizes(level, cloud, random)
    ]
    added = np.concatenate(clusters)
    added /= np.square(added).sum(1, keepdims=True).clip(min=1)  # reflected into the sphere
    return with_points(cloud, added, random)


# Each with DGCNN's accuracy on the published files, against which mCE measures.
CORRUPTIONS = {
    scale: 0.906,
    jitter: 0.684,
    rotate: 0.785,
    dropout_global: 0.752,
    dropout_local: 0.793,
    add_global: 0.705,
    add_local: 0.725,
}


def _in_proportion(count: int, cloud: Cloud) -> int:
    return count * len(cloud.points) // POINTS


def _cluster_sizes(level: int, cloud: Cloud, random: Generator) -> np.ndarray:
    clusters = random.integers(1, 8)
    return random.multinomial(_in_proportion(100 * level, cloud), [1 / clusters] * clusters)


def mapped(cloud: Cloud, matrix: np.ndarray) -> Cloud:
    """Under a linear map. Normals stay perpendicular to the surface."""
    attributes = dict(cloud.attributes)
    if "normal" in attributes:
        normals = attributes["normal"] @ np.linalg.inv(matrix)
        lengths = np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-12)
        attributes["normal"] = (normals / lengths).astype(np.float32)
    return replace(cloud, points=cloud.points @ matrix.T, attributes=attributes)


def with_points(cloud: Cloud, added: np.ndarray, random: Generator) -> Cloud:
    """The new points take their channels from random old ones."""
    count = len(cloud.points)
    longer = cloud.take(np.r_[np.arange(count), random.integers(count, size=len(added))])
    return replace(longer, points=np.r_[cloud.points, added])


def unchanged(cloud: Cloud, random: Generator) -> Cloud:
    return cloud


def changed(clouds: CloudSet, change: Change, how: Preprocessing, seed: Sequence[int]) -> CloudSet:
    """Prepared clouds, each cut down to `POINTS`, changed, and prepared again like a new file."""
    up_axis: Any = "any" if how.up_axis == "any" else "y"
    normal = tuple(one for one in how.channels if one.name == "normal")
    again = replace(how, up_axis=up_axis, scale=how.scale and 1.0, channels=normal)
    results = []
    for index in range(len(clouds)):
        cloud, random = clouds.cloud(index), np.random.default_rng([*seed, index])
        if len(cloud.points) > POINTS:
            cloud = cloud.take(random.choice(len(cloud.points), POINTS, replace=False))
        radius = np.linalg.norm(cloud.points, axis=1).max()
        cloud = change(replace(cloud, points=cloud.points / radius, parts=None), random)
        cloud = replace(cloud, points=cloud.points * radius)
        prepared = again.prepare(cloud, f"cloud {index}")
        channels = {name: of for name, of in cloud.attributes.items() if name != IS_STRAY}
        if "normal" in channels:  # the one channel that must be prepared again
            channels["normal"] = prepared.attributes.get("normal", channels["normal"])
        results.append(without_strays(replace(prepared, attributes=prepared.attributes | channels)))
    return CloudSet.in_memory(results)


def holds_published_corruptions(folder: Path) -> bool:
    return (folder / "clean.h5").is_file() and any(folder.glob("*_[0-4].h5"))


@dataclass(frozen=True)
class Corruptions:
    """The published files in `folder`, or else draws from `seed`."""

    folder: Path | None
    seed: int

    @classmethod
    def asked_for(cls, flag: Path | bool | None, seed: int) -> Self | None:
        """`--corruptions` is absent, stands alone, or names a folder."""
        return cls(flag if isinstance(flag, Path) else None, seed) if flag else None

    def check(self, classes: int, how: Preprocessing) -> None:
        """Before any work."""
        if self.folder is None:
            return
        remedy = how_to_get(self.folder, "modelnet_c")
        for path in self._files():
            require(path.is_file(), f"{path}: this file of ModelNet-C is missing.{remedy}")
        require(
            classes == 40 and not how.channels,
            "The published files are for a model of ModelNet40's 40 classes, without channels. "
            "Leave the folder out, and the corruptions are drawn for your own data.",
        )

    def sets(self, clean: CloudSet, how: Preprocessing) -> Iterator[CloudSet]:
        """The clean clouds, and then each corruption at each level."""
        if self.folder is not None:
            yield from self.published_sets(how)
            return
        yield changed(clean, unchanged, how, [self.seed])  # thinned as the others are
        changes = [partial(corrupt, level) for corrupt in CORRUPTIONS for level in LEVELS]
        for number, change in enumerate(progress(changes, "Corruptions")):
            yield changed(clean, change, how, [self.seed, number])

    def published_sets(self, how: Preprocessing) -> Iterator[CloudSet]:
        upright = replace(how, up_axis="any" if how.up_axis == "any" else "y")
        for path in progress(self._files(), "Corruptions"):
            clouds = (upright.prepare(cloud, path) for cloud in read_shard(Entry(path)))
            yield CloudSet.in_memory([*map(without_strays, clouds)])

    def _files(self) -> list[Path]:
        names = [f"{corrupt.__name__}_{level - 1}" for corrupt in CORRUPTIONS for level in LEVELS]
        return [Path(str(self.folder), f"{name}.h5") for name in ("clean", *names)]

    @property
    def source(self) -> str:
        if self.folder is None:
            return f"drawn with seed {self.seed}, and not the published files"
        return f"the published files in {self.folder}"

    def scores(self, accuracies: Sequence[float]) -> dict[str, Any]:
        """From the accuracy on each of `sets`."""
        table = np.reshape(accuracies[1:], (len(CORRUPTIONS), len(LEVELS)))
        levels = dict(zip((one.__name__ for one in CORRUPTIONS), table.tolist(), strict=True))
        scores = {"source": self.source, "clean": accuracies[0], "levels": levels}
        scores["mean"] = float(table.mean())
        if self.folder is not None:
            errors_of_dgcnn = 1 - np.array([*CORRUPTIONS.values()])
            scores["mCE"] = float(np.mean((1 - table.mean(1)) / errors_of_dgcnn))
        return scores


def summary_rows(scores: dict[str, Any]) -> Rows:
    """A name and a figure in each row. A corruption's is the mean over its levels."""
    rows = [(name, float(np.mean(levels))) for name, levels in scores["levels"].items()]
    error = [("mCE", f"{scores['mCE']:.3f}")] if "mCE" in scores else []
    return [("clean", scores["clean"]), *rows, ("all corruptions", scores["mean"]), *error]
