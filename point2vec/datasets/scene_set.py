"""The tiles of one split, and where their labelled points are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from point2vec.channels import require_width
from point2vec.datasets.catalog import Parts
from point2vec.datasets.class_codes import to_classes
from point2vec.errors import require
from point2vec.scenes.building import POINTS_AT_ONCE
from point2vec.scenes.tile import Tile

VOXELS_A_CROP = 2048  # for the length of an epoch, which is about one pass over the tiles
_SHORTEST_EPOCH, _VALIDATION_CROPS = 1024, 128
_SAMPLE = 100_000
_UNCLASSIFIED = -1, 0, 1  # an empty cell, and the two codes that LAS has for it


@dataclass(frozen=True)
class SceneSet:
    """Its items are crops, but for a held-out split with classes, which is scored by the tile."""

    tiles: tuple[Tile, ...]
    classes: Parts | None  # each one's codes
    is_held_out: bool
    labels_per_class: int | None = None

    @property
    def is_scored(self) -> bool:
        return self.is_held_out and self.classes is not None

    def __len__(self) -> int:
        if self.is_scored or not self.tiles:
            return len(self.tiles)
        if self.is_held_out:
            return _VALIDATION_CROPS
        return max(sum(tile.voxel_count for tile in self.tiles) // VOXELS_A_CROP, _SHORTEST_EPOCH)

    def require_tiles(self) -> None:
        require(self.tiles, "The data has no tile with points to train on, only held-out ones.")

    def describe(self, split: str) -> str:
        points = sum(tile.point_count for tile in self.tiles)
        return f"{points:,} {split} points in {len(self.tiles):,} tile(s)"

    def class_counts(self) -> np.ndarray:
        """The labelled points (tiles, classes)."""
        return np.array(
            [
                [sum(tile.code_counts.get(code, 0) for code in own) for own in self.classes or ()]
                for tile in self.tiles
            ]
        )

    def labelled_share(self) -> float:
        """Among the points that may be of a class. One with another real code is not."""
        possible = {*_UNCLASSIFIED, *(code for own in self.classes or () for code in own)}
        others = [
            n for t in self.tiles for code, n in t.code_counts.items() if code not in possible
        ]
        counts = self.class_counts().sum(0).clip(0, self.labels_per_class)
        return counts.sum() / (sum(tile.point_count for tile in self.tiles) - sum(others))

    def draw_labelled(self, most: int, random: np.random.Generator) -> np.ndarray:
        """Up to `most` points of each class, all equally likely, as sorted (tile, row, class)."""
        assert self.classes is not None
        counts = self.class_counts()
        ranks = [np.sort(random.choice(n, min(n, most), replace=False)) for n in counts.sum(0)]
        drawn, seen = [np.empty((0, 3), int)], np.zeros(len(ranks), int)
        for index, tile in enumerate(self.tiles):
            for first in range(0, tile.point_count if counts[index].any() else 0, POINTS_AT_ONCE):
                codes = tile.array("codes")[first : first + POINTS_AT_ONCE]
                labels = to_classes(codes, self.classes)
                for label, own in enumerate(ranks):
                    rows = first + np.flatnonzero(labels == label)
                    here = own[slice(*own.searchsorted([seen[label], seen[label] + len(rows)]))]
                    drawn.append(
                        np.column_stack(np.broadcast_arrays(index, rows[here - seen[label]], label))
                    )
                    seen[label] += len(rows)
        return np.unique(np.concatenate(drawn), axis=0)

    def sample_attributes(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Their values at evenly spaced points."""
        step = 1 + sum(tile.point_count for tile in self.tiles) // _SAMPLE
        samples = [tile.attributes(slice(None, None, step)) for tile in self.tiles]
        of_each = {name: [own[name] for own in samples if name in own] for name in names}
        for name, values in of_each.items():
            for tile, own in zip(self.tiles, samples, strict=True):
                if name in own:
                    require_width(name, own[name].shape[1], values[0].shape[1], tile.name)
        return {name: np.concatenate(values) for name, values in of_each.items() if values}
