"""A folder of tiles as a data set: flat, or in the folders train, val and test."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from point2vec.cloud import UNLABELLED, Cloud, Parts, require_width
from point2vec.data.batches import Asked, Batch, Split, make_batch
from point2vec.data.catalog import choose_held_out, split_in
from point2vec.data.config import EXAMPLE_CLASSES, DataConfig, codes_of
from point2vec.data.corpus import Corpus
from point2vec.data.folders import cloud_files
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import ReadOptions, cloud_state
from point2vec.scenes.crops import Crop, Sparser, crop_cloud, crop_heights, cut, reach
from point2vec.scenes.tile import POINTS_AT_ONCE, Tile, build_tile
from point2vec.utils.errors import UserError, require, warn
from point2vec.utils.files import (
    cache_home,
    cache_root,
    cached,
    each_file,
    require_no_bad_files,
    warn_of_first_few,
)

VOXELS_A_CROP = 2048  # for the length of an epoch, which is about one pass over the tiles
_SHORTEST_EPOCH, _VALIDATION_CROPS = 1024, 128
_SAMPLE = 100_000
_UNCLASSIFIED = -1, 0, 1  # an empty cell, and the two codes that LAS has for it
_POOL = 20_000  # labelled points of each class, on which crops are centred
_BY_CLASS = 0.8  # the share of crops that are centred on a class, and not just anywhere
_STEPS_IN_REACH = 11  # a crop's centre lies up to one such step from the point that was drawn
_SPARSER, _SPARSEST = 0.5, 0.15  # the share of crops that lose points, and the least that is left


def open_scenes(config: DataConfig, usual: Preprocessing) -> Corpus["SceneSet"]:
    require(config.data_dir, "No data: give --data.data_dir, a folder of tiles.")
    require(config.classes or not config.labels_per_class, "data.labels_per_class needs classes.")
    how = config.preprocessing(usual)
    found, is_unsplit = _find_tiles(config.root, config.val_fraction)
    sets = _pack(found, config, how)
    names, codes = tuple(config.classes or ()), None
    if config.classes is not None:
        codes = codes_of(config.classes)
        sets = _with_classes(sets, codes, config.labels_per_class)
    if is_unsplit:
        sets["unsplit"] = SceneSet(sum((own.tiles for own in sets.values()), ()), codes, False)
    return Corpus[SceneSet].of("scenes", how, sets, names, codes)


@dataclass(frozen=True)
class SceneSet(Split):
    """Its items are crops, but for a held-out split with classes, which is scored by the tile."""

    tiles: tuple[Tile, ...]
    classes: Parts | None  # each one's codes
    is_held_out: bool
    labels_per_class: int | None = None
    is_endless = True

    @property
    def is_scored(self) -> bool:
        return self.is_held_out and self.classes is not None

    def __len__(self) -> int:
        if self.is_scored or not self.tiles:
            return len(self.tiles)
        if self.is_held_out:
            return _VALIDATION_CROPS
        return max(sum(tile.voxel_count for tile in self.tiles) // VOXELS_A_CROP, _SHORTEST_EPOCH)

    @property
    def fingerprints(self) -> np.ndarray:
        return np.array([tile.fingerprint for tile in self.tiles], np.int64)

    def subset(self, indices: np.ndarray) -> Self:
        return replace(self, tiles=tuple(self.tiles[index] for index in indices))

    def held_out(self, indices: np.ndarray) -> Self:
        return replace(self.subset(indices), is_held_out=True, labels_per_class=None)

    def check_for_training(self, class_names: tuple[str, ...]) -> None:
        require(self.tiles, "The data has no tile with points to train on, only held-out ones.")
        if self.classes is not None:
            _check_training_labels(self, class_names)

    def batches(self, num_points: int, seed: int = 0) -> "CropBatches":
        return CropBatches(self, num_points, seed)

    def for_evaluation(self, num_points: int, batch_size: int) -> tuple[Dataset[Any], int]:
        if self.is_scored:  # a whole tile is a batch by itself
            return TileBatches(self, crops_at_once=batch_size), 1
        return super().for_evaluation(num_points, batch_size)

    def describe(self, name: str) -> str:
        points = sum(tile.point_count for tile in self.tiles)
        return f"{points:,} {name} points in {len(self.tiles):,} tile(s)"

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


def _find_tiles(root: Path, val_fraction: float) -> tuple[dict[str, list[Path]], bool]:
    """Each split's files, and whether the folder has no splits of its own."""
    require(root.is_dir(), f"{root} is not a folder. Point --data.data_dir at a folder of tiles.")
    splits: dict[str | None, list[Path]] = defaultdict(list)
    for path in cloud_files(root):
        splits[split_in(path.relative_to(root))].append(path)
    require(
        splits, f"{root} holds no point cloud files. Point --data.data_dir at a folder of tiles."
    )
    if None in splits and len(splits) > 1:
        raise UserError(
            f"{root}: only some tiles lie in a train, val or test folder. Move the others there, "
            f"such as {splits[None][0]}."
        )
    found = {split or "train": paths for split, paths in splits.items()}
    is_unsplit = found.keys() == {"train"}
    if val_fraction:
        require("val" not in found, "data.val_fraction is set, but the data has a val split.")
        paths = found.get("train", [])
        chosen = choose_held_out([path.name for path in paths], [0] * len(paths), val_fraction)
        require(chosen, "data.val_fraction holds out whole tiles, so it needs two or more.")
        found["val"] = [paths[index] for index in sorted(chosen)]
        found["train"] = [path for index, path in enumerate(paths) if index not in chosen]
    return found, is_unsplit


def _pack(
    splits: dict[str, list[Path]], config: DataConfig, how: Preprocessing
) -> dict[str, SceneSet]:
    """Each file is packed by itself, so a new tile in the folder costs only its own time."""
    options, notes, problems = (
        ReadOptions(config.columns, config.label_column),
        [],
        dict[Path, str](),
    )

    def build(path: Path, folder: Path) -> dict[str, Any]:
        print(f"Packing {path} into {cache_root()}", file=sys.stderr)
        build_tile(path, how, options, folder)
        return {}

    def packed(path: Path) -> Tile:
        source = [path.resolve().as_posix(), how.cache_key, config.columns, config.label_column]
        folder, contents = cached(
            cache_home("tile", source), cloud_state(path), partial(build, path)
        )
        notes.extend(contents["warnings"])
        return replace(Tile.open(folder), name=str(path))

    split_of = {path: split for split, paths in splits.items() for path in paths}
    tiles: dict[str, list[Tile]] = defaultdict(list)
    for path, tile in each_file([*split_of], packed, "Packing", problems):
        if tile.point_count:
            tiles[split_of[path]].append(tile)
        else:
            notes.append(f"{path}: holds no points, and is passed over.")
    warn_of_first_few(notes)
    require_no_bad_files(problems.values(), config.skip_bad_files, config.root)
    require(tiles, f"{config.root}: has no tile with points.")
    tiles.setdefault("train", [])  # `test` needs none
    return {split: SceneSet(tuple(of), None, split != "train") for split, of in tiles.items()}


def _with_classes(
    sets: dict[str, SceneSet], codes: Parts, labels_per_class: int | None
) -> dict[str, SceneSet]:
    sets = {split: replace(scenes, classes=codes) for split, scenes in sets.items()}
    sets["train"] = replace(sets["train"], labels_per_class=labels_per_class)
    for split in sets.keys() - {"train"}:
        if not sets[split].class_counts().any():
            warn(f"The {split} tiles are passed over: no point of theirs has a code of a class.")
            del sets[split]
    return sets


def _check_training_labels(train: SceneSet, names: tuple[str, ...]) -> None:
    counts = train.class_counts().sum(0)
    require(counts.any(), f"No training point has a code of data.classes. {_describe_codes(train)}")
    for name, own, count in zip(names, train.classes or (), counts, strict=True):
        if not count:
            warn(f"The class {name} cannot be learnt: no training point has a code of {list(own)}.")
        elif count < (train.labels_per_class or 0):
            warn(f"The class {name} has only {count:,} labelled points, and all are kept.")


def _describe_codes(scenes: SceneSet) -> str:
    counts = sum((Counter(tile.code_counts) for tile in scenes.tiles), Counter[int]())
    if not counts:
        return "The tiles have no classification. Name another field with --data.label_column."
    listed = ", ".join(f"{code} ({count:,})" for code, count in sorted(counts.most_common(30)))
    return f"The training tiles' codes and their points: {listed}. For example: {EXAMPLE_CLASSES}"


def to_classes(codes: np.ndarray, classes: Parts) -> np.ndarray:
    """Each code's class, or -1 for a code of none."""
    labels = np.full(len(codes), UNLABELLED)
    for label, own in enumerate(classes):
        labels[np.isin(codes, own)] = label
    return labels


class CropBatches(Dataset[Batch]):
    """Maps crops' numbers to a batch. Each follows from the seed and its number alone.

    With classes, each cloud has the encoder's points first, and then those whose labels are asked.
    """

    def __init__(self, scenes: SceneSet, num_points: int, seed: int) -> None:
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

        labels = self._labels(index, crop.asked)
        known, count = np.flatnonzero(labels != UNLABELLED), self._asked_count()
        chosen = np.zeros(count, int)
        chosen[: len(known)] = random.permutation(known)[:count]
        labels = np.where(np.arange(count) < len(known), labels[chosen], UNLABELLED)
        cloud = crop_cloud(tile, np.r_[crop.shown, crop.asked[chosen]], origin)
        anchors = torch.from_numpy(crop.anchors[chosen])
        return cloud, (crop_heights(tile, crop), anchors, torch.from_numpy(labels))

    def anywhere(self, random: np.random.Generator, count: int) -> tuple[Tile, Crop]:
        """A crop that is drawn without a look at the labels, and asks about `count` points."""
        index, row = self._any_point(random)
        tile = self.scenes.tiles[index]
        crop = cut(tile, tile.array("points")[row, :2], self.num_points)
        some = random.integers(len(crop.asked), size=count)
        asked, anchors, weights = crop.asked[some], crop.anchors[some], crop.weights[some]
        return tile, crop._replace(asked=asked, anchors=anchors, weights=weights)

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
        assert self.scenes.classes is not None
        labels = to_classes(self.scenes.tiles[index].array("codes")[rows], self.scenes.classes)
        if self.scenes.labels_per_class:
            kept = self.labelled[self.labelled[:, 0] == index, 1]
            labels[~np.isin(rows, kept)] = UNLABELLED
        return labels


class WholeTiles(NamedTuple):
    """A batch of an evaluation. The task reads the tiles itself, a few crops at a time."""

    tiles: list[Tile]
    indices: list[int]
    crops_at_once: int

    def to(self, *_: object, **__: object) -> Self:
        return self


class TileBatches(Dataset[WholeTiles]):
    def __init__(self, scenes: SceneSet, crops_at_once: int) -> None:
        self.tiles, self.crops_at_once = scenes.tiles, crops_at_once

    def __getitem__(self, indices: list[int]) -> WholeTiles:
        return WholeTiles([self.tiles[index] for index in indices], indices, self.crops_at_once)
