"""Embeddings of many files, written as they are computed, so that memory does not grow."""

import csv
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy

from point2vec.atomic import replacing
from point2vec.evaluation.tables import write_csv
from point2vec.inference.cloud_files import CloudFiles, by_file_row
from point2vec.inference.model import Model
from point2vec.inference.scene_files import scan_features

Per = Literal["cloud", "patch", "point"]
Shape = tuple[int, ...]

_INDEX_HEADER = ["path", "first_row", "rows"]
_CSV_HEADER = re.compile(rb"path,(row,|x,y,z,)?e0\b")


class Embedding(NamedTuple):
    """One file's share of the arrays."""

    path: Path
    features: np.ndarray  # (1, D) for the cloud, (1, P, C) for its patches or (N, C) for its points
    centres: np.ndarray | None = None  # (1, P, 3)


def embed_files(model: Model, files: CloudFiles, per: Per, batch_size: int) -> Iterator[Embedding]:
    files = files.for_model(model)
    if per != "point":
        model.manifest.require_objects(f"--per {per}")
    if per == "cloud":
        for path, vector in files.compute_each(model.embed, batch_size):
            yield Embedding(path, vector[None])
        return
    if model.manifest.is_for_scenes:
        for path, features in files.each(partial(scan_features, model, files.columns), "Embedding"):
            yield Embedding(path, features)
        return
    for path, cloud in files.read("Embedding"):
        if per == "patch":
            features, rows = model.embed_patches(cloud)
            yield Embedding(path, features[None], cloud.points[rows][None])
        else:
            yield Embedding(path, by_file_row(model.embed_points(cloud), cloud, np.nan))


@dataclass
class _RowsOnDisk:
    """An array that grows on disk. An .npy file cannot, since it begins with its shape."""

    file: IO[bytes]
    dtype: str
    row_shape: Shape = ()
    offsets: list[int] = field(default_factory=lambda: [0])

    @property
    def shape(self) -> Shape:
        return (self.offsets[-1], *self.row_shape)

    def append(self, rows: np.ndarray) -> None:
        self.file.write(np.ascontiguousarray(rows, self.dtype).data)
        self.row_shape = rows.shape[1:]
        self.offsets.append(self.offsets[-1] + len(rows))

    def save(self, target: IO[bytes]) -> None:
        header = {"descr": self.dtype, "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(target, header)
        self.file.seek(0)
        shutil.copyfileobj(self.file, target)


def _write_npz(embeddings: Iterable[Embedding], per: Per, target: Path) -> Shape:
    with (
        replacing(target) as draft,
        tempfile.TemporaryFile(dir=draft.parent) as first,
        tempfile.TemporaryFile(dir=draft.parent) as second,
    ):
        paths, features, centres = [], _RowsOnDisk(first, "<f4"), _RowsOnDisk(second, "<f8")
        for embedding in embeddings:
            paths.append(str(embedding.path))
            features.append(embedding.features)
            if embedding.centres is not None:
                centres.append(embedding.centres)
        small = {"paths": paths} | ({"offsets": features.offsets} if per == "point" else {})
        large = {"embeddings": features} | ({"centres": centres} if per == "patch" else {})
        with zipfile.ZipFile(draft, "w") as archive:
            for name, values in small.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, np.array(values), allow_pickle=False)
            for name, spool in large.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    spool.save(member)
    return features.shape


def _write_npy(embeddings: Iterable[Embedding], per: Per, target: Path) -> Shape:
    with replacing(target) as draft, tempfile.TemporaryFile(dir=draft.parent) as scratch:
        index, features = [], _RowsOnDisk(scratch, "<f4")
        for path, rows, _ in embeddings:
            index.append((str(path), features.shape[0], len(rows)))
            features.append(rows)
        with draft.open("wb") as file:
            features.save(file)
        write_csv(index_of(target), [_INDEX_HEADER, *index])
    return features.shape


def _write_csv(embeddings: Iterable[Embedding], per: Per, target: Path) -> Shape:
    count = width = 0

    def rows() -> Iterator[list[object]]:
        nonlocal count, width
        for path, features, centres in embeddings:
            if not count:
                width = features.shape[-1]
                keys = {"cloud": [], "patch": ["x", "y", "z"], "point": ["row"]}[per]
                yield ["path", *keys, *(f"e{column}" for column in range(width))]
            for row, vector in enumerate(features.reshape(-1, width)):
                place = [row] if per == "point" else [] if centres is None else centres[0, row]
                yield [str(path), *place, *vector]
                count += 1

    write_csv(target, rows())
    return count, width


WRITERS: dict[str, Callable[[Iterable[Embedding], Per, Path], Shape]] = {
    ".npz": _write_npz,
    ".npy": _write_npy,
    ".csv": _write_csv,
}


def index_of(array: Path) -> Path:
    """The table beside an .npy file that says which rows are whose."""
    return array.with_suffix(".paths.csv")


def is_index(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).strip() == ",".join(_INDEX_HEADER).encode()


def holds_embeddings(path: Path) -> bool:
    """Whether this module wrote the file. A cloud can have any of its suffixes too."""
    if path.suffix.lower() == ".csv":
        with path.open("rb") as file:
            return bool(_CSV_HEADER.match(file.read(100)))
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = {name.removesuffix(".npy") for name in archive.namelist()}
            return names - {"centres", "offsets"} == {"embeddings", "paths"}
        with index_of(path).open(newline="", encoding="utf-8", errors="replace") as index:
            rows = sum(int(row["rows"]) for row in csv.DictReader(index))
        return rows == len(npy.open_memmap(path, "r"))
    except (OSError, ValueError, KeyError, TypeError, csv.Error, zipfile.BadZipFile):
        return False
