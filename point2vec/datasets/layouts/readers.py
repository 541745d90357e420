"""Ways of reading a benchmark's files that several layouts share."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.datasets.catalog import Entry, Request
from point2vec.errors import require
from point2vec.formats import read_cloud
from point2vec.formats.arrays import open_hdf5
from point2vec.formats.base import blaming

_CLOUDS_AT_ONCE = 512


def read_whole(entry: Entry, columns: str | None = None) -> list[Cloud]:
    """A file with one cloud."""
    return [replace(read_intact(entry.path, columns=columns), label=entry.label)]


def normal_columns(request: Request) -> str | None:
    """Of the benchmarks whose text files have normals, if the model is to see them."""
    return "x,y,z,nx,ny,nz" if "normal" in request.channels else None


def read_intact(path: Path, label_column: int | None = None, columns: str | None = None) -> Cloud:
    """Dropping points would quietly change a benchmark, so here it is an error."""
    cloud = read_cloud(path, label_column, columns=columns, attributes=columns is not None)
    require(cloud.finite is None, f"{path}: has NaN or infinite coordinates.")
    return cloud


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
