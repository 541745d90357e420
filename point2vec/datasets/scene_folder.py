"""A folder of tiles: flat, or in the folders train, val and test."""

import sys
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from point2vec.datasets.cache_folders import cache_root, cached, file_state
from point2vec.datasets.catalog import Parts
from point2vec.datasets.class_codes import EXAMPLE
from point2vec.datasets.corpus import first_few, require_no_bad_files
from point2vec.datasets.layouts.listing import cloud_files
from point2vec.datasets.scene_set import SceneSet
from point2vec.datasets.splitting import held_out, split_in
from point2vec.errors import UserError, require, warn
from point2vec.progress import progress
from point2vec.scenes.reading import TileRecipe
from point2vec.scenes.tile import Tile

_VERSION = 1  # raise it when the same file would become another tile


def find_tiles(root: Path, val_fraction: float) -> dict[str, list[Path]]:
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
    if val_fraction:
        require("val" not in found, "data.val_fraction is set, but the data has a val split.")
        paths = found.get("train", [])
        chosen = held_out([path.name for path in paths], [0] * len(paths), val_fraction)
        require(chosen, "data.val_fraction holds out whole tiles, so it needs two or more.")
        found["val"] = [paths[index] for index in sorted(chosen)]
        found["train"] = [path for index, path in enumerate(paths) if index not in chosen]
    return found


def open_tiles(
    root: Path, splits: dict[str, list[Path]], recipe: TileRecipe, skip_bad_files: bool
) -> dict[str, SceneSet]:
    """Each file is packed by itself, so a new tile in the folder costs only its own time."""
    tiles: dict[str, list[Tile]] = defaultdict(list)
    problems, notes = [], []
    everything = [(split, path) for split, paths in splits.items() for path in paths]
    for split, path in progress(everything, "Packing"):
        source = [_VERSION, path.resolve().as_posix(), asdict(recipe)]
        folder, contents = cached("tile", source, file_state(path), partial(_build, recipe, path))
        notes += contents["warnings"]
        if "problem" in contents:
            problems.append(contents["problem"])
        elif (tile := replace(Tile.open(folder), name=str(path))).point_count:
            tiles[split].append(tile)
        else:
            notes.append(f"{path}: holds no points, and is passed over.")
    if notes:
        warn(first_few(list(dict.fromkeys(notes))))
    require_no_bad_files(root, problems, skip_bad_files)
    require(tiles, f"{root}: has no tile with points.")
    tiles.setdefault("train", [])  # `test` needs none
    return {split: SceneSet(tuple(of), None, split != "train") for split, of in tiles.items()}


def _build(recipe: TileRecipe, path: Path, folder: Path) -> dict[str, Any]:
    print(f"Packing {path} into {cache_root()}", file=sys.stderr)
    try:
        recipe.build(recipe.pieces(path), folder, str(path))
    except UserError as error:
        for wreck in folder.iterdir():
            wreck.unlink()
        return {"problem": str(error)}
    return {}


def with_classes(
    sets: dict[str, SceneSet], names: tuple[str, ...], codes: Parts, labels_per_class: int | None
) -> dict[str, SceneSet]:
    sets = {split: replace(scenes, classes=codes) for split, scenes in sets.items()}
    sets["train"] = replace(sets["train"], labels_per_class=labels_per_class)
    if sets["train"].tiles:
        _check_training_labels(sets["train"], names)
    for split in sets.keys() - {"train"}:
        if not sets[split].class_counts().any():
            warn(f"The {split} tiles are passed over: no point of theirs has a code of a class.")
            del sets[split]
    return sets


def _check_training_labels(train: SceneSet, names: tuple[str, ...]) -> None:
    counts = train.class_counts().sum(0)
    require(counts.any(), f"No training point has a code of data.classes. {describe_codes(train)}")
    for name, own, count in zip(names, train.classes or (), counts, strict=True):
        if not count:
            warn(f"The class {name} cannot be learnt: no training point has a code of {list(own)}.")
        elif count < (train.labels_per_class or 0):
            warn(f"The class {name} has only {count:,} labelled points, and all are kept.")


def describe_codes(scenes: SceneSet) -> str:
    counts = sum((Counter(tile.code_counts) for tile in scenes.tiles), Counter[int]())
    if not counts:
        return "The tiles have no classification. Name another field with --data.label_column."
    listed = ", ".join(f"{code} ({count:,})" for code, count in sorted(counts.most_common(30)))
    return f"The training tiles' codes and their points: {listed}. For example: {EXAMPLE}"
