"""Write a vector for each file, or features for each patch or point, to .npz, .npy or .csv."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy

from point2vec.cli import MODEL, READING, Parser
from point2vec.cli.files import CloudFiles, Outputs, earlier_outputs, load_model, require_suffix
from point2vec.cloud import by_file_row
from point2vec.model.model import Model
from point2vec.scenes.model import SceneModel
from point2vec.utils.errors import warn
from point2vec.utils.files import replacing, write_csv

INDEX_SUFFIX = ".paths.csv"  # of the table beside an .npy file that says which rows are whose
Per = Literal["cloud", "patch", "point"]
Shape = tuple[int, ...]


def embed_parser() -> Parser:
    parser = Parser("embed", __doc__)
    parser.add_shared(*MODEL, "--device", "paths", *READING, "--unit", "--batch_size")
    parser.add_shared("--overwrite")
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
    require_suffix(output, [".npz", ".npy", ".csv"])
    targets = [output, output.with_suffix(INDEX_SUFFIX)] if suffix == ".npy" else [output]
    files = CloudFiles.find(options.paths, options, earlier_outputs("embed", *targets))
    Outputs([options.checkpoint, *files.paths], "embed", options.overwrite).claim(*targets)

    if options.batch_size and options.per != "cloud":
        warn(f"--batch_size has no effect: --per {options.per} takes one cloud at a time.")
    embeddings = embed_files(load_model(options), files, options.per, options.batch_size or 32)
    shape = (_write_csv if suffix == ".csv" else _write_arrays)(embeddings, options.per, output)
    print(f"Wrote embeddings {shape} to {' and '.join(map(str, targets))}")


class Embedding(NamedTuple):
    """One file's share of the arrays."""

    path: Path
    features: np.ndarray  # (1, D) for the cloud, (1, P, C) for its patches or (N, C) for its points
    centres: np.ndarray | None = None  # (P, 3)
    first: int = 0  # a scene comes in pieces, and this is the row at which one begins


def embed_files(model: Model, files: CloudFiles, per: Per, batch_size: int) -> Iterator[Embedding]:
    if per != "point":
        model.manifest.require_objects(f"--per {per}")
    if isinstance(model, SceneModel):
        features_of = partial(model.runner().embed, options=files.options, by_row=True)
        for path, (_, pieces) in files.each(features_of, "Embedding"):
            first = 0
            for piece in pieces:
                yield Embedding(path, piece, first=first)
                first += len(piece)
    elif per == "cloud":
        for path, vector in files.rows(model, model.embed, batch_size):
            yield Embedding(path, vector[None])
    else:
        for path, cloud in files.read(model, "Embedding"):
            if per == "patch":
                features, rows = model.embed_patches(cloud)
                yield Embedding(path, features[None], cloud.points[rows])
            else:
                yield Embedding(path, by_file_row(model.embed_points(cloud), cloud.finite, np.nan))


# They are written as they are computed, so that memory does not grow.


def _write_arrays(embeddings: Iterable[Embedding], per: Per, target: Path) -> Shape:
    """The rows wait on disk, since an .npy file begins with its shape."""
    paths, offsets, centres = [], [0], []
    with replacing(target) as draft, tempfile.TemporaryFile(dir=draft.parent) as spool:
        for path, features, own_centres, first in embeddings:
            spool.write(np.ascontiguousarray(features, "<f4").data)
            if not first:
                paths.append(str(path))
                offsets.append(offsets[-1])
                centres.append(own_centres)
            offsets[-1] += len(features)
        shape = offsets[-1], *features.shape[1:]

        def save(file: IO[bytes]) -> None:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(file, header)
            spool.seek(0)
            shutil.copyfileobj(spool, file)

        if target.suffix.lower() == ".npy":
            with draft.open("wb") as file:
                save(file)
            index = zip(paths, offsets[:-1], np.diff(offsets), strict=True)
            write_csv(target.with_suffix(INDEX_SUFFIX), [["path", "first_row", "rows"], *index])
            return shape
        others: Any = {"point": {"offsets": offsets}, "patch": {"centres": centres}}.get(per, {})
        with draft.open("wb") as file:
            np.savez(file, paths=paths, **others)
        with (
            zipfile.ZipFile(draft, "a") as archive,
            archive.open("embeddings.npy", "w", force_zip64=True) as member,
        ):
            save(member)
    return shape


def _write_csv(embeddings: Iterable[Embedding], per: Per, target: Path) -> Shape:
    count = width = 0

    def rows() -> Iterator[list[object]]:
        nonlocal count, width
        for path, features, centres, first in embeddings:
            if not count:
                width = features.shape[-1]
                keys = {"cloud": [], "patch": ["x", "y", "z"], "point": ["row"]}[per]
                yield ["path", *keys, *(f"e{column}" for column in range(width))]
            for row, vector in enumerate(features.reshape(-1, width)):
                place = [first + row] if per == "point" else [] if centres is None else centres[row]
                yield [str(path), *place, *vector]
                count += 1

    write_csv(target, rows())
    return count, width
