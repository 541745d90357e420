"""ShapeNet55: shapenet_pc/<synset>-<id>.npy, with train.txt and test.txt beside it or in
ShapeNet-55/; or shapenet_train.npz and shapenet_test.npz.
"""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.datasets.catalog import (
    Catalog,
    Entry,
    Request,
    pick_variant,
    read_lines,
    require_files,
)
from point2vec.datasets.downloads import how_to_get
from point2vec.datasets.layouts.readers import read_whole
from point2vec.datasets.splitting import split_entries
from point2vec.errors import UserError, require, warn

DOWNLOAD = "shapenet55"
_TRAINING_LISTS = ("train", "train_25", "train_50", "train_75")


def find(root: Path, request: Request) -> Catalog | None:
    if root.name == "shapenet_pc":
        root = root.parent
    clouds, lists = root / "shapenet_pc", root / "ShapeNet-55"
    has_archives = any(root.glob("shapenet_t*.npz"))
    if not (clouds.is_dir() or lists.is_dir() or has_archives):
        return None
    training_list = pick_variant(request, _TRAINING_LISTS, "train", "ShapeNet55")
    if has_archives and not clouds.is_dir() and training_list == "train":
        return _from_archives(root)
    names = sorted(path.name for path in clouds.glob("[!.]*.npy"))
    require(names, f"{clouds}: is missing or has no .npy files, so ShapeNet55 is incomplete.")
    synsets = sorted({_synset(name) for name in names})
    label_of = {synset: label for label, synset in enumerate(synsets)}

    def entries(names: list[str]) -> list[Entry]:
        return [Entry(clouds / name, label_of.get(_synset(name), -1)) for name in names]

    lists = lists if lists.is_dir() else root
    files = {"train": lists / f"{training_list}.txt", "test": lists / "test.txt"}
    if training_list != "train" or any(path.exists() for path in files.values()):
        splits = {k: require_files(entries(read_lines(path)), path) for k, path in files.items()}
    else:
        warn(
            f"{root} has no train.txt and test.txt. Using a stable split that is not the published "
            f"one.{how_to_get(root, DOWNLOAD)}"
        )
        splits = split_entries(entries(names))
    return Catalog("ShapeNet55", root, splits, read_whole, tuple(synsets), variant=request.variant)


def _synset(name: str) -> str:
    return name.partition("-")[0]


def _from_archives(root: Path) -> Catalog:
    splits = {split: [Entry(root / f"shapenet_{split}.npz")] for split in ("train", "test")}
    labels = [_member(entries[0].path, "labels") for entries in splits.values()]
    classes = min(1 + max(int(some.max(initial=0)) for some in labels), 55)
    return Catalog("ShapeNet55", root, splits, _read_archive, tuple(map(str, range(classes))))


def _read_archive(entry: Entry) -> Iterator[Cloud]:
    clouds, labels = _member(entry.path, "data"), _member(entry.path, "labels").ravel()
    require(len(clouds) == len(labels), f"{entry.path}: `data` and `labels` differ in length.")
    for points, label in zip(clouds, labels, strict=True):
        yield Cloud(points, int(label))


def _member(path: Path, name: str) -> np.ndarray:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return archive[name]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path}: its array `{name}` cannot be read ({error}).") from error
