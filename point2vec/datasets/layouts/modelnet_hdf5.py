"""ModelNet40 in HDF5: ply_data_train<n>.h5, ply_data_test<n>.h5 and shape_names.txt."""

from pathlib import Path, PurePosixPath

from point2vec.datasets.catalog import Catalog, Entry, Request, read_lines, require_files
from point2vec.datasets.layouts.readers import read_shard
from point2vec.errors import require

DOWNLOAD = "modelnet40"
# For published classifiers, which do not store their classes.
CLASS_NAMES = (
    *("airplane", "bathtub", "bed", "bench", "bookshelf", "bottle", "bowl"),
    *("car", "chair", "cone", "cup", "curtain", "desk", "door"),
    *("dresser", "flower_pot", "glass_box", "guitar", "keyboard", "lamp", "laptop"),
    *("mantel", "monitor", "night_stand", "person", "piano", "plant", "radio"),
    *("range_hood", "sink", "sofa", "stairs", "stool", "table", "tent"),
    *("toilet", "tv_stand", "vase", "wardrobe", "xbox"),
)


def find(root: Path, request: Request) -> Catalog | None:
    if not (any(root.glob("ply_data_*.h5")) or (root / "train_files.txt").exists()):
        return None
    splits = {split: _shards(root, split) for split in ("train", "test")}
    names = tuple(read_lines(root / "shape_names.txt"))
    return Catalog("ModelNet40", root, splits, read_shard, names)


def _shards(root: Path, split: str) -> list[Entry]:
    listing = root / f"{split}_files.txt"
    if listing.exists():  # its folders are stale, but its names show a missing last shard
        listed = [root / PurePosixPath(line).name for line in read_lines(listing)]
        require_files([Entry(path) for path in listed], listing)
    count = len(list(root.glob(f"ply_data_{split}[0-9]*.h5")))
    shards = [root / f"ply_data_{split}{number}.h5" for number in range(max(count, 1))]
    for shard in shards:
        require(shard.is_file(), f"{shard}: this shard is missing, so ModelNet40 is incomplete.")
    return [Entry(shard) for shard in shards]
