"""The batches of a `SceneSet`: random crops to train on, and whole tiles to score."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from point2vec.cloud import UNLABELLED, Cloud, Parts
from point2vec.data.batches import Asked, Batch, make_batch
from point2vec.scenes.codes import to_classes
from point2vec.scenes.crops import Crop, Sparser, crop_cloud, crop_heights, cut, reach
from point2vec.scenes.tile import Tile

if TYPE_CHECKING:
    from point2vec.scenes.dataset import SceneSet

_POOL = 20_000  # labelled points of each class, on which crops are centred
_BY_CLASS = 0.8  # the share of crops that are centred on a class, and not just anywhere
_STEPS_IN_REACH = 11  # a crop's centre lies up to one such step from the point that was drawn
_SPARSER, _SPARSEST = 0.5, 0.15  # the share of crops that lose points, and the least that is left


class CropBatches(Dataset[Batch]):
    """Maps crops' numbers to a batch. Each follows from the seed and its number alone.

    With classes, each cloud has the encoder's points first, and then those whose labels are asked.
    """

    def __init__(self, scenes: "SceneSet", num_points: int, seed: int) -> None:
        self.scenes, self.num_points, self.seed = scenes, num_points, seed
        self.voxel_ends = np.cumsum([tile.voxel_count for tile in scenes.tiles])
        self.pools: list[np.ndarray] = []
        if scenes.classes is not None:
            most = scenes.labels_per_class or _POOL
            self.labelled = scenes.draw_labelled(most, np.random.default_rng(seed))
            classes = self.labelled[:, 2]
            self.pools = [self.labelled[classes == label] for label in np.unique(classes)]

    def __getitem__(self, numbers: list[int]) -> Batch:
        clouds, asked = zip(*map(self._crop, numbers or [0]), strict=True)
        batch = make_batch(clouds, self.num_points, is_fitted=True)
        if self.pools:
            batch = batch._replace(asked=Asked(*map(torch.stack, zip(*asked, strict=True))))
        return batch._replace(indices=numbers)

    def _crop(self, number: int) -> tuple[Cloud, tuple[torch.Tensor, ...]]:
        random = np.random.default_rng([self.seed, int(self.scenes.is_held_out), number])
        index, row = self._draw_point(random)
        tile, sparser = self.scenes.tiles[index], None
        origin = tile.array("points")[row].copy()
        origin[:2] += random.uniform(-1, 1, 2) * reach(tile, self.num_points) / _STEPS_IN_REACH
        if not self.scenes.is_held_out and random.random() < _SPARSER:
            sparser = Sparser(_SPARSEST ** random.random(), row, random)
        covering = np.hypot(*(origin - tile.array("points")[row])[:2]) + 1.5 * tile.voxel_size
        crop = cut(tile, origin[:2], self.num_points, covering, sparser)
        origin[2] = np.median(tile.array("points")[crop.shown, 2])
        if not self.pools:
            return crop_cloud(tile, crop.shown, origin), ()

        labels = self._labels(index, (asked := crop.asked()).rows)
        known, count = np.flatnonzero(labels != UNLABELLED), self._asked_count()
        chosen = np.zeros(count, int)
        chosen[: len(known)] = random.permutation(known)[:count]
        labels = np.where(np.arange(count) < len(known), labels[chosen], UNLABELLED)
        cloud = crop_cloud(tile, np.r_[crop.shown, asked.rows[chosen]], origin)
        anchors = torch.from_numpy(asked.anchors[chosen])
        return cloud, (crop_heights(tile, crop), anchors, torch.from_numpy(labels))

    def anywhere(self, random: np.random.Generator) -> tuple[Tile, Crop]:
        """A crop that is drawn without a look at the labels."""
        index, row = self._any_point(random)
        tile = self.scenes.tiles[index]
        return tile, cut(tile, tile.array("points")[row, :2], self.num_points)

    def _asked_count(self) -> int:
        return min(self.num_points // 2, len(self.labelled))

    def _draw_point(self, random: np.random.Generator) -> tuple[int, int]:
        """Its tile and row. Every class is drawn equally often, however rare it is."""
        if self.pools and (self.scenes.labels_per_class or random.random() < _BY_CLASS):
            index, row, _ = random.choice(self.pools[random.integers(len(self.pools))])
            return index, row
        return self._any_point(random)

    def _any_point(self, random: np.random.Generator) -> tuple[int, int]:
        voxel = random.integers(self.voxel_ends[-1])
        index = int(self.voxel_ends.searchsorted(voxel, side="right"))
        from_the_end = voxel - self.voxel_ends[index]
        return index, self.scenes.tiles[index].array("voxel_starts")[from_the_end - 1]

    def _labels(self, index: int, rows: np.ndarray) -> np.ndarray:
        tile = self.scenes.tiles[index]
        labels = to_classes(tile.array("codes")[rows], self.scenes.codes_in(tile))
        if self.scenes.labels_per_class:
            kept = self.labelled[self.labelled[:, 0] == index, 1]
            labels[~np.isin(rows, kept)] = UNLABELLED
        return labels


class WholeTiles(NamedTuple):
    """A batch of an evaluation. The task reads the tiles itself, a few crops at a time."""

    tiles: list[tuple[Tile, Parts]]  # with each class's codes in it
    indices: list[int]
    crops_at_once: int

    def to(self, *_: object, **__: object) -> Self:
        return self


class TileBatches(Dataset[WholeTiles]):
    def __init__(self, scenes: "SceneSet", crops_at_once: int) -> None:
        self.tiles = [(tile, scenes.codes_in(tile)) for tile in scenes.tiles]
        self.crops_at_once = crops_at_once

    def __getitem__(self, indices: list[int]) -> WholeTiles:
        return WholeTiles([self.tiles[index] for index in indices], indices, self.crops_at_once)
