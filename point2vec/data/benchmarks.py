"""Recognises the published benchmarks, each in the layout in which it unpacks."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from point2vec.cloud import UNLABELLED, Cloud, Parts
from point2vec.data.catalog import Catalog, Entry
from point2vec.data.config import DataConfig
from point2vec.data.downloads import how_to_get
from point2vec.data.shards import find_shards, read_shard
from point2vec.data.split_lists import read_lines, require_files
from point2vec.formats import ReadOptions, read_with
from point2vec.utils.errors import UserError, require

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
_SPLITS_WITH_BACKGROUND = ["main_split", "split1", "split2", "split3", "split4"]
_SCAN_SPLITS = _SPLITS_WITH_BACKGROUND + [f"{name}_nobg" for name in _SPLITS_WITH_BACKGROUND]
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
    """The data is sound, and `data.variant` asks for something else, or cannot be told."""


def find_benchmark(root: Path, config: DataConfig) -> Catalog | None:
    finders = {  # by the names of their downloads
        "shapenet55": _shapenet55,
        "shapenetpart": _shapenetpart,
        "scanobjectnn": _scanobjectnn,
        "modelnet40": _modelnet_hdf5,
        "modelnet40_resampled": _modelnet_resampled,
    }
    for name, find in finders.items():
        try:
            catalog = find(root, config)
        except NoSuchVariant:
            raise
        except UserError as error:
            raise UserError(f"{error}{how_to_get(root, name)}") from error
        if catalog is not None:
            return replace(catalog, download=name)
    return None


def _shapenet55(root: Path, config: DataConfig) -> Catalog | None:
    """shapenet_pc/<synset>-<id>.npy with lists of the splits, or shapenet_{train,test}.npz."""
    if root.name == "shapenet_pc":
        root = root.parent
    clouds_dir = root / "shapenet_pc"
    lists_dir = root / "ShapeNet-55"
    has_archives = any(root.glob("shapenet_t*.npz"))
    if not (clouds_dir.is_dir() or lists_dir.is_dir() or has_archives):
        return None
    training_list = config.variant or "train"
    if training_list not in _SHAPENET_LISTS:
        known = ", ".join(_SHAPENET_LISTS)
        raise NoSuchVariant(f"data.variant is {training_list!r}; ShapeNet55 has {known}.")
    if has_archives and not clouds_dir.is_dir() and training_list == "train":
        return _from_archives(root)

    synsets = _synsets_in(clouds_dir)
    if not lists_dir.is_dir():
        lists_dir = root
    train_listing = lists_dir / f"{training_list}.txt"
    test_listing = lists_dir / "test.txt"
    if not (train_listing.exists() or test_listing.exists()):
        raise UserError(
            f"{lists_dir}: lacks {training_list}.txt and test.txt, which list ShapeNet55's splits. "
            "Add them. For another split than the published one, rename shapenet_pc and give that "
            "folder."
        )
    train = _listed_clouds(train_listing, clouds_dir, synsets)
    test = _listed_clouds(test_listing, clouds_dir, synsets)
    splits = {"train": train, "test": test}
    return Catalog("ShapeNet55", root, splits, _read_whole, synsets, variant=config.variant)


def _synsets_in(clouds_dir: Path) -> tuple[str, ...]:
    synsets = {_synset(path.name) for path in clouds_dir.glob("[!.]*.npy")}
    if not synsets:
        raise UserError(
            f"{clouds_dir}: is missing or has no .npy files, so ShapeNet55 is incomplete."
        )
    return tuple(sorted(synsets))


def _listed_clouds(listing: Path, clouds_dir: Path, synsets: tuple[str, ...]) -> list[Entry]:
    labels = {synset: label for label, synset in enumerate(synsets)}
    entries = []
    for name in read_lines(listing):
        label = labels.get(_synset(name), UNLABELLED)
        entries.append(Entry(clouds_dir / name, label))
    return require_files(entries, listing)


def _synset(name: str) -> str:
    return name.partition("-")[0]


def _from_archives(root: Path) -> Catalog:
    splits = {}
    highest_label = 0
    for split in ("train", "test"):
        archive = root / f"shapenet_{split}.npz"
        splits[split] = [Entry(archive)]
        labels = _member(archive, "labels")
        highest_label = max(highest_label, int(labels.max(initial=0)))
    class_count = min(highest_label + 1, 55)
    names = tuple(str(label) for label in range(class_count))
    return Catalog("ShapeNet55", root, splits, _read_archive, names)


def _read_archive(entry: Entry) -> Iterator[Cloud]:
    clouds = _member(entry.path, "data")
    labels = _member(entry.path, "labels").ravel()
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
    """<synset>/<id>.txt, synsetoffset2category.txt and train_test_split/.

    The original release has <synset>/points/<id>.pts and <synset>/points_label/<id>.seg.
    """
    table = root / "synsetoffset2category.txt"
    has_lists = (root / "train_test_split" / "shuffled_train_file_list.json").exists()
    if not (table.exists() or has_lists):
        return _shapenetpart_hdf5(root)
    categories = _categories(table)
    synsets = list(categories.values())
    parts = tuple(tuple(SHAPENET_PARTS[name]) for name in categories)
    train = _listed_shapes(root, "train", synsets)
    val = _listed_shapes(root, "val", synsets)
    test = _listed_shapes(root, "test", synsets)
    splits = {"train": train + val, "test": test}
    read = partial(_read_parts, parts, _normal_columns(config))
    return Catalog("ShapeNetPart", root, splits, read, tuple(categories), parts)


def _categories(table: Path) -> dict[str, str]:
    """The synset of each of ShapeNetPart's categories."""
    synsets = {}
    for line in read_lines(table):
        row = line.split()
        if len(row) != 2 or row[0] not in SHAPENET_PARTS:
            raise UserError(f"{table}: {' '.join(row)!r} is no category.")
        name, synset = row
        synsets[name] = synset
    return synsets


def _listed_shapes(root: Path, split: str, synsets: list[str]) -> list[Entry]:
    listing = root / "train_test_split" / f"shuffled_{split}_file_list.json"
    text = "".join(read_lines(listing))
    is_original = any((root / synset / "points").is_dir() for synset in synsets)
    entries = []
    try:
        shapes = [item.split("/")[-2:] for item in json.loads(text)]
        for synset, name in sorted(shapes):
            folder = root / synset
            label = synsets.index(synset)
            if is_original:
                label_file = folder / "points_label" / f"{name}.seg"
                entries.append(Entry(folder / "points" / f"{name}.pts", label, label_file))
            else:
                entries.append(Entry(folder / f"{name}.txt", label))
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{listing}: is not a list of shape_data/<synset>/<id> ({error})."
        ) from error
    return require_files(entries, listing)


def _read_parts(parts: Parts, columns: str | None, entry: Entry) -> list[Cloud]:
    if entry.label_file is None:
        (cloud,) = _read_whole(entry, columns, label_column=6)
    else:
        (cloud,) = _read_whole(entry)
        assert cloud.parts is not None
        first_part = parts[entry.label][0]
        cloud = replace(cloud, parts=cloud.parts - 1 + first_part)  # each category counts from 1
    _require_parts(cloud, parts, entry.label_file or entry.path)
    return [cloud]


def _require_parts(cloud: Cloud, parts: Parts, path: Path) -> None:
    assert cloud.parts is not None
    allowed = list(parts[cloud.label])
    unknown = set(cloud.parts.tolist()) - set(allowed)
    if unknown:
        raise UserError(
            f"{path}: part label(s) {sorted(unknown)} are out of range; its category has {allowed}."
        )


def _shapenetpart_hdf5(root: Path) -> Catalog | None:
    """Shards with `pid`, their lists, and all_object_categories.txt."""
    table = root / "all_object_categories.txt"
    shards = find_shards(root) if table.exists() else None
    if shards is None:
        return None
    names = tuple(_categories(table))
    parts = tuple(tuple(SHAPENET_PARTS[name]) for name in names)
    splits = shards.entries(required=("train", "test"))
    splits["train"] += splits.pop("val", [])
    read = partial(_read_part_shard, parts)
    return Catalog("ShapeNetPart", root, splits, read, names, parts)


def _read_part_shard(parts: Parts, entry: Entry) -> Iterator[Cloud]:
    for cloud in read_shard(entry, "pid"):
        if 0 <= cloud.label < len(parts):  # packing reports any other label
            _require_parts(cloud, parts, entry.path)
        yield cloud


def _modelnet_hdf5(root: Path, config: DataConfig) -> Catalog | None:
    """ply_data_{train,test}<n>.h5 and shape_names.txt. Any other shards are a user's own."""
    shards = find_shards(root)
    if shards is None or not shards.are_named_as_published or shards.parts_array():
        return None
    splits = shards.entries(required=("train", "test"))
    names = tuple(read_lines(root / "shape_names.txt"))
    return Catalog("ModelNet40", root, splits, read_shard, names)


def _modelnet_resampled(root: Path, config: DataConfig) -> Catalog | None:
    """<class>/<class>_NNNN.txt and modelnet40_{shape_names,train,test}.txt."""
    if not any(root.glob("modelnet40_*.txt")):
        return None
    names = read_lines(root / "modelnet40_shape_names.txt")
    splits = {}
    for split in ("train", "test"):
        listing = root / f"modelnet40_{split}.txt"
        entries = []
        for shape in read_lines(listing):
            name = shape.rpartition("_")[0]  # class names have underscores too
            require(name in names, f"{listing}: {shape} belongs to no listed class.")
            path = root / name / f"{shape}.txt"
            entries.append(Entry(path, names.index(name)))
        splits[split] = require_files(entries, listing)
    read = partial(_read_whole, columns=_normal_columns(config))
    return Catalog("ModelNet40 resampled", root, splits, read, tuple(names))


def _scanobjectnn(data_dir: Path, config: DataConfig) -> Catalog | None:
    """[h5_files/]{main_split,split1..split4}[_nobg]/{training,test}_objectdataset*.h5."""
    root = data_dir
    default_folder = "main_split"
    if data_dir.name in _SCAN_SPLITS and _has_shards(data_dir):
        root = data_dir.parent
        default_folder = data_dir.name
    elif (data_dir / "h5_files").is_dir():
        root = data_dir / "h5_files"
    if not any(_has_shards(root / folder) for folder in _SCAN_SPLITS):
        if _has_shards(root):
            raise NoSuchVariant(
                f"{root}: holds ScanObjectNN's files, whose names do not say which of its splits "
                f"they are. Move them into {root / 'main_split'}, or if they are of another "
                "split, into its folder, such as split1 or main_split_nobg."
            )
        return None

    folder, variant = _parse_scan_variant(config.variant, default_folder)
    suffix = _SCAN_VARIANTS[variant]
    splits = {}
    for split, prefix in (("train", "training"), ("test", "test")):
        path = root / folder / f"{prefix}_objectdataset{suffix}.h5"
        if path.is_file():
            splits[split] = [Entry(path)]
        elif config.variant:
            advice = how_to_get(data_dir, "scanobjectnn_all")
            raise NoSuchVariant(f"{path}: is missing.{advice}")
        else:
            raise UserError(f"{path}: is missing, so ScanObjectNN {variant} is incomplete.")
    variant = f"{folder}/{variant}"
    return Catalog("ScanObjectNN", root, splits, read_shard, SCANOBJECTNN_CLASSES, variant=variant)


def _parse_scan_variant(setting: str | None, default_folder: str) -> tuple[str, str]:
    """The folder and the variant that a setting such as `split1/OBJ-BG` names."""
    folder, _, variant = (setting or "PB-T50-RS").rpartition("/")
    folder = folder or default_folder
    variant = variant.upper().replace("_", "-")
    if folder not in _SCAN_SPLITS or variant not in _SCAN_VARIANTS:
        raise NoSuchVariant(
            f"data.variant is {setting!r}; ScanObjectNN has {', '.join(_SCAN_VARIANTS)}, "
            "optionally after a split's folder, as in split1/OBJ-BG."
        )
    if variant == "OBJ-ONLY" and not folder.endswith("_nobg"):
        folder += "_nobg"
    return folder, variant


def _has_shards(folder: Path) -> bool:
    return any(folder.glob("*_objectdataset*.h5"))


# Helpers for several layouts


def _read_whole(
    entry: Entry, columns: str | None = None, label_column: int | None = None
) -> list[Cloud]:
    """A file's one cloud. Dropping points would quietly change a benchmark, so it is refused."""
    has_normals = columns is not None
    options = ReadOptions(columns, label_column, has_normals, label_file=entry.label_file)
    cloud = read_with(entry.path, options)
    require(cloud.finite is None, f"{entry.path}: has NaN or infinite coordinates.")
    return [replace(cloud, label=entry.label)]


def _normal_columns(config: DataConfig) -> str | None:
    """The columns to read from a text file with normals, if the model is to see them."""
    if "normal" in config.channel_names:
        return "x,y,z,nx,ny,nz"
    return None
