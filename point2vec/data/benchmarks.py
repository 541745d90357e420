"""Recognises the published benchmarks, each in the layout in which it unpacks."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from point2vec.cloud import Cloud, Parts
from point2vec.data.catalog import Catalog, Entry
from point2vec.data.config import DataConfig
from point2vec.data.downloads import how_to_get
from point2vec.formats import read_cloud, read_text
from point2vec.formats.arrays import open_hdf5
from point2vec.formats.base import blaming
from point2vec.utils.errors import UserError, require

_CLOUDS_AT_ONCE = 512
_SHAPENET_LISTS = ("train", "train_25", "train_50", "train_75")
# Published classifiers do not store their classes.
MODELNET_CLASSES = (
    *("airplane", "bathtub", "bed", "bench", "bookshelf", "bottle", "bowl"),
    *("car", "chair", "cone", "cup", "curtain", "desk", "door"),
    *("dresser", "flower_pot", "glass_box", "guitar", "keyboard", "lamp", "laptop"),
    *("mantel", "monitor", "night_stand", "person", "piano", "plant", "radio"),
    *("range_hood", "sink", "sofa", "stairs", "stool", "table", "tent"),
    *("toilet", "tv_stand", "vase", "wardrobe", "xbox"),
)
SCANOBJECTNN_CLASSES = (
    *("bag", "bin", "box", "cabinet", "chair", "desk", "display", "door"),
    *("shelf", "table", "bed", "pillow", "sink", "sofa", "toilet"),
)
_SCAN_SPLITS = [
    name + background
    for name in ("main_split", "split1", "split2", "split3", "split4")
    for background in ("", "_nobg")
]
_SCAN_VARIANTS = {
    "OBJ-BG": "",
    "OBJ-ONLY": "",
    "PB-T25": "_augmented25_norot",
    "PB-T25-R": "_augmented25rot",
    "PB-T50-R": "_augmentedrot",
    "PB-T50-RS": "_augmentedrot_scale75",
}
SHAPENET_PARTS = {
    "Airplane": range(0, 4),
    "Bag": range(4, 6),
    "Cap": range(6, 8),
    "Car": range(8, 12),
    "Chair": range(12, 16),
    "Earphone": range(16, 19),
    "Guitar": range(19, 22),
    "Knife": range(22, 24),
    "Lamp": range(24, 28),
    "Laptop": range(28, 30),
    "Motorbike": range(30, 36),
    "Mug": range(36, 38),
    "Pistol": range(38, 41),
    "Rocket": range(41, 44),
    "Skateboard": range(44, 47),
    "Table": range(47, 50),
}


class NoSuchVariant(UserError):
    """The data is sound, and `data.variant` asks for something else."""


def find_benchmark(root: Path, config: DataConfig) -> Catalog | None:
    finders = {  # by the names of their downloads
        "shapenet55": _shapenet55,
        "shapenetpart": _shapenetpart,
        "modelnet40": _modelnet_hdf5,
        "modelnet40_resampled": _modelnet_resampled,
        "scanobjectnn": _scanobjectnn,
    }
    for name, find in finders.items():
        try:
            if catalog := find(root, config):
                return replace(catalog, download=name)
        except NoSuchVariant:
            raise
        except UserError as error:
            raise UserError(f"{error}{how_to_get(root, name)}") from error
    return None


def _shapenet55(root: Path, config: DataConfig) -> Catalog | None:
    """shapenet_pc/<synset>-<id>.npy with lists of the splits, or shapenet_{train,test}.npz."""
    if root.name == "shapenet_pc":
        root = root.parent
    clouds, lists = root / "shapenet_pc", root / "ShapeNet-55"
    has_archives = any(root.glob("shapenet_t*.npz"))
    if not (clouds.is_dir() or lists.is_dir() or has_archives):
        return None
    if (training_list := config.variant or "train") not in _SHAPENET_LISTS:
        known = ", ".join(_SHAPENET_LISTS)
        raise NoSuchVariant(f"data.variant is {training_list!r}; ShapeNet55 has {known}.")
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
    require(
        any(path.exists() for path in files.values()),
        f"{lists}: lacks {training_list}.txt and test.txt, which list ShapeNet55's splits. Add "
        "them. For another split than the published one, rename shapenet_pc and give that folder.",
    )
    splits = {k: _require_files(entries(_read_lines(path)), path) for k, path in files.items()}
    return Catalog("ShapeNet55", root, splits, _read_whole, tuple(synsets), variant=config.variant)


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


def _shapenetpart(root: Path, config: DataConfig) -> Catalog | None:
    """<synset>/<id>.txt, synsetoffset2category.txt and train_test_split/."""
    table = root / "synsetoffset2category.txt"
    if not (table.exists() or (root / "train_test_split").is_dir()):
        return None
    rows = [line.split() for line in _read_lines(table)]
    for row in rows:
        if len(row) != 2 or row[0] not in SHAPENET_PARTS:
            raise UserError(f"{table}: {' '.join(row)!r} is no category.")
    names, synsets = tuple(row[0] for row in rows), [row[1] for row in rows]
    parts = tuple(tuple(SHAPENET_PARTS[name]) for name in names)
    splits = {
        "train": _listed_shapes(root, "train", synsets) + _listed_shapes(root, "val", synsets),
        "test": _listed_shapes(root, "test", synsets),
    }
    read = partial(_read_parts, parts, _normal_columns(config))
    return Catalog("ShapeNetPart", root, splits, read, names, parts)


def _listed_shapes(root: Path, split: str, synsets: list[str]) -> list[Entry]:
    listing = root / "train_test_split" / f"shuffled_{split}_file_list.json"
    text = "".join(_read_lines(listing))
    try:
        shapes = sorted(item.split("/")[-2:] for item in json.loads(text))
        entries = [Entry(root / s / f"{name}.txt", synsets.index(s)) for s, name in shapes]
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{listing}: is not a list of shape_data/<synset>/<id> ({error})."
        ) from error
    return _require_files(entries, listing)


def _read_parts(parts: Parts, columns: str | None, entry: Entry) -> list[Cloud]:
    (cloud,), own = _read_whole(entry, columns, label_column=6), parts[entry.label]
    assert cloud.parts is not None
    strange = sorted(set(cloud.parts.tolist()) - set(own))
    require(
        not strange,
        f"{entry.path}: part label(s) {strange} are out of range; its category has {list(own)}.",
    )
    return [cloud]


def _modelnet_hdf5(root: Path, config: DataConfig) -> Catalog | None:
    """ply_data_{train,test}<n>.h5 and shape_names.txt."""
    if not (any(root.glob("ply_data_*.h5")) or (root / "train_files.txt").exists()):
        return None
    splits = {split: _shards(root, split) for split in ("train", "test")}
    names = tuple(_read_lines(root / "shape_names.txt"))
    return Catalog("ModelNet40", root, splits, read_shard, names)


def _shards(root: Path, split: str) -> list[Entry]:
    listing = root / f"{split}_files.txt"
    if listing.exists():  # its folders are stale, but its names show a missing last shard
        listed = [root / PurePosixPath(line).name for line in _read_lines(listing)]
        _require_files([Entry(path) for path in listed], listing)
    count = len(list(root.glob(f"ply_data_{split}[0-9]*.h5")))
    shards = [root / f"ply_data_{split}{number}.h5" for number in range(max(count, 1))]
    for shard in shards:
        require(shard.is_file(), f"{shard}: this shard is missing, so ModelNet40 is incomplete.")
    return [Entry(shard) for shard in shards]


def _modelnet_resampled(root: Path, config: DataConfig) -> Catalog | None:
    """<class>/<class>_NNNN.txt and modelnet40_{shape_names,train,test}.txt."""
    if not any(root.glob("modelnet40_*.txt")):
        return None
    names = _read_lines(root / "modelnet40_shape_names.txt")
    splits = {}
    for split in ("train", "test"):
        listing, entries = root / f"modelnet40_{split}.txt", []
        for shape in _read_lines(listing):
            name = shape.rpartition("_")[0]  # class names have underscores too
            require(name in names, f"{listing}: {shape} belongs to no listed class.")
            entries.append(Entry(root / name / f"{shape}.txt", names.index(name)))
        splits[split] = _require_files(entries, listing)
    read = partial(_read_whole, columns=_normal_columns(config))
    return Catalog("ModelNet40 resampled", root, splits, read, tuple(names))


def _scanobjectnn(root: Path, config: DataConfig) -> Catalog | None:
    """[h5_files/]{main_split,split1..split4}[_nobg]/{training,test}_objectdataset*.h5."""
    given, default_split = root, "main_split"
    if root.name in _SCAN_SPLITS and _has_shards(root):
        root, default_split = root.parent, root.name
    elif (root / "h5_files").is_dir():
        root = root / "h5_files"
    if not any(_has_shards(root / split) for split in _SCAN_SPLITS):
        return None
    split, _, variant = (config.variant or "PB-T50-RS").rpartition("/")
    split, variant = split or default_split, variant.upper().replace("_", "-")
    if split not in _SCAN_SPLITS or variant not in _SCAN_VARIANTS:
        raise NoSuchVariant(
            f"data.variant is {config.variant!r}; ScanObjectNN has {', '.join(_SCAN_VARIANTS)}, "
            "optionally after a split's folder, as in split1/OBJ-BG."
        )
    if variant == "OBJ-ONLY":
        split = split.removesuffix("_nobg") + "_nobg"
    splits = {}
    for name, prefix in (("train", "training"), ("test", "test")):
        path = root / split / f"{prefix}_objectdataset{_SCAN_VARIANTS[variant]}.h5"
        if config.variant and not path.is_file():
            raise NoSuchVariant(f"{path}: is missing.{how_to_get(given, 'scanobjectnn_all')}")
        require(path.is_file(), f"{path}: is missing, so ScanObjectNN {variant} is incomplete.")
        splits[name] = [Entry(path)]
    variant = f"{split}/{variant}"
    return Catalog("ScanObjectNN", root, splits, read_shard, SCANOBJECTNN_CLASSES, variant=variant)


def _has_shards(folder: Path) -> bool:
    return any(folder.glob("*_objectdataset*.h5"))


# What several layouts share


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def _require_files(entries: list[Entry], listing: Path) -> list[Entry]:
    missing = [entry.path for entry in entries if not entry.path.is_file()]
    require(entries, f"{listing}: lists no files.")
    require(
        not missing,
        f"{listing} lists {len(missing)} file(s) that are missing, so the data set is incomplete: "
        + ", ".join(map(str, missing[:5])),
    )
    return entries


def _read_whole(
    entry: Entry, columns: str | None = None, label_column: int | None = None
) -> list[Cloud]:
    """A file's one cloud. Dropping points would quietly change a benchmark, so it is refused."""
    cloud = read_cloud(entry.path, label_column, columns=columns, attributes=columns is not None)
    require(cloud.finite is None, f"{entry.path}: has NaN or infinite coordinates.")
    return [replace(cloud, label=entry.label)]


def _normal_columns(config: DataConfig) -> str | None:
    """Of the benchmarks whose text files have normals, if the model is to see them."""
    return "x,y,z,nx,ny,nz" if "normal" in config.channel_names else None


def read_shard(entry: Entry) -> Iterator[Cloud]:
    """An HDF5 file with `data` (n, N, 3) and `label` (n,) or (n, 1)."""
    with blaming(entry.path), open_hdf5(entry.path) as arrays:
        require("data" in arrays and "label" in arrays, "lacks `data` or `label`.")
        data, label = arrays["data"], arrays["label"]
        labels = label.load().ravel() if label.shape and label.nbytes else np.empty(0)
        require(
            len(data.shape) == 3 and data.shape[0] == len(labels) > 0 and (labels % 1 == 0).all(),
            "expected `data` (n, points, 3) and n whole labels, "
            f"found {data.shape} and {len(labels)} labels of type {label.dtype}.",
        )
        assert data.load_part
        for first in range(0, len(labels), _CLOUDS_AT_ONCE):
            rows = slice(first, first + _CLOUDS_AT_ONCE)
            yield from map(Cloud, data.load_part([], rows), map(int, labels[rows]))
