"""Write a vector for each file, or features for each patch or point, to .npz, .npy or .csv."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy

from point2vec.cli import Parser
from point2vec.cli.files import (
    INDEX_SUFFIX,
    IS_OWN,
    CloudFiles,
    IsOwn,
    Outputs,
    earlier_outputs,
    load_model,
    require_suffix,
)
from point2vec.cloud import by_file_row
from point2vec.model.model import Model, SceneModel
from point2vec.utils.errors import warn
from point2vec.utils.files import replacing, write_csv

Per = Literal["cloud", "patch", "point"]
Shape = tuple[int, ...]
_INDEX_HEADER = ["path", "first_row", "rows"]


def embed_parser() -> Parser:
    parser = Parser("embed", __doc__)
    parser.add_model()
    parser.add_files()
    parser.add_batch_size(None)
    parser.add_argument("-o", "--output", type=Path, required=True, help="an .npz, .npy or .csv")
    parser.add_argument(
        "--per",
        choices=["cloud", "patch", "point"],
        default="cloud",
        help="in an .npz, patch adds `centres`; point adds `offsets`, where each file's rows begin",
    )
    return parser


def run_embed(arguments: list[str]) -> None:
    options = embed_parser().parse_args(arguments)
    output, suffix = options.output, options.output.suffix.lower()
    require_suffix(output, WRITERS)
    targets: dict[Path, IsOwn] = {output: IS_OWN[f"embeddings{suffix}"]}
    if suffix == ".npy":
        targets[output.with_suffix(INDEX_SUFFIX)] = IS_OWN["index"]
    files = CloudFiles.find(options.paths, options, earlier_outputs(targets.items()))
    outputs = Outputs([options.checkpoint, *files.paths])
    for path, is_own in targets.items():
        outputs.claim(path, is_own)

    if options.batch_size and options.per != "cloud":
        warn(f"--batch_size has no effect: --per {options.per} takes one cloud at a time.")
    embeddings = embed_files(load_model(options), files, options.per, options.batch_size or 32)
    shape = WRITERS[suffix](embeddings, options.per, output)
    print(f"Wrote embeddings {shape} to {' and '.join(map(str, targets))}")


class Embedding(NamedTuple):
    """One file's share of the arrays."""

    path: Path
    features: np.ndarray  # (1, D) for the cloud, (1, P, C) for its patches or (N, C) for its points
    centres: np.ndarray | None = None  # (1, P, 3)


def embed_files(model: Model, files: CloudFiles, per: Per, batch_size: int) -> Iterator[Embedding]:
    if per != "point":
        model.manifest.require_objects(f"--per {per}")
    if isinstance(model, SceneModel):
        features_of = partial(model.runner().embed_file, options=files.options)
        yield from starmap(Embedding, files.each(features_of, "Embedding"))
    elif per == "cloud":
        for path, vector in files.rows(model, model.embed, batch_size):
            yield Embedding(path, vector[None])
    else:
        for path, cloud in files.read(model, "Embedding"):
            if per == "patch":
                features, rows = model.embed_patches(cloud)
                yield Embedding(path, features[None], cloud.points[rows][None])
            else:
                yield Embedding(path, by_file_row(model.embed_points(cloud), cloud.finite, np.nan))


# They are written as they are computed, so that memory does not grow.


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
        write_csv(target.with_suffix(INDEX_SUFFIX), [_INDEX_HEADER, *index])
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
