"""The seven corruptions of ModelNet-C (Ren, Pan and Liu, 2022): drawn, or from its own files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.random import Generator

from point2vec.cloud import Cloud
from point2vec.data.catalog import Entry
from point2vec.data.downloads import how_to_get
from point2vec.data.packing import CloudSet
from point2vec.data.preprocessing import IS_STRAY, Preprocessing, without_strays
from point2vec.data.shards import read_shard
from point2vec.utils.display import Rows, progress
from point2vec.utils.errors import require

LEVELS = range(1, 6)
POINTS = 1024  # for which the levels are defined. A smaller cloud gains or loses in proportion.
Change = Callable[[Cloud, Generator], Cloud]  # of a cloud in the unit sphere


def scale(level: int, cloud: Cloud, random: Generator) -> Cloud:
    largest_factor = 1.5 + level / 10
    factors = random.uniform(1 / largest_factor, largest_factor, 3)
    scaled = mapped(cloud, np.diag(factors))
    points = scaled.points / _radius(scaled)
    return replace(scaled, points=points)


def jitter(level: int, cloud: Cloud, random: Generator) -> Cloud:
    deviation = level / 100
    points = random.normal(cloud.points, deviation)
    return replace(cloud, points=points)


def rotate(level: int, cloud: Cloud, random: Generator) -> Cloud:
    from scipy.spatial.transform import Rotation  # slow to import

    largest_angle = 6 * level
    angles = random.uniform(-largest_angle, largest_angle, 3)
    rotation = Rotation.from_euler("xyz", angles, degrees=True)
    return mapped(cloud, rotation.as_matrix())


def dropout_global(level: int, cloud: Cloud, random: Generator) -> Cloud:
    count = len(cloud.points)
    kept = max(count * (7 - level) // 8, 2)
    shuffled = random.permutation(count)
    return cloud.take(shuffled[:kept])


def dropout_local(level: int, cloud: Cloud, random: Generator) -> Cloud:
    for size in _cluster_sizes(level, cloud, random):
        centre = random.choice(cloud.points)
        distances = np.linalg.norm(cloud.points - centre, axis=1)
        nearest_first = distances.argsort()
        cloud = cloud.take(nearest_first[size:])
    return cloud


def add_global(level: int, cloud: Cloud, random: Generator) -> Cloud:
    count = max(_in_proportion(10 * level, cloud), 1)
    directions = random.normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    radii = np.cbrt(random.random((count, 1)))  # uniform in the unit ball
    return with_points(cloud, directions * radii, random)


def add_local(level: int, cloud: Cloud, random: Generator) -> Cloud:
    clusters = []
    for size in _cluster_sizes(level, cloud, random):
        centre = random.choice(cloud.points)
        deviation = random.uniform(0.075, 0.125)
        cluster = random.normal(centre, deviation, (size, 3))
        clusters.append(cluster)
    added = np.concatenate(clusters)
    squared_radii = np.square(added).sum(1, keepdims=True)
    added /= squared_radii.clip(min=1)  # reflects the points outside the sphere into it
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


def _radius(cloud: Cloud) -> float:
    return np.linalg.norm(cloud.points, axis=1).max()


def _cluster_sizes(level: int, cloud: Cloud, random: Generator) -> np.ndarray:
    clusters = random.integers(1, 8)
    total = _in_proportion(100 * level, cloud)
    chances = np.full(clusters, 1 / clusters)
    return random.multinomial(total, chances)


def mapped(cloud: Cloud, matrix: np.ndarray) -> Cloud:
    """The cloud under a linear map. Normals stay perpendicular to the surface."""
    points = cloud.points @ matrix.T
    attributes = dict(cloud.attributes)
    if "normal" in attributes:
        normals = attributes["normal"] @ np.linalg.inv(matrix)
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        normals = normals / lengths.clip(min=1e-12)
        attributes["normal"] = normals.astype(np.float32)
    return replace(cloud, points=points, attributes=attributes)


def with_points(cloud: Cloud, added: np.ndarray, random: Generator) -> Cloud:
    """The new points take their channels from random old ones."""
    count = len(cloud.points)
    donors = random.integers(count, size=len(added))
    rows = np.concatenate([np.arange(count), donors])
    points = np.concatenate([cloud.points, added])
    return replace(cloud.take(rows), points=points)


def unchanged(cloud: Cloud, random: Generator) -> Cloud:
    return cloud


def changed(
    clouds: CloudSet, change: Change, preprocessing: Preprocessing, seed: Sequence[int]
) -> CloudSet:
    """Prepared clouds, each cut down to `POINTS`, changed, and prepared again like a new file."""
    for_prepared = _for_prepared_clouds(preprocessing)
    results = []
    for index in range(len(clouds)):
        random = np.random.default_rng([*seed, index])
        cloud = _change_in_unit_sphere(clouds.cloud(index), change, random)
        prepared = _prepare_again(cloud, for_prepared, f"cloud {index}")
        results.append(without_strays(prepared))
    return CloudSet.in_memory(results)


def _upright(preprocessing: Preprocessing) -> Preprocessing:
    """For clouds that already have y up."""
    if preprocessing.up_axis == "any":
        return preprocessing
    return replace(preprocessing, up_axis="y")


def _for_prepared_clouds(preprocessing: Preprocessing) -> Preprocessing:
    """Such clouds are already turned and scaled, and only their normals must be prepared again."""
    channels = tuple(channel for channel in preprocessing.channels if channel.name == "normal")
    upright = replace(_upright(preprocessing), channels=channels)
    if not preprocessing.scale:
        return upright
    return replace(upright, scale=1.0)


def _change_in_unit_sphere(cloud: Cloud, change: Change, random: Generator) -> Cloud:
    count = len(cloud.points)
    if count > POINTS:
        kept = random.choice(count, POINTS, replace=False)
        cloud = cloud.take(kept)
    radius = _radius(cloud)
    cloud = replace(cloud, points=cloud.points / radius, parts=None)
    cloud = change(cloud, random)
    return replace(cloud, points=cloud.points * radius)


def _prepare_again(cloud: Cloud, preprocessing: Preprocessing, name: str) -> Cloud:
    prepared = preprocessing.prepare(cloud, name)
    channels = dict(cloud.attributes)
    channels.pop(IS_STRAY, None)
    if "normal" in channels and "normal" in prepared.attributes:
        channels["normal"] = prepared.attributes["normal"]
    return replace(prepared, attributes=prepared.attributes | channels)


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
        if not flag:
            return None
        folder = flag if isinstance(flag, Path) else None
        return cls(folder, seed)

    def check(self, classes: int, preprocessing: Preprocessing) -> None:
        """Refuse, before any work, published files that are missing or do not suit the model."""
        if self.folder is None:
            return
        remedy = how_to_get(self.folder, "modelnet_c")
        for path in self._files():
            require(path.is_file(), f"{path}: this file of ModelNet-C is missing.{remedy}")
        require(
            classes == 40 and not preprocessing.channels,
            "The published files are for a model of ModelNet40's 40 classes, without channels. "
            "Leave the folder out, and the corruptions are drawn for your own data.",
        )

    def sets(self, clean: CloudSet, preprocessing: Preprocessing) -> Iterator[CloudSet]:
        """The clean clouds, and then each corruption at each level."""
        if self.folder is not None:
            yield from self.published_sets(preprocessing)
            return
        yield changed(clean, unchanged, preprocessing, [self.seed])  # thinned as the others are
        changes = []
        for corrupt, level in product(CORRUPTIONS, LEVELS):
            changes.append(partial(corrupt, level))
        for number, change in enumerate(progress(changes, "Corruptions")):
            yield changed(clean, change, preprocessing, [self.seed, number])

    def published_sets(self, preprocessing: Preprocessing) -> Iterator[CloudSet]:
        upright = _upright(preprocessing)
        for path in progress(self._files(), "Corruptions"):
            clouds = []
            for cloud in read_shard(Entry(path)):
                prepared = upright.prepare(cloud, path)
                clouds.append(without_strays(prepared))
            yield CloudSet.in_memory(clouds)

    def _files(self) -> list[Path]:
        assert self.folder is not None
        files = [self.folder / "clean.h5"]
        for corrupt, level in product(CORRUPTIONS, LEVELS):
            name = f"{corrupt.__name__}_{level - 1}.h5"
            files.append(self.folder / name)
        return files

    @property
    def source(self) -> str:
        if self.folder is None:
            return f"drawn with seed {self.seed}, and not the published files"
        return f"the published files in {self.folder}"

    def scores(self, accuracies: Sequence[float]) -> dict[str, Any]:
        """From the accuracy on each of `sets`."""
        clean, *corrupted = accuracies
        table = np.reshape(corrupted, (len(CORRUPTIONS), len(LEVELS)))
        levels = {}
        for corrupt, row in zip(CORRUPTIONS, table, strict=True):
            levels[corrupt.__name__] = row.tolist()
        scores = {"source": self.source, "clean": clean, "levels": levels}
        scores["mean"] = float(table.mean())
        if self.folder is not None:
            errors = 1 - table.mean(1)
            dgcnn_errors = 1 - np.array(list(CORRUPTIONS.values()))
            scores["mCE"] = float(np.mean(errors / dgcnn_errors))
        return scores


def summary_rows(scores: dict[str, Any]) -> Rows:
    """A name and a figure in each row. A corruption's figure is the mean over its levels."""
    rows = [("clean", scores["clean"])]
    for name, levels in scores["levels"].items():
        rows.append((name, float(np.mean(levels))))
    rows.append(("all corruptions", scores["mean"]))
    if "mCE" in scores:
        rows.append(("mCE", f"{scores['mCE']:.3f}"))
    return rows
