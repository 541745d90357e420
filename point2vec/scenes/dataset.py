"""A folder of tiles as a data set: flat, or in the folders train, val and test."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset

from point2vec.cloud import Parts, require_width
from point2vec.data.batches import Split
from point2vec.data.catalog import choose_held_out, split_in
from point2vec.data.config import EXAMPLE_CLASSES, REST, DataConfig, with_rest
from point2vec.data.corpus import Splits
from point2vec.data.folders import cloud_files
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import ReadOptions, cloud_state
from point2vec.scenes.batches import CropBatches, TileBatches
from point2vec.scenes.codes import UNCLASSIFIED, noise_codes, to_classes
from point2vec.scenes.labelling import Labelling, Survey, survey
from point2vec.scenes.receipts import without_predictions
from point2vec.scenes.sorting import build_tile
from point2vec.scenes.tile import POINTS_AT_ONCE, Tile
from point2vec.utils import files
from point2vec.utils.errors import UserError, require, warn

VOXELS_A_CROP = 2048  # for the length of an epoch, which is about one pass over the tiles
_SHORTEST_EPOCH, _VALIDATION_CROPS = 1024, 128
_SAMPLE = 100_000


def open_scenes(config: DataConfig, usual: Preprocessing, is_new: bool) -> Splits["SceneSet"]:
    """For a model that `is_new`, a class is added if the user's leave some points out."""
    require(config.data_dir, "No data: give --data.data_dir, a folder of tiles.")
    require(config.classes or not config.labels_per_class, "data.labels_per_class needs classes.")
    how, classes = config.preprocessing(usual), config.class_codes
    found, is_unsplit = _find_tiles(config.root, config.val_fraction)
    tiles, labelling = _pack(found, config, how)
    whole = SceneSet(sum(tiles.values(), ()), classes, False, labelling=labelling)
    if classes is not None:
        _require_no_twins(whole.tiles)
        widened = replace(whole, tiles=tiles["train"], classes=with_rest(classes))
        if is_new and widened.class_counts()[:, len(classes) :].any():
            whole = replace(whole, classes=widened.classes)
    sets = {"train": replace(whole, tiles=tiles["train"], labels_per_class=config.labels_per_class)}
    for split in sorted(tiles.keys() - {"train"}):
        sets[split] = replace(whole, tiles=tiles[split], is_held_out=True)
        if classes is not None and not sets[split].class_counts()[:, : len(classes)].any():
            warn(f"The {split} tiles are passed over: no point of theirs has a code of a class.")
            del sets[split]
    if is_unsplit:
        sets["unsplit"] = whole
    names, codes = (*(whole.classes or ()),), whole.classes and (*whole.classes.values(),)
    return Splits[SceneSet].of("scenes", how, sets, names, codes or None)


@dataclass(frozen=True)
class SceneSet(Split):
    """Its items are crops, but for a held-out split with classes, which is scored by the tile."""

    tiles: tuple[Tile, ...]
    classes: dict[str, tuple[int, ...]] | None
    is_held_out: bool
    labels_per_class: int | None = None
    labelling: Labelling = field(default_factory=Labelling)
    is_wide: bool = False  # whether the head has a wide view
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
            _check_training_labels(self)

    def batches(self, num_points: int, seed: int = 0) -> CropBatches:
        return CropBatches(self, num_points, seed)

    def for_evaluation(self, num_points: int, batch_size: int) -> tuple[Dataset[Any], int]:
        if self.is_scored:  # a whole tile is a batch by itself
            return TileBatches(self, crops_at_once=batch_size), 1
        return super().for_evaluation(num_points, batch_size)

    def describe(self, name: str) -> str:
        points = sum(tile.point_count for tile in self.tiles)
        told = f"{points:,} {name} points in {len(self.tiles):,} tile(s)"
        if self.is_held_out or not self.classes or not self.tiles:
            return told
        counts = zip(self.classes, self.class_counts().sum(0), strict=True)
        return f"{told} (labels: {', '.join(f'{name} {count:,}' for name, count in counts)})"

    def class_counts(self) -> np.ndarray:
        """The labelled points (tiles, classes)."""
        counts = [
            [sum(tile.code_counts.get(code, 0) for code in own) for own in self.codes_in(tile)]
            for tile in self.tiles
        ]
        return np.array(counts, int).reshape(len(self.tiles), len(self.classes or ()))

    def label_counts(self) -> np.ndarray:
        """How many labels of each class are trained on."""
        return self.class_counts().sum(0).clip(0, self.labels_per_class)

    def labelled_share(self) -> float:
        """Among the points that may be of a class. One with another real code is not."""
        others = [
            count
            for tile in self.tiles
            for code, count in tile.code_counts.items()
            if not any(code in own for own in (UNCLASSIFIED, *self.codes_in(tile)))
        ]
        points = sum(tile.point_count for tile in self.tiles)
        return self.label_counts().sum() / (points - sum(others))

    def draw_labelled(self, most: int, random: np.random.Generator) -> np.ndarray:
        """Up to `most` points of each class, all equally likely, as sorted (tile, row, class)."""
        counts = self.class_counts()
        ranks = [np.sort(random.choice(n, min(n, most), replace=False)) for n in counts.sum(0)]
        drawn, seen = [np.empty((0, 3), int)], np.zeros(len(ranks), int)
        for index, tile in enumerate(self.tiles):
            for first in range(0, tile.point_count if counts[index].any() else 0, POINTS_AT_ONCE):
                codes = tile.array("codes")[first : first + POINTS_AT_ONCE]
                labels = to_classes(codes, self.codes_in(tile))
                for label, own in enumerate(ranks):
                    rows = first + np.flatnonzero(labels == label)
                    here = own[slice(*own.searchsorted([seen[label], seen[label] + len(rows)]))]
                    chosen = rows[here - seen[label]]
                    drawn.append(np.column_stack(np.broadcast_arrays(index, chosen, label)))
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
    advice = "Point --data.data_dir at a folder of tiles."
    require(root.is_dir(), f"{root} is not a folder. {advice}")
    splits: dict[str | None, list[Path]] = defaultdict(list)
    for path in without_predictions(cloud_files(root)):
        splits[split_in(path.relative_to(root))].append(path)
    require(splits, f"{root} holds no point cloud files. {advice}")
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
) -> tuple[dict[str, tuple[Tile, ...]], Labelling]:
    """Each file is packed by itself, so a new tile in the folder costs only its own time."""
    options = ReadOptions(config.columns, config.label_column, unit=config.unit)
    hidden = noise_codes(config.class_codes, learns=True)
    notes, problems, surveys = [], dict[Path, str](), dict[str, Survey]()

    def build(path: Path, folder: Path) -> dict[str, Any]:
        print(f"Packing {path} into {files.cache_root()}", file=sys.stderr)
        return {"survey": survey(build_tile(path, how, options, folder, hidden))}

    def packed(path: Path) -> Tile:
        source = [path.resolve().as_posix(), how.cache_key, repr(options), hidden]
        home = files.cache_home("tile", source)
        folder, contents = files.cached(home, cloud_state(path), partial(build, path))
        notes.extend(contents["warnings"])
        surveys[str(path)] = Survey(*contents["survey"])
        return replace(Tile.open(folder), name=str(path))

    split_of = {path: split for split, paths in splits.items() for path in paths}
    tiles: dict[str, list[Tile]] = {split: [] for split in ("train", *splits)}
    for path, tile in files.each_file([*split_of], packed, "Packing", problems):
        if tile.point_count:
            tiles[split_of[path]].append(tile)
        else:
            notes.append(f"{path}: holds no points, and is passed over.")
    files.warn_of_first_few(notes)
    files.require_no_bad_files(problems.values(), config.skip_bad_files, config.root)
    require(any(tiles.values()), f"{config.root}: has no tile with points.")
    filled = {split: tuple(of) for split, of in tiles.items() if of or split == "train"}
    return filled, Labelling.of(surveys, config.fully_labelled)


def _require_no_twins(tiles: Sequence[Tile]) -> None:
    """Such as a tile and a prediction for it, which was moved away from its receipt."""
    firsts: dict[int, Tile] = {}
    for tile in tiles:
        first = firsts.setdefault(tile.fingerprint, tile)
        require(
            first.code_counts == tile.code_counts,
            f"{tile.name}: has the same points as {first.name}, but other classes. Only one can "
            "hold the true ones: move the other out of the folder.",
        )


def _check_training_labels(train: SceneSet) -> None:
    counts, classes = train.class_counts().sum(0), train.classes or {}
    is_known = [name != REST for name in classes]
    require(
        counts[is_known].any(),
        f"No training point has a code of data.classes. {_describe_codes(train)}",
    )
    for (name, own), count in zip(classes.items(), counts, strict=True):
        if name == REST:
            continue
        require(
            count or not any(code in tile.code_counts for tile in train.tiles for code in own),
            f"The class {name} has the code {min(own)}, but the tiles are labelled in places only, "
            "and that code is also on all that nobody has labelled, such as most of the ground. "
            f"Give the true points of {name} another code, or leave the class out. If every point "
            "is labelled after all, add --data.fully_labelled true.",
        )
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
