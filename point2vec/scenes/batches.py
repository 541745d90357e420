"""The batches of a `SceneSet`: random crops to train on, and whole tiles to score."""

from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from point2vec.cloud import UNLABELLED, Cloud, Parts
from point2vec.data.batches import Batch, Queries, make_batch
from point2vec.nn.ground import Sight
from point2vec.scenes.codes import to_classes
from point2vec.scenes.crops import SQUARE, Crop, Sparser, crop_cloud, cut, reach
from point2vec.scenes.ground import ground_of
from point2vec.scenes.tile import Tile

_POOL = 20_000  # labelled points of each class, on which crops are centred
_BY_CLASS = 0.8  # the fraction of crops that are centred on a class, and not just anywhere
_STEPS_IN_REACH = 11  # a crop's centre lies up to one such step from the point that was drawn
_THINNED = 0.5  # the fraction of crops that lose points
_LEAST_LEFT = 0.15  # the least fraction of its points that such a crop keeps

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
    def sight(self) -> Sight: ...
    @property
    def labels_per_class(self) -> int | None: ...
    def codes_in(self, tile: Tile) -> Parts: ...
    def draw_labelled(self, per_class: int, random: np.random.Generator) -> np.ndarray: ...
    def label_counts(self) -> np.ndarray: ...
    def labelled_fraction(self) -> float: ...


class CropBatches(Dataset[Batch]):
    """Maps crops' numbers to a batch. Each crop follows from the seed and its number alone.

    With classes, each cloud has the encoder's input points first, and then the labelled queries.
    """

    def __init__(self, scenes: Scenes, num_points: int, seed: int) -> None:
        self.scenes = scenes
        self.num_points = num_points
        self.seed = seed
        self.shape = None if scenes.sight == "narrow" else SQUARE
        self.voxel_ends = np.cumsum([tile.voxel_count for tile in scenes.tiles])
        self.pools: list[np.ndarray] = []  # the rows of `labelled` for each class
        self.query_count = 0
        if scenes.classes is not None:
            self._draw_pools()

    def _draw_pools(self) -> None:
        per_class = self.scenes.labels_per_class or _POOL
        random = np.random.default_rng(self.seed)
        self.labelled = self.scenes.draw_labelled(per_class, random)
        _, _, labels = self.labelled.T
        for label in np.unique(labels):
            pool = self.labelled[labels == label]
            self.pools.append(pool)
        self.query_count = min(self.num_points // 2, len(labels))

    def __getitem__(self, numbers: list[int]) -> Batch:
        examples = self.examples(numbers or [0])
        clouds, queries = zip(*examples, strict=True)
        batch = make_batch(clouds, self.num_points, is_fitted=True)
        if self.query_count:
            fields = zip(*queries, strict=True)
            stacked = Queries._make(torch.stack(field) for field in fields)
            batch = batch._replace(queries=stacked)
        return batch._replace(indices=numbers)

    def examples(self, numbers: list[int]) -> list[Example]:
        return [self._labelled_crop(number) for number in numbers]

    def _labelled_crop(self, number: int) -> Example:
        stream = int(self.scenes.is_held_out)
        random = np.random.default_rng([self.seed, stream, number])
        tile, row, sparser = self.place(number, random)
        crop = self._crop_near(tile, row, sparser, random)
        if self.query_count:
            rows, anchors, _ = crop.queries()
        else:
            rows = anchors = np.zeros(0, int)
        labels = self.labels(tile, rows)
        chosen, labels = self._choose_queries(labels, random)
        return self.example(tile, crop, rows[chosen], anchors[chosen], labels, random)

    def _crop_near(
        self, tile: Tile, row: int, sparser: Sparser | None, random: np.random.Generator
    ) -> Crop:
        """A crop that predicts the point in this row, and whose centre lies a little off it."""
        radius = reach(tile, self.num_points)
        shift = random.uniform(-1, 1, 2) * radius / _STEPS_IN_REACH
        xy = tile.array("points")[row, :2]
        covering = np.hypot(*shift) + 1.5 * tile.voxel_size
        return cut(tile, xy + shift, self.num_points, covering, sparser, self.shape)

    def _choose_queries(
        self, labels: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The indices of `query_count` labelled points and their labels, padded if too few."""
        candidates = np.flatnonzero(labels != UNLABELLED)
        count = min(self.query_count, len(candidates))
        chosen = np.zeros(self.query_count, int)
        chosen[:count] = random.choice(candidates, count, replace=False)
        chosen_labels = labels[chosen]
        chosen_labels[count:] = UNLABELLED
        return chosen, chosen_labels

    def example(
        self,
        tile: Tile,
        crop: Crop,
        rows: np.ndarray,
        anchors: np.ndarray,
        labels: np.ndarray,
        random: np.random.Generator,
    ) -> Example:
        heights = tile.array("points")[crop.input_rows, 2]
        origin = np.append(crop.centre, np.median(heights))
        all_rows = np.concatenate([crop.input_rows, rows])
        cloud = crop_cloud(tile, all_rows, origin)
        if not self.query_count:
            return cloud, None
        turn = int(random.integers(8))
        ground = ground_of(tile, crop, self.scenes.sight, turn)
        queries = Queries(
            anchors=torch.from_numpy(anchors),
            labels=torch.from_numpy(labels),
            heights=ground.heights,
            map=ground.map,
            places=ground.places,
        )
        return cloud, queries

    def place(self, number: int, random: np.random.Generator) -> tuple[Tile, int, Sparser | None]:
        """A point near a crop's centre. Every class is drawn equally often, however rare it is."""
        if self._draws_by_class(random):
            pool_index = random.integers(len(self.pools))
            tile_index, row, _ = random.choice(self.pools[pool_index])
            tile = self.scenes.tiles[tile_index]
        else:
            tile, row = self.any_point(random)
        if self.scenes.is_held_out or random.random() >= _THINNED:
            return tile, row, None
        fraction = _LEAST_LEFT ** random.random()
        return tile, row, Sparser(fraction, row, random)

    def _draws_by_class(self, random: np.random.Generator) -> bool:
        if not self.pools:
            return False
        if self.scenes.labels_per_class:  # a crop from just anywhere would rarely hold a label
            return True
        return random.random() < _BY_CLASS

    def any_point(self, random: np.random.Generator) -> tuple[Tile, int]:
        """The tile and the row of a voxel's lowest point. All voxels are equally likely."""
        ends = self.voxel_ends
        voxel = random.integers(ends[-1])
        index = int(ends.searchsorted(voxel, side="right"))
        tile = self.scenes.tiles[index]
        first_voxel = ends[index] - tile.voxel_count
        starts = tile.array("voxel_starts")
        return tile, starts[voxel - first_voxel]

    def anywhere(self, random: np.random.Generator) -> tuple[Tile, Crop]:
        """A crop that is drawn without a look at the labels."""
        tile, row = self.any_point(random)
        centre = tile.array("points")[row, :2]
        crop = cut(tile, centre, self.num_points, shape=self.shape)
        return tile, crop

    def labels(self, tile: Tile, rows: np.ndarray) -> np.ndarray:
        codes = tile.array("codes")[rows]
        labels = to_classes(codes, self.scenes.codes_in(tile))
        if self.scenes.labels_per_class:
            tile_index = self.scenes.tiles.index(tile)
            kept_tiles, kept_rows, _ = self.labelled.T
            kept_rows = kept_rows[kept_tiles == tile_index]
            is_kept = np.isin(rows, kept_rows)
            labels[~is_kept] = UNLABELLED
        return labels


class WholeTiles(NamedTuple):
    """A batch of an evaluation. The task reads the tiles itself, a few crops at a time."""

    tiles: list[tuple[Tile, Parts]]  # each with the codes that make up each class in it
    indices: list[int]
    crops_at_once: int

    def to(self, *_: object, **__: object) -> Self:
        return self


class TileBatches(Dataset[WholeTiles]):
    def __init__(self, scenes: Scenes, crops_at_once: int) -> None:
        self.tiles = [(tile, scenes.codes_in(tile)) for tile in scenes.tiles]
        self.crops_at_once = crops_at_once

    def __getitem__(self, indices: list[int]) -> WholeTiles:
        tiles = [self.tiles[index] for index in indices]
        return WholeTiles(tiles, indices, self.crops_at_once)
