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

from point2vec.cli import FEATURES, MODEL, READING, Parser
from point2vec.cli.files import (
    CloudFiles,
    Outputs,
    chosen_layers,
    earlier_outputs,
    load_model,
    require_suffix,
)
from point2vec.cloud import by_file_row
from point2vec.model.model import Model
from point2vec.nn.features import LayerChoice
from point2vec.scenes.model import SceneModel
from point2vec.utils.errors import warn
from point2vec.utils.files import replacing, write_csv

INDEX_SUFFIX = ".paths.csv"  # of the table beside an .npy file that says which rows are whose
_KEY_COLUMNS = {"cloud": [], "patch": ["x", "y", "z"], "point": ["row"]}
Per = Literal["cloud", "patch", "point"]
Shape = tuple[int, ...]


def embed_parser() -> Parser:
    parser = Parser("embed", __doc__)
    parser.add_shared(*MODEL, "--device", "paths", *READING, "--unit", "--batch_size")
    parser.add_shared(*FEATURES, "--overwrite")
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
    output = options.output
    suffix = output.suffix.lower()
    require_suffix(output, [".npz", ".npy", ".csv"])
    targets = [output]
    if suffix == ".npy":
        targets.append(output.with_suffix(INDEX_SUFFIX))
    is_output = earlier_outputs("embed", *targets)
    files = CloudFiles.find(options.paths, options, is_output)
    inputs = [options.checkpoint, *files.paths]
    Outputs(inputs, "embed", options.overwrite).claim(*targets)

    per = options.per
    if options.batch_size and per != "cloud":
        warn(f"--batch_size has no effect: --per {per} takes one cloud at a time.")
    model = load_model(options)
    layers = chosen_layers(model, options) or "last"
    embeddings = embed_files(model, files, per, options.batch_size or 32, layers)
    if suffix == ".csv":
        shape = _write_csv(embeddings, per, output)
    else:
        shape = _write_arrays(embeddings, per, output)
    written = " and ".join(map(str, targets))
    print(f"Wrote embeddings {shape} to {written}")


class Embedding(NamedTuple):
    """One file's part of the arrays."""

    path: Path
    features: np.ndarray  # (1, D) for the cloud, (1, P, C) for its patches or (N, C) for its points
    centres: np.ndarray | None = None  # (P, 3)
    first_row: int = 0  # a scene comes in pieces, and this is where a piece begins


def embed_files(
    model: Model, files: CloudFiles, per: Per, batch_size: int, layers: LayerChoice
) -> Iterator[Embedding]:
    if per != "point":
        model.manifest.require_objects(f"--per {per}")
    if isinstance(model, SceneModel):
        yield from _embed_scenes(model, files)
    elif per == "cloud":
        embed = partial(model.embed, layers=layers)
        for path, vector in files.rows(model, embed, batch_size):
            yield Embedding(path, vector[None])
    elif per == "patch":
        for path, cloud in files.read(model, "Embedding"):
            features, centre_rows = model.embed_patches(cloud, layers=layers)
            centres = cloud.points[centre_rows]
            yield Embedding(path, features[None], centres)
    else:
        for path, cloud in files.read(model, "Embedding"):
            features = model.embed_points(cloud, layers=layers)
            features = by_file_row(features, cloud.finite, np.nan)
            yield Embedding(path, features)


def _embed_scenes(model: SceneModel, files: CloudFiles) -> Iterator[Embedding]:
    embed = partial(model.runner().embed, options=files.options, by_row=True)
    for path, (_, pieces) in files.each(embed, "Embedding"):
        first_row = 0
        for piece in pieces:
            yield Embedding(path, piece, first_row=first_row)
            first_row += len(piece)


# Embeddings are written as they are computed, so that memory does not grow.


class _Spool:
    """Holds the rows in a temporary file, since an .npy file must begin with its shape."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.shape: Shape = ()
        self.paths: list[str] = []
        self.offsets = [0]  # where each file's rows begin, and where the last file's end
        self.centres: list[Any] = []

    def add(self, embedding: Embedding) -> None:
        features = np.ascontiguousarray(embedding.features, "<f4")
        self.file.write(features.data)
        if embedding.first_row == 0:
            self.paths.append(str(embedding.path))
            self.offsets.append(self.offsets[-1])
            self.centres.append(embedding.centres)
        self.offsets[-1] += len(features)
        self.shape = self.offsets[-1], *features.shape[1:]

    def write_npy(self, file: IO[bytes]) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(file, header)
        self.file.seek(0)
        shutil.copyfileobj(self.file, file)

    def write_index(self, path: Path) -> None:
        first_rows = self.offsets[:-1]
        counts = np.diff(self.offsets)
        rows = zip(self.paths, first_rows, counts, strict=True)
        write_csv(path, [["path", "first_row", "rows"], *rows])

    def write_npz(self, path: Path, per: Per) -> None:
        arrays: dict[str, Any] = {"paths": self.paths}
        if per == "point":
            arrays["offsets"] = self.offsets
        elif per == "patch":
            arrays["centres"] = self.centres
        with path.open("wb") as file:
            np.savez(file, **arrays)
        with (
            zipfile.ZipFile(path, "a") as archive,
            archive.open("embeddings.npy", "w", force_zip64=True) as member,
        ):
            self.write_npy(member)


def _write_arrays(embeddings: Iterable[Embedding], per: Per, target: Path) -> Shape:
    with replacing(target) as temp_path, tempfile.TemporaryFile(dir=temp_path.parent) as rows_file:
        spool = _Spool(rows_file)
        for embedding in embeddings:
            spool.add(embedding)
        if target.suffix.lower() == ".npz":
            spool.write_npz(temp_path, per)
        else:
            with temp_path.open("wb") as file:
                spool.write_npy(file)
            spool.write_index(target.with_suffix(INDEX_SUFFIX))
    return spool.shape


def _write_csv(embeddings: Iterable[Embedding], per: Per, target: Path) -> Shape:
    count = 0
    width = 0

    def rows() -> Iterator[list[object]]:
        nonlocal count, width
        for path, features, centres, first_row in embeddings:
            if not count:
                width = features.shape[-1]
                feature_names = [f"e{column}" for column in range(width)]
                yield ["path", *_KEY_COLUMNS[per], *feature_names]
            for row, vector in enumerate(features.reshape(-1, width)):
                keys = []
                if per == "point":
                    keys = [first_row + row]
                elif centres is not None:
                    keys = centres[row]
                yield [str(path), *keys, *vector]
                count += 1

    write_csv(target, rows())
    return count, width
