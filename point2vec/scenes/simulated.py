"""Endless simulated scans as a data set, and beside the real tiles that a model adapts to."""

import tempfile
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from point2vec.cloud import UNLABELLED
from point2vec.data.config import DataConfig, with_rest
from point2vec.data.corpus import Splits
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import ReadOptions
from point2vec.scenes.batches import CropBatches, Example
from point2vec.scenes.codes import noise_codes, to_classes
from point2vec.scenes.crops import Sparser, cut
from point2vec.scenes.dataset import SceneSet
from point2vec.scenes.labelling import Labelling
from point2vec.scenes.simulator import simulate
from point2vec.scenes.sorting import build_tile
from point2vec.scenes.tile import Tile
from point2vec.utils.errors import Point2VecWarning, require

_CROPS, _SCANS = 1024, 32  # an epoch. Simulating a scan takes as long as training on five crops.
_VALIDATION_SCANS, _VALIDATION_SIDE = 8, 64
_CANDIDATES, _BY_CLASS = 300, 0.5  # points to choose a crop's centre from, and how often by class
_LEAST_LEFT = 0.2  # of its points, when the student sees a real crop
_STANDARD = Labelling(is_standard=True)
_OF_FILES = "columns", "label_column", "unit", "labels_per_class", "val_fraction", "fully_labelled"


def open_simulated(config: DataConfig, usual: Preprocessing, is_new: bool) -> Splits[SceneSet]:
    config.refuse(_OF_FILES, "your own tiles, and not for simulated scans")
    how, classes = config.preprocessing(usual), config.class_codes
    require(how.voxel_size, "Simulated scans are scenes. Start from -c pretrain_airborne.")
    require(how.up_axis == "z", "Simulated scans are z up. Leave data.up_axis out.")
    require({*how.channel_names} <= {"returns"}, "The only channel of simulated scans is returns.")
    classes = with_rest(classes) if classes and is_new else classes
    train = SimulatedSet((), classes, False, labelling=_STANDARD, how=how)
    tiles = tuple(train.scan((1, seed), _VALIDATION_SIDE) for seed in range(_VALIDATION_SCANS))
    sets = {"train": train, "val": SceneSet(tiles, classes, True, labelling=_STANDARD)}
    codes = tuple(classes.values()) if classes else None
    return Splits[SceneSet].of("simulated", how, sets, (*(classes or ()),), codes)


@lru_cache(maxsize=_SCANS)
def _simulated_tile(
    seed: tuple[int, ...], side: float | None, how: Preprocessing, hidden: tuple[int, ...]
) -> Tile:
    with (
        tempfile.TemporaryDirectory(prefix="point2vec-") as folder,
        warnings.catch_warnings(action="ignore", category=Point2VecWarning),  # of its returns
    ):
        cloud = simulate(seed, side)
        cloud = replace(
            cloud, attributes=cloud.attributes | {"classification": np.asarray(cloud.parts)}
        )
        return build_tile(cloud, how, ReadOptions(), Path(folder), hidden).in_memory()


@dataclass(frozen=True)
class SimulatedSet(SceneSet):
    """Any `tiles` are real ones, whose labels are never read."""

    how: Preprocessing | None = None

    @classmethod
    def beside(cls, real: SceneSet, how: Preprocessing) -> "SimulatedSet":
        require(real.tiles, "Adapting needs a folder of your own tiles as --data.data_dir.")
        require(
            {*how.channel_names} <= {"returns"},
            "Adapting needs simulated scans, whose only channel is returns. Adapt first, and add "
            "channels when you fine-tune.",
        )
        return cls(
            real.tiles, real.classes, False, labelling=_STANDARD, is_wide=real.is_wide, how=how
        )

    def scan(self, seed: tuple[int, ...], side: float | None = None) -> Tile:
        assert self.how is not None
        how = replace(self.how, up_axis="z")
        return _simulated_tile(seed, side, how, noise_codes(self.classes, learns=True))

    def __len__(self) -> int:
        return _CROPS

    @property
    def fingerprints(self) -> np.ndarray:
        return np.zeros(1, np.int64)  # which is no tile's

    def check_for_training(self, class_names: tuple[str, ...]) -> None:
        """Every class has endless labels, or none that a file could supply."""

    def labelled_share(self) -> float:
        return 1.0

    def describe(self, name: str) -> str:
        real = replace(self, classes=None)
        return SceneSet.describe(real, "unlabelled") if self.tiles else f"endless {name} scans"

    def batches(self, num_points: int, seed: int = 0) -> CropBatches:
        return SimulatedBatches(self, num_points, seed)


class SimulatedBatches(CropBatches):
    """With real tiles, the batch is three times as long.

    The simulated crops are followed by real ones that have lost points, for the student, and those
    by the same crops whole, for the teacher. Both are asked about the same points.
    """

    scenes: SimulatedSet

    def __init__(self, scenes: SimulatedSet, num_points: int, seed: int) -> None:
        super().__init__(replace(scenes, classes=None), num_points, seed)
        self.scenes, self.asked_count = scenes, num_points // 2 if scenes.classes else 0

    def examples(self, numbers: list[int]) -> list[Example]:
        pairs = [self._two_views(number) for number in numbers] if self.scenes.tiles else []
        return [*super().examples(numbers), *(pair[view] for view in (0, 1) for pair in pairs)]

    def place(self, number: int, random: np.random.Generator) -> tuple[Tile, int, Sparser | None]:
        tile = self.scenes.scan((0, self.seed, number // _CROPS * _SCANS + number % _SCANS))
        rows = tile.array("voxel_starts")[random.integers(tile.voxel_count, size=_CANDIDATES)]
        if self.scenes.classes and random.random() < _BY_CLASS:
            labels = self.labels(tile, rows)
            rows = rows[labels == random.choice(np.unique(labels))]
        return tile, rows[0], None

    def any_point(self, random: np.random.Generator) -> tuple[Tile, int]:
        return super().any_point(random) if self.scenes.tiles else self.place(0, random)[:2]

    def labels(self, tile: Tile, rows: np.ndarray) -> np.ndarray:
        return to_classes(tile.array("codes")[rows], self.scenes.codes_in(tile))

    def _two_views(self, number: int) -> tuple[Example, Example]:
        random = np.random.default_rng([self.seed, 2, number])
        tile, row = self.any_point(random)
        centre, sparser = (
            tile.array("points")[row, :2],
            Sparser(_LEAST_LEFT ** random.random(), row, random),
        )
        whole, thinned = (
            cut(tile, centre, self.num_points, tile.voxel_size, of, self.shape)
            for of in (None, sparser)
        )
        _, in_whole, in_thinned = np.intersect1d(whole.voxels, thinned.voxels, return_indices=True)
        weights = whole.weights[in_whole].astype(float)  # the teacher knows less at the rim
        drawn = random.choice(len(weights), self.asked_count, p=weights / weights.sum())
        rows = random.integers(thinned.firsts[in_thinned[drawn]], thinned.ends[in_thinned[drawn]])
        labels = np.full(len(rows), UNLABELLED)
        return (
            self.example(tile, thinned, rows, thinned.anchors[in_thinned[drawn]], labels, random),
            self.example(tile, whole, rows, whole.anchors[in_whole[drawn]], labels, random),
        )
