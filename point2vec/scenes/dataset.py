"""A set of tiles as one split of a data set."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset

from point2vec.cloud import Parts, require_width
from point2vec.data.batches import Split
from point2vec.data.config import EXAMPLE_CLASSES, REST
from point2vec.data.corpus import Splits
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.preprocessing import Preprocessing
from point2vec.nn.ground import Sight
from point2vec.scenes.batches import CropBatches, TileBatches
from point2vec.scenes.codes import UNCLASSIFIED, to_classes
from point2vec.scenes.footprints import read_fingerprints, shared_ground
from point2vec.scenes.labelling import Labelling
from point2vec.scenes.tile import Tile
from point2vec.utils.errors import require, warn

VOXELS_A_CROP = 2048  # for the length of an epoch, which is about one pass over the tiles
_SHORTEST_EPOCH = 1024  # crops
_VALIDATION_CROPS = 128
_SAMPLE = 100_000  # points from which the channels' scaling is estimated
_NEARLY_ALL = 0.98  # of a tile's points, since rounding moves a few across its edge


@dataclass(frozen=True)
class SceneSet(Split):
    """Its items are random crops. Those of a held-out split with classes are whole tiles."""

    tiles: tuple[Tile, ...]
    classes: dict[str, tuple[int, ...]] | None
    is_held_out: bool
    labels_per_class: int | None = None
    labelling: Labelling = field(default_factory=Labelling)
    sight: Sight = "narrow"  # of the head
    is_endless = True

    def codes_in(self, tile: Tile) -> Parts:
        """Each class's codes. A held-out split is scored on the user's classes as they are."""
        classes = self.classes or {}
        takes_rest = not self.is_held_out or REST in classes
        return self.labelling.codes_in(tile, classes, takes_rest)

    @property
    def is_scored(self) -> bool:
        return self.is_held_out and self.classes is not None

    def __len__(self) -> int:
        if self.is_scored or not self.tiles:
            return len(self.tiles)
        if self.is_held_out:
            return _VALIDATION_CROPS
        voxel_count = sum(tile.voxel_count for tile in self.tiles)
        return max(voxel_count // VOXELS_A_CROP, _SHORTEST_EPOCH)

    @property
    def point_count(self) -> int:
        return sum(tile.point_count for tile in self.tiles)

    @property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints.joined([read_fingerprints(tile) for tile in self.tiles])

    def are_among(self, known: Fingerprints) -> np.ndarray:
        is_known = super().are_among(known)
        for index in np.flatnonzero(~is_known):
            tile = self.tiles[index]
            _, shared_points = shared_ground(tile, known.footprints)
            is_known[index] = shared_points >= _NEARLY_ALL * tile.point_count
        return is_known

    def without_ground_of(self, trained: Fingerprints) -> Self:
        if not self.is_scored:
            return self
        tiles = []
        for tile in self.tiles:
            cells, point_count = shared_ground(tile, trained.footprints)
            if point_count:
                tile = replace(tile, trained_cells=cells, trained_point_count=point_count)
            tiles.append(tile)
        return replace(self, tiles=tuple(tiles))

    def subset(self, indices: np.ndarray) -> Self:
        tiles = tuple(self.tiles[index] for index in indices)
        return replace(self, tiles=tiles)

    def held_out(self, indices: np.ndarray) -> Self:
        return replace(self.subset(indices), is_held_out=True, labels_per_class=None)

    def check_for_training(self, class_names: tuple[str, ...]) -> None:
        require(self.tiles, "The data has no tile with points to train on, only held-out ones.")
        if self.classes is not None:
            _check_training_labels(self)

    def batches(self, num_points: int, seed: int = 0) -> CropBatches:
        return CropBatches(self, num_points, seed)

    def for_evaluation(self, num_points: int, batch_size: int) -> tuple[Dataset[Any], int]:
        if self.is_scored:  # a whole tile is a batch by itself
            return TileBatches(self, crops_at_once=batch_size), 1
        return super().for_evaluation(num_points, batch_size)

    def describe(self, name: str) -> str:
        summary = f"{self.point_count:,} {name} points in {len(self.tiles):,} tile(s)"
        trained_points = sum(tile.trained_point_count for tile in self.tiles)
        if trained_points:
            summary += f" ({trained_points:,} not scored since their ground was trained on)"
        if self.is_held_out or not self.classes or not self.tiles:
            return summary
        counts = self.class_counts().sum(0)
        labels = []
        for class_name, count in zip(self.classes, counts, strict=True):
            labels.append(f"{class_name} {count:,}")
        return f"{summary} (labels: {', '.join(labels)})"

    def class_counts(self) -> np.ndarray:
        """The number of labelled points, as (tiles, classes)."""
        class_count = len(self.classes or ())
        counts = np.zeros((len(self.tiles), class_count), int)
        for index, tile in enumerate(self.tiles):
            for label, codes in enumerate(self.codes_in(tile)):
                for code in codes:
                    counts[index, label] += tile.code_counts.get(code, 0)
        return counts

    def label_counts(self) -> np.ndarray:
        """How many labels of each class are trained on."""
        counts = self.class_counts().sum(0)
        return counts.clip(0, self.labels_per_class)

    def labelled_fraction(self) -> float:
        """The fraction of labelled points, among those that have a class's code or no real code."""
        candidates = self.point_count
        for tile in self.tiles:
            candidate_codes = set(UNCLASSIFIED).union(*self.codes_in(tile))
            for code, count in tile.code_counts.items():
                if code not in candidate_codes:
                    candidates -= count
        return self.label_counts().sum() / candidates

    def draw_labelled(self, per_class: int, random: np.random.Generator) -> np.ndarray:
        """Up to `per_class` points of each class, all equally likely, as sorted (tile, row, class).

        A point's rank is its place among all points of its class. The ranks are drawn first, so
        that the tiles can then be read in pieces.
        """
        ranks_by_class = []
        for total in self.class_counts().sum(0):
            count = min(total, per_class)
            ranks = random.choice(total, count, replace=False)
            ranks_by_class.append(np.sort(ranks))

        drawn = [np.empty((0, 3), int)]
        next_rank = [0] * len(ranks_by_class)
        for tile_index, label, rows in self._rows_by_class():
            ranks = ranks_by_class[label] - next_rank[label]
            start, end = ranks.searchsorted([0, len(rows)])
            chosen = rows[ranks[start:end]]
            columns = np.broadcast_arrays(tile_index, chosen, label)
            drawn.append(np.column_stack(columns))
            next_rank[label] += len(rows)
        return np.unique(np.concatenate(drawn), axis=0)

    def _rows_by_class(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """A tile's index, a class, and the rows of that class in one piece of the tile."""
        counts = self.class_counts()
        for tile_index, tile in enumerate(self.tiles):
            if not counts[tile_index].any():
                continue
            class_codes = self.codes_in(tile)
            for piece in tile.pieces():
                codes = tile.array("codes")[piece]
                labels = to_classes(codes, class_codes)
                for label in range(len(class_codes)):
                    rows = piece.start + np.flatnonzero(labels == label)
                    yield tile_index, label, rows

    def sample_attributes(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """The values of these channels at evenly spaced points."""
        step = 1 + self.point_count // _SAMPLE
        rows = slice(None, None, step)
        samples = [tile.attributes(rows) for tile in self.tiles]
        attributes = {}
        for name in names:
            pieces = []
            for tile, sample in zip(self.tiles, samples, strict=True):
                if name not in sample:
                    continue
                pieces.append(sample[name])
                width = pieces[-1].shape[1]
                first_width = pieces[0].shape[1]
                require_width(name, width, first_width, tile.name)
            if pieces:
                attributes[name] = np.concatenate(pieces)
        return attributes


def scene_splits(
    name: str, preprocessing: Preprocessing, sets: Mapping[str, SceneSet]
) -> Splits[SceneSet]:
    """Gather sets of tiles as a data set, whose classes are those of the training set."""
    classes = sets["train"].classes or {}
    class_names = tuple(classes)
    class_codes = tuple(classes.values())
    return Splits[SceneSet].of(name, preprocessing, sets, class_names, class_codes or None)


def _check_training_labels(train: SceneSet) -> None:
    classes = train.classes or {}
    counts = train.class_counts().sum(0)
    code_counts: Counter[int] = Counter()
    for tile in train.tiles:
        code_counts.update(tile.code_counts)
    is_users_class = [name != REST for name in classes]
    require(
        counts[is_users_class].any(),
        f"No training point has a code of data.classes. {_describe_codes(code_counts)}",
    )
    for name, count in zip(classes, counts, strict=True):
        if name == REST:
            continue
        codes = list(classes[name])
        has_code = any(code in code_counts for code in codes)
        require(
            count or not has_code,
            f"The class {name} has the code {min(codes)}, but the tiles are labelled in places "
            "only, and that code is also on all that nobody has labelled, such as most of the "
            f"ground. Give the true points of {name} another code, or leave the class out. If "
            "every point is labelled after all, add --data.fully_labelled true.",
        )
        if not count:
            warn(f"The class {name} cannot be learnt: no training point has a code of {codes}.")
        elif train.labels_per_class and count < train.labels_per_class:
            warn(f"The class {name} has only {count:,} labelled points, and all are kept.")


def _describe_codes(code_counts: Counter[int]) -> str:
    if not code_counts:
        return "The tiles have no classification. Name another field with --data.label_column."
    commonest = sorted(code_counts.most_common(30))
    listed = ", ".join(f"{code} ({count:,})" for code, count in commonest)
    return f"The training tiles' codes and their points: {listed}. For example: {EXAMPLE_CLASSES}"
