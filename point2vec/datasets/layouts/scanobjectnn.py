"""ScanObjectNN: {main_split,split1..split4}[_nobg]/{training,test}_objectdataset*.h5, which may
lie in h5_files/.
"""

from pathlib import Path

from point2vec.datasets.catalog import Catalog, Entry, NoSuchVariant, Request
from point2vec.datasets.downloads import how_to_get
from point2vec.datasets.layouts.readers import read_shard
from point2vec.errors import require

DOWNLOAD = "scanobjectnn"
CLASS_NAMES = (
    *("bag", "bin", "box", "cabinet", "chair", "desk", "display", "door"),
    *("shelf", "table", "bed", "pillow", "sink", "sofa", "toilet"),
)
_SPLITS = [
    name + background
    for name in ("main_split", "split1", "split2", "split3", "split4")
    for background in ("", "_nobg")
]
_SUFFIXES = {
    "OBJ-BG": "",
    "OBJ-ONLY": "",
    "PB-T25": "_augmented25_norot",
    "PB-T25-R": "_augmented25rot",
    "PB-T50-R": "_augmentedrot",
    "PB-T50-RS": "_augmentedrot_scale75",
}


def find(root: Path, request: Request) -> Catalog | None:
    given, default_split = root, "main_split"
    if root.name in _SPLITS and _has_shards(root):
        root, default_split = root.parent, root.name
    elif (root / "h5_files").is_dir():
        root = root / "h5_files"
    if not any(_has_shards(root / split) for split in _SPLITS):
        return None
    split, _, variant = (request.variant or "PB-T50-RS").rpartition("/")
    split, variant = split or default_split, variant.upper().replace("_", "-")
    if split not in _SPLITS or variant not in _SUFFIXES:
        raise NoSuchVariant(
            f"data.variant is {request.variant!r}; ScanObjectNN has {', '.join(_SUFFIXES)}, "
            "optionally after a split's folder, as in split1/OBJ-BG."
        )
    if variant == "OBJ-ONLY":
        split = split.removesuffix("_nobg") + "_nobg"
    splits = {}
    for name, prefix in (("train", "training"), ("test", "test")):
        path = root / split / f"{prefix}_objectdataset{_SUFFIXES[variant]}.h5"
        if request.variant and not path.is_file():
            raise NoSuchVariant(f"{path}: is missing.{how_to_get(given, 'scanobjectnn_all')}")
        require(path.is_file(), f"{path}: is missing, so ScanObjectNN {variant} is incomplete.")
        splits[name] = [Entry(path)]
    variant = f"{split}/{variant}"
    return Catalog("ScanObjectNN", root, splits, read_shard, CLASS_NAMES, variant=variant)


def _has_shards(folder: Path) -> bool:
    return any(folder.glob("*_objectdataset*.h5"))
