"""The batches of a `SceneSet`: random crops to train on, and whole tiles to score."""

from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from point2vec.cloud import UNLABELLED, Cloud, Parts
from point2vec.data.batches import Batch, Queries, make_batch
from point2vec.scenes.codes import to_classes
from point2vec.scenes.crops import SQUARE, Crop, Sparser, crop_cloud, cut, reach
from point2vec.scenes.ground import ground_of
from point2vec.scenes.tile import Tile

_POOL = 20_000  # labelled points of each class, on which crops are centred
_BY_CLASS = 0.8  # the share of crops that are centred on a class, and not just anywhere
_STEPS_IN_REACH = 11  # a crop's centre lies up to one such step from the point that was drawn
_SPARSER, _SPARSEST = 0.5, 0.15  # the share of crops that lose points, and the least that is left


Example = tuple[Cloud, Queries | None]


class Scenes(Protocol):
    """What the batches read of a `SceneSet`."""

    @property
    def tiles(self) -> tuple[Tile, ...]: ...
    @property
    def classes(self) -> dict[str, tuple[int, ...]] | None: ...
    @property
    def is_held_out(self) -> bool: ...
    @property
    def is_wide(self) -> bool: ...
    @property
    def labels_per_class(self) -> int | None: ...
    def codes_in(self, tile: Tile) -> Parts: ...
    def draw_labelled(self, most: int, random: np.random.Generator) -> np.ndarray: ...
    def label_counts(self) -> np.ndarray: ...
    def labelled_share(self) -> float: ...


class CropBatches(Dataset[Batch]):
    """Maps crops' numbers to a batch. Each follows from the seed and its number alone.

    With classes, each cloud has the encoder's points first, and then those whose labels are asked.
    """

    def __init__(self, scenes: Scenes, num_points: int, seed: int) -> None:
        self.scenes, self.num_points, self.seed = scenes, num_points, seed
        self.shape = SQUARE if scenes.is_wide else None
        self.voxel_ends = np.cumsum([tile.voxel_count for tile in scenes.tiles])
        self.pools: list[np.ndarray] = []
        self.asked_count = 0
        if scenes.classes is not None:
            most = scenes.labels_per_class or _POOL
            self.labelled = scenes.draw_labelled(most, np.random.default_rng(seed))
            classes = self.labelled[:, 2]
            self.pools = [self.labelled[classes == label] for label in np.unique(classes)]
            self.asked_count = min(num_points // 2, len(self.labelled))

    def __getitem__(self, numbers: list[int]) -> Batch:
        clouds, asked = zip(*self.examples(numbers or [0]), strict=True)
        batch = make_batch(clouds, self.num_points, is_fitted=True)
        if self.asked_count:
            batch = batch._replace(asked=Queries(*map(torch.stack, zip(*asked, strict=True))))
        return batch._replace(indices=numbers)

    def examples(self, numbers: list[int]) -> list[Example]:
        return [self._labelled_crop(number) for number in numbers]

    def _labelled_crop(self, number: int) -> Example:
        random = np.random.default_rng([self.seed, int(self.scenes.is_held_out), number])
        tile, row, sparser = self.place(number, random)
        shift = random.uniform(-1, 1, 2) * reach(tile, self.num_points) / _STEPS_IN_REACH
        centre, covering = tile.array("points")[row, :2] + shift, np.hypot(*shift)
        covering += 1.5 * tile.voxel_size
        crop = cut(tile, centre, self.num_points, covering, sparser, self.shape)
        rows, anchors, _ = crop.asked(None if self.asked_count else np.zeros(0, int))
        labels = self.labels(tile, rows)
        known, count = np.flatnonzero(labels != UNLABELLED), self.asked_count
        chosen = np.zeros(count, int)
        chosen[: len(known)] = random.choice(known, min(count, len(known)), replace=False)
        labels = np.where(np.arange(count) < len(known), labels[chosen], UNLABELLED)
        return self.example(tile, crop, rows[chosen], anchors[chosen], labels, random)

    def example(
        self,
        tile: Tile,
        crop: Crop,
        rows: np.ndarray,
        anchors: np.ndarray,
        labels: np.ndarray,
        random: np.random.Generator,
    ) -> Example:
        origin = np.r_[crop.centre, np.median(tile.array("points")[crop.shown, 2])]
        cloud = crop_cloud(tile, np.r_[crop.shown, rows], origin)
        if not self.asked_count:
            return cloud, None
        ground = ground_of(tile, crop, self.scenes.is_wide, turn=int(random.integers(8)))
        return cloud, Queries(torch.from_numpy(anchors), torch.from_numpy(labels), *ground)

    def place(self, number: int, random: np.random.Generator) -> tuple[Tile, int, Sparser | None]:
        """A point near a crop's centre. Every class is drawn equally often, however rare it is."""
        if self.pools and (self.scenes.labels_per_class or random.random() < _BY_CLASS):
            index, row, _ = random.choice(self.pools[random.integers(len(self.pools))])
            tile = self.scenes.tiles[index]
        else:
            tile, row = self.any_point(random)
        if self.scenes.is_held_out or random.random() >= _SPARSER:
            return tile, row, None
        return tile, row, Sparser(_SPARSEST ** random.random(), row, random)

    def any_point(self, random: np.random.Generator) -> tuple[Tile, int]:
        voxel = random.integers(self.voxel_ends[-1])
        index = int(self.voxel_ends.searchsorted(voxel, side="right"))
        tile = self.scenes.tiles[index]
        return tile, tile.array("voxel_starts")[voxel - self.voxel_ends[index] - 1]

    def anywhere(self, random: np.random.Generator) -> tuple[Tile, Crop]:
        """A crop that is drawn without a look at the labels."""
        tile, row = self.any_point(random)
        return tile, cut(tile, tile.array("points")[row, :2], self.num_points, shape=self.shape)

    def labels(self, tile: Tile, rows: np.ndarray) -> np.ndarray:
        labels = to_classes(tile.array("codes")[rows], self.scenes.codes_in(tile))
        if self.scenes.labels_per_class:
            kept = self.labelled[self.labelled[:, 0] == self.scenes.tiles.index(tile), 1]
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
    def __init__(self, scenes: Scenes, crops_at_once: int) -> None:
        self.tiles = [(tile, scenes.codes_in(tile)) for tile in scenes.tiles]
        self.crops_at_once = crops_at_once

    def __getitem__(self, indices: list[int]) -> WholeTiles:
        return WholeTiles([self.tiles[index] for index in indices], indices, self.crops_at_once)
