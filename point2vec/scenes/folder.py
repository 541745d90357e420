"""Opens a folder of tiles as a data set: flat, or in the folders train, val and test."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from point2vec.data.catalog import Place, choose_held_out
from point2vec.data.config import DataConfig, with_rest
from point2vec.data.copies import warn_of_repeats
from point2vec.data.corpus import Splits
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.listing import list_folder
from point2vec.data.preprocessing import Preprocessing
from point2vec.data.split_folders import splits_of
from point2vec.data.split_lists import with_listed_splits
from point2vec.formats import ReadOptions, cloud_state, with_label_file
from point2vec.formats.copc import is_copc
from point2vec.scenes.codes import noise_codes
from point2vec.scenes.dataset import SceneSet, scene_splits
from point2vec.scenes.footprints import read_fingerprints, write_fingerprints
from point2vec.scenes.labelling import Labelling, Survey, survey
from point2vec.scenes.receipts import without_predictions
from point2vec.scenes.sorting import build_tile
from point2vec.scenes.tile import Tile
from point2vec.utils import files
from point2vec.utils.errors import UserError, require, warn


def open_scenes(config: DataConfig, defaults: Preprocessing, is_new: bool) -> Splits[SceneSet]:
    """For a model that `is_new`, a class is added if the user's classes leave some points out."""
    require(config.data_dir, "No data: give --data.data_dir, a folder of tiles.")
    require(config.classes or not config.labels_per_class, "data.labels_per_class needs classes.")
    preprocessing = config.preprocessing(defaults)
    classes = config.class_codes
    paths = _find_tiles(config.root, config.skip_bad_files)
    is_unsplit = paths.keys() == {"train"}
    if config.val_fraction:
        require("val" not in paths, "data.val_fraction is set, but the data has a val split.")
    packed, surveys = _pack(paths, config, preprocessing)
    if classes is not None:
        _require_no_twins(list(packed.values()))
    paths = _counted_once(paths, packed)
    if config.val_fraction:
        _hold_out(paths, config.val_fraction)
    tiles = _tiles_by_split(paths, packed)
    labelling = Labelling.from_surveys(surveys, config.fully_labelled)

    all_tiles = sum(tiles.values(), ())
    whole = SceneSet(all_tiles, classes, is_held_out=False, labelling=labelling)
    train_tiles = tiles.pop("train")
    if classes is not None:
        widened = replace(whole, tiles=train_tiles, classes=with_rest(classes))
        rest_counts = widened.class_counts()[:, len(classes) :]
        if is_new and rest_counts.any():
            whole = replace(whole, classes=widened.classes)

    train = replace(whole, tiles=train_tiles, labels_per_class=config.labels_per_class)
    sets = {"train": train}
    for split in sorted(tiles):
        held_out = replace(whole, tiles=tiles[split], is_held_out=True)
        if classes is None or _has_labels(held_out, len(classes)):
            sets[split] = held_out
        else:
            warn(f"The {split} tiles are passed over: no point of theirs has a code of a class.")
    if is_unsplit:
        sets["unsplit"] = whole
    return scene_splits("scenes", preprocessing, sets)


def _has_labels(scenes: SceneSet, class_count: int) -> bool:
    """Whether any point is of the user's classes, which come before a class that was added."""
    counts = scenes.class_counts()
    return bool(counts[:, :class_count].any())


def _find_tiles(root: Path, skip_bad_files: bool) -> dict[str, list[Path]]:
    """Each split's files. In a folder without splits, all are for training."""
    advice = "Point --data.data_dir at a folder of tiles."
    require(root.is_dir(), f"{root} is not a folder. {advice}")
    listing = list_folder(root)
    scans = without_predictions(listing.files)
    folder_splits = splits_of([path.relative_to(root) for path in scans])
    places = {}
    for path, split in zip(scans, folder_splits, strict=True):
        places[path] = Place(split, None)
    places, problems = with_listed_splits(listing, places)
    files.require_no_bad_files(problems, skip_bad_files, root)
    splits: dict[str | None, list[Path]] = defaultdict(list)
    for path, place in places.items():
        splits[place.split].append(path)
    require(splits, f"{root} holds no point cloud files. {advice}")
    if None in splits and len(splits) > 1:
        raise UserError(
            f"{root}: only some tiles lie in a train, val or test folder. Move the others there, "
            f"such as {splits[None][0]}."
        )
    return {split or "train": paths for split, paths in splits.items()}


def _hold_out(splits: dict[str, list[Path]], val_fraction: float) -> None:
    """Move a fraction of the training files to a new validation split."""
    paths = splits.get("train", [])
    names = [path.name for path in paths]
    labels = [0] * len(paths)  # a tile has no class of its own
    chosen = choose_held_out(names, labels, val_fraction)
    require(chosen, "data.val_fraction holds out whole tiles, so it needs two or more.")
    splits["val"] = []
    splits["train"] = []
    for index, path in enumerate(paths):
        split = "val" if index in chosen else "train"
        splits[split].append(path)


def _pack(
    splits: Mapping[str, list[Path]], config: DataConfig, preprocessing: Preprocessing
) -> tuple[dict[Path, Tile], dict[str, Survey]]:
    """Each file is packed by itself, so a new tile in the folder costs only its own time."""
    options = ReadOptions(config.columns, config.label_column, unit=config.unit)
    hidden = noise_codes(config.class_codes, learns=True)
    notes = []
    problems: dict[Path, str] = {}
    surveys: dict[str, Survey] = {}

    def build(path: Path, folder: Path) -> dict[str, Any]:
        print(f"Packing {path} into {files.cache_root()}", file=sys.stderr)
        checks_up_axis = config.up_axis is None
        tile = build_tile(path, preprocessing, options, folder, hidden, checks_up_axis)
        if tile.point_count:
            write_fingerprints(tile)
        return {"survey": survey(tile)}

    def open_packed(path: Path) -> Tile:
        name = str(path)
        full_path = path.resolve().as_posix()
        source = [full_path, preprocessing.cache_key, repr(options), hidden]
        cache_dir = files.cache_home("tile", source)
        label_file = with_label_file(path, options).label_file
        state = cloud_state(path, label_file)
        folder, contents = files.cached(cache_dir, state, partial(build, path))
        notes.extend(contents["warnings"])
        surveys[name] = Survey(*contents["survey"])
        return replace(Tile.open(folder), name=name)

    all_paths = list(chain.from_iterable(splits.values()))
    tiles = {}
    for path, tile in files.each_file(all_paths, open_packed, "Packing", problems):
        if tile.point_count:
            tiles[path] = tile
        else:
            notes.append(f"{path}: holds no points, and is passed over.")
    files.warn_of_first_few(notes)
    files.require_no_bad_files(problems.values(), config.skip_bad_files, config.root)
    require(tiles, f"{config.root}: has no tile with points.")
    return tiles, surveys


def _tiles_by_split(
    splits: Mapping[str, list[Path]], packed: Mapping[Path, Tile]
) -> dict[str, tuple[Tile, ...]]:
    """Only the training split may be empty."""
    tiles: dict[str, tuple[Tile, ...]] = {"train": ()}
    for split, paths in splits.items():
        split_tiles = tuple(packed[path] for path in paths if path in packed)
        if split_tiles:
            tiles[split] = split_tiles
    return tiles


def _originals(tiles: Sequence[Tile]) -> list[Tile]:
    """For each tile, the first of its copies, or itself."""
    fingerprints = Fingerprints.joined([read_fingerprints(tile) for tile in tiles])
    return [tiles[index] for index in fingerprints.originals()]


def _counted_once(
    splits: Mapping[str, list[Path]], packed: Mapping[Path, Tile]
) -> dict[str, list[Path]]:
    """Without the tiles that repeat another of their split, and val tiles that are in test too."""
    repeats = {}
    for names in (["train"], ["test", "val"]):
        paths = []
        for name in names:
            readable = [path for path in splits.get(name, []) if path in packed]
            paths += sorted(readable, key=is_copc)  # which is usually made from the other file
        tiles = [packed[path] for path in paths]
        for path, original in zip(paths, _originals(tiles), strict=True):
            if original is not packed[path]:
                repeats[path] = original.name
    warn_of_repeats(list(repeats.items()))
    distinct = {}
    for split, paths in splits.items():
        distinct[split] = [path for path in paths if path not in repeats]
    return distinct


def _require_no_twins(tiles: Sequence[Tile]) -> None:
    """Refuse the same points with other classes, as in a prediction that has lost its receipt."""
    for tile, first in zip(tiles, _originals(tiles), strict=True):
        require(
            first.code_counts == tile.code_counts,
            f"{tile.name}: has the same points as {first.name}, but other classes. Only one can "
            "hold the true ones: move the other out of the folder.",
        )
