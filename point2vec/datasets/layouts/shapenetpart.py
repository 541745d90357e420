"""ShapeNetPart: <synset>/<id>.txt, synsetoffset2category.txt and train_test_split/."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from point2vec.cloud import Cloud
from point2vec.datasets.catalog import (
    Catalog,
    Entry,
    Parts,
    Request,
    read_lines,
    require_files,
)
from point2vec.datasets.layouts.readers import normal_columns, read_intact
from point2vec.errors import UserError, require

DOWNLOAD = "shapenetpart"
PARTS = {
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


def find(root: Path, request: Request) -> Catalog | None:
    table = root / "synsetoffset2category.txt"
    if not (table.exists() or (root / "train_test_split").is_dir()):
        return None
    rows = [line.split() for line in read_lines(table)]
    for row in rows:
        require(len(row) == 2 and row[0] in PARTS, f"{table}: {' '.join(row)!r} is no category.")
    names, synsets = tuple(row[0] for row in rows), [row[1] for row in rows]
    parts = tuple(tuple(PARTS[name]) for name in names)
    splits = {
        "train": _listed(root, "train", synsets) + _listed(root, "val", synsets),
        "test": _listed(root, "test", synsets),
    }
    read = partial(_read, parts, normal_columns(request))
    return Catalog("ShapeNetPart", root, splits, read, names, parts)


def _listed(root: Path, split: str, synsets: list[str]) -> list[Entry]:
    listing = root / "train_test_split" / f"shuffled_{split}_file_list.json"
    text = "".join(read_lines(listing))
    try:
        shapes = sorted(item.split("/")[-2:] for item in json.loads(text))
        entries = [Entry(root / s / f"{name}.txt", synsets.index(s)) for s, name in shapes]
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{listing}: is not a list of shape_data/<synset>/<id> ({error})."
        ) from error
    return require_files(entries, listing)


def _read(parts: Parts, columns: str | None, entry: Entry) -> list[Cloud]:
    cloud, own = read_intact(entry.path, label_column=6, columns=columns), parts[entry.label]
    assert cloud.parts is not None
    strange = sorted(set(cloud.parts.tolist()) - set(own))
    require(
        not strange,
        f"{entry.path}: part label(s) {strange} are out of range; its category has {list(own)}.",
    )
    return [replace(cloud, label=entry.label)]
