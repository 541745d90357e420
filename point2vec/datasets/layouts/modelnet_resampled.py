"""ModelNet40, resampled: <class>/<class>_NNNN.txt and modelnet40_{shape_names,train,test}.txt."""

from functools import partial
from pathlib import Path

from point2vec.datasets.catalog import Catalog, Entry, Request, read_lines, require_files
from point2vec.datasets.layouts.readers import normal_columns, read_whole
from point2vec.errors import require

DOWNLOAD = "modelnet40_resampled"


def find(root: Path, request: Request) -> Catalog | None:
    if not any(root.glob("modelnet40_*.txt")):
        return None
    names = read_lines(root / "modelnet40_shape_names.txt")
    splits = {}
    for split in ("train", "test"):
        listing, entries = root / f"modelnet40_{split}.txt", []
        for shape in read_lines(listing):
            name = shape.rpartition("_")[0]  # class names have underscores too
            require(name in names, f"{listing}: {shape} belongs to no listed class.")
            entries.append(Entry(root / name / f"{shape}.txt", names.index(name)))
        splits[split] = require_files(entries, listing)
    read = partial(read_whole, columns=normal_columns(request))
    return Catalog("ModelNet40 resampled", root, splits, read, tuple(names))
