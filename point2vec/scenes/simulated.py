"""Endless simulated scans as a data set, and beside the real tiles that a model adapts to."""

import warnings
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from point2vec.cloud import UNLABELLED
from point2vec.data.config import DataConfig, with_rest
from point2vec.data.corpus import Splits
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import ReadOptions
from point2vec.scenes.batches import CropBatches, Example
from point2vec.scenes.codes import noise_codes, to_classes
from point2vec.scenes.crops import Crop, Sparser, cut
from point2vec.scenes.dataset import SceneSet, scene_splits
from point2vec.scenes.labelling import Labelling
from point2vec.scenes.simulator import simulate
from point2vec.scenes.sorting import build_tile
from point2vec.scenes.tile import Tile
from point2vec.utils.errors import Point2VecWarning, require
from point2vec.utils.leftovers import temporary_folder

# An epoch. Simulating a scan takes as long as training on five crops.
_CROPS = 1024
_SCANS = 32

_VALIDATION_SCANS = 8
_VALIDATION_SIDE = 64  # metres
_CANDIDATES = 2000  # points to choose a crop's centre from
_BY_CLASS = 0.5  # the fraction of crops for which a class is drawn first
_LEAST_LEFT = 0.2  # the least fraction of a real crop's points that the student sees
_STANDARD = Labelling(is_standard=True)
_FILE_KEYS = "columns", "label_column", "unit", "labels_per_class", "val_fraction", "fully_labelled"

# Parts of seeds, which keep these random streams apart
_TRAINING_STREAM = 0
_VALIDATION_STREAM = 1
_REAL_CROP_STREAM = 2


def open_simulated(config: DataConfig, defaults: Preprocessing, is_new: bool) -> Splits[SceneSet]:
    config.refuse(_FILE_KEYS, "your own tiles, and not for simulated scans")
    preprocessing = config.preprocessing(defaults)
    classes = config.class_codes
    require(
        preprocessing.voxel_size, "Simulated scans are scenes. Start from -c pretrain_airborne."
    )
    require(preprocessing.up_axis == "z", "Simulated scans are z up. Leave data.up_axis out.")
    require(_can_simulate(preprocessing), "The only channel of simulated scans is returns.")
    if classes and is_new:
        classes = with_rest(classes)

    train = SimulatedSet(
        (), classes, is_held_out=False, labelling=_STANDARD, preprocessing=preprocessing
    )
    val_tiles = []
    for number in range(_VALIDATION_SCANS):
        seed = _VALIDATION_STREAM, number
        val_tiles.append(train.scan(seed, _VALIDATION_SIDE))
    val = SceneSet(tuple(val_tiles), classes, is_held_out=True, labelling=_STANDARD)
    return scene_splits("simulated", preprocessing, {"train": train, "val": val})


def _can_simulate(preprocessing: Preprocessing) -> bool:
    """Whether simulated scans have all the channels that the model takes."""
    return set(preprocessing.channel_names) <= {"returns"}


@lru_cache(maxsize=_SCANS)
def _simulated_tile(
    seed: tuple[int, ...], side: float | None, preprocessing: Preprocessing, hidden: tuple[int, ...]
) -> Tile:
    with (
        temporary_folder() as folder,
        warnings.catch_warnings(action="ignore", category=Point2VecWarning),  # about its returns
    ):
        cloud = simulate(seed, side)
        attributes = dict(cloud.attributes)
        attributes["classification"] = np.asarray(cloud.parts)
        cloud = replace(cloud, attributes=attributes)
        tile = build_tile(cloud, preprocessing, ReadOptions(), Path(folder), hidden)
        return tile.in_memory()


@dataclass(frozen=True)
class SimulatedSet(SceneSet):
    """Any `tiles` are real ones, whose labels are never read."""

    preprocessing: Preprocessing | None = None

    @classmethod
    def beside(cls, real: SceneSet, preprocessing: Preprocessing) -> "SimulatedSet":
        require(real.tiles, "Adapting needs a folder of your own tiles as --data.data_dir.")
        require(
            _can_simulate(preprocessing),
            "Adapting needs simulated scans, whose only channel is returns. Adapt first, and add "
            "channels when you fine-tune.",
        )
        return cls(
            real.tiles,
            real.classes,
            is_held_out=False,
            labelling=_STANDARD,
            sight=real.sight,
            preprocessing=preprocessing,
        )

    def scan(self, seed: tuple[int, ...], side: float | None = None) -> Tile:
        assert self.preprocessing is not None
        preprocessing = replace(self.preprocessing, up_axis="z")
        hidden = noise_codes(self.classes, learns=True)
        return _simulated_tile(seed, side, preprocessing, hidden)

    def __len__(self) -> int:
        return _CROPS

    @property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(np.zeros(1, np.int64))  # which is no tile's

    def check_for_training(self, class_names: tuple[str, ...]) -> None:
        """Every class has endless labels, or none that a file could supply."""

    def labelled_fraction(self) -> float:
        return 1.0

    def describe(self, name: str) -> str:
        if not self.tiles:
            return f"endless {name} scans"
        real = replace(self, classes=None)
        return SceneSet.describe(real, "unlabelled")

    def batches(self, num_points: int, seed: int = 0) -> CropBatches:
        return SimulatedBatches(self, num_points, seed)


class SimulatedBatches(CropBatches):
    """Batches of simulated crops. With real tiles, a batch is three times as long.

    The simulated crops are followed by real ones that have lost points, for the student, and those
    by the same crops whole, for the teacher. Both have the same queries.
    """

    scenes: SimulatedSet

    def __init__(self, scenes: SimulatedSet, num_points: int, seed: int) -> None:
        unlabelled = replace(scenes, classes=None)  # so that no labels of real tiles are read
        super().__init__(unlabelled, num_points, seed)
        self.scenes = scenes
        if scenes.classes:
            self.query_count = num_points // 2

    def examples(self, numbers: list[int]) -> list[Example]:
        student_views = []
        teacher_views = []
        if self.scenes.tiles:
            for number in numbers:
                student_view, teacher_view = self._two_views(number)
                student_views.append(student_view)
                teacher_views.append(teacher_view)
        simulated = super().examples(numbers)
        return simulated + student_views + teacher_views

    def place(self, number: int, random: np.random.Generator) -> tuple[Tile, int, Sparser | None]:
        epoch = number // _CROPS
        scan_number = epoch * _SCANS + number % _SCANS
        seed = _TRAINING_STREAM, self.seed, scan_number
        tile = self.scenes.scan(seed)
        voxels = random.integers(tile.voxel_count, size=_CANDIDATES)
        rows = tile.array("voxel_starts")[voxels]
        if self.scenes.classes and random.random() < _BY_CLASS:
            labels = self.labels(tile, rows)
            label = random.choice(np.unique(labels))
            rows = rows[labels == label]
        return tile, rows[0], None

    def any_point(self, random: np.random.Generator) -> tuple[Tile, int]:
        if self.scenes.tiles:
            return super().any_point(random)
        tile, row, _ = self.place(0, random)
        return tile, row

    def labels(self, tile: Tile, rows: np.ndarray) -> np.ndarray:
        codes = tile.array("codes")[rows]
        return to_classes(codes, self.scenes.codes_in(tile))

    def _two_views(self, number: int) -> tuple[Example, Example]:
        """A real crop as the student sees it, thinned, and as the teacher sees it, whole."""
        seed = self.seed, _REAL_CROP_STREAM, number
        random = np.random.default_rng(seed)
        tile, row = self.any_point(random)
        centre = tile.array("points")[row, :2]
        fraction = _LEAST_LEFT ** random.random()
        sparser = Sparser(fraction, row, random)
        covering = tile.voxel_size
        whole = cut(tile, centre, self.num_points, covering, shape=self.shape)
        thinned = cut(tile, centre, self.num_points, covering, sparser, self.shape)

        whole, thinned = self._draw_common_voxels(whole, thinned, random)
        rows = random.integers(thinned.starts, thinned.ends)  # one point from each voxel
        labels = np.full(len(rows), UNLABELLED)
        student_view = self.example(tile, thinned, rows, thinned.anchors, labels, random)
        teacher_view = self.example(tile, whole, rows, whole.anchors, labels, random)
        return student_view, teacher_view

    def _draw_common_voxels(
        self, whole: Crop, thinned: Crop, random: np.random.Generator
    ) -> tuple[Crop, Crop]:
        """Both crops, with the same `query_count` voxels in the same order."""
        _, in_whole, in_thinned = np.intersect1d(whole.voxels, thinned.voxels, return_indices=True)
        weights = whole.weights[in_whole].astype(float)  # the teacher knows less at the rim
        probabilities = weights / weights.sum()
        drawn = random.choice(len(weights), self.query_count, p=probabilities)
        whole = whole.select(in_whole[drawn])
        thinned = thinned.select(in_thinned[drawn])
        return whole, thinned
