"""A command's inputs and outputs, all checked before its work starts, so that nothing is lost."""

import argparse
import csv
import mmap
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from numpy.lib import format as npy

from point2vec.cloud import Cloud
from point2vec.data.folders import cloud_files, cloud_files_of_each
from point2vec.formats import ReadOptions, read_cloud
from point2vec.model.manifest import MANIFEST_KEY
from point2vec.model.model import Model, load
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import each_file, list_problems, require_no_bad_files, require_writable

T = TypeVar("T")
_POINTS_AT_ONCE = 2_000_000
Compute = Callable[[list[Cloud], int], np.ndarray]  # such as `Model.embed`
IsOwn = Callable[[Path], bool]  # whether the command would itself have written an existing file
INDEX_SUFFIX = ".paths.csv"  # of the table beside an .npy file that says which rows are whose


@dataclass(frozen=True)
class CloudFiles:
    """Many files that are read one after another, with all bad ones reported together."""

    paths: list[Path]
    options: ReadOptions = field(default_factory=ReadOptions)
    skip_bad: bool = False
    others: int = 0  # good files that belong with these, and need no reading

    @classmethod
    def find(
        cls,
        given: Sequence[Path],
        flags: argparse.Namespace,
        is_output: Callable[[Path], bool] = lambda path: False,
    ) -> Self:
        """The given files, and those in the given folders that are not an earlier output."""
        options = ReadOptions(flags.columns, getattr(flags, "label_column", None))
        for path in given:
            require(path.exists(), f"{path}: does not exist.")
        folders = [path for path in given if path.is_dir()]
        below = cloud_files_of_each(folders) if folders else {}
        paths = []
        for path in given:
            if path.is_dir():
                found = [file for file in below.pop(path, []) if not is_output(file)]
                require(found or cloud_files(path), f"{path}: holds no point cloud files.")
                paths += found
            else:
                paths.append(path)
        require(paths, f"{given[0]}: holds no point cloud files, apart from earlier outputs.")
        return cls(paths, options, getattr(flags, "skip_bad_files", False))

    def read(self, model: Model, doing: str) -> Iterator[tuple[Path, Cloud]]:
        """With their attributes, if the model has channels."""
        attributes = bool(model.manifest.preprocessing.channels)
        return self.each(
            partial(read_cloud, columns=self.options.columns, attributes=attributes), doing
        )

    def each(
        self, work: Callable[[Path], T], doing: str, despite_problems: bool = False
    ) -> Iterator[tuple[Path, T]]:
        """What `work` gives for each file that it does not refuse."""
        problems, total = dict[Path, str](), len(self.paths) + self.others
        for done in each_file(self.paths, work, doing, problems):
            if self.skip_bad or despite_problems or not problems:  # or only look for more of them
                yield done
        if len(problems) == total:
            found = [*problems.values()]
            raise UserError(found[0] if total == 1 else list_problems(found))
        require_no_bad_files(problems.values(), self.skip_bad)

    def rows(self, model: Model, compute: Compute, size: int) -> Iterator[tuple[Path, np.ndarray]]:
        """One for each readable file. Large clouds go in smaller batches, to bound the memory."""
        paths, clouds = list[Path](), list[Cloud]()
        for path, cloud in self.read(model, "Computing"):
            paths, clouds = [*paths, path], [*clouds, cloud]
            if len(clouds) == size or sum(len(one.points) for one in clouds) > _POINTS_AT_ONCE:
                yield from zip(paths, compute(clouds, size), strict=True)
                paths, clouds = [], []
        if clouds:
            yield from zip(paths, compute(clouds, size), strict=True)

    def all_rows(self, model: Model, compute: Compute, size: int) -> tuple[list[Path], np.ndarray]:
        """The same rows in one array, which is never held twice."""
        paths: list[Path] = []
        for path, row in self.rows(model, compute, size):
            if not paths:
                rows = np.empty((len(self.paths), *row.shape), row.dtype)
            rows[len(paths)] = row
            paths.append(path)
        return paths, rows[: len(paths)]


def load_model(options: argparse.Namespace) -> Model:
    return load(
        options.checkpoint,
        options.device,
        up_axis=options.up_axis,
        encoder=options.encoder,
        drop_strays=options.drop_strays,
    )


class Outputs:
    """The files that one command is going to write, given the files and folders that it reads."""

    def __init__(self, inputs: Iterable[str | Path | None]) -> None:
        self._inputs = [Path(path).expanduser() for path in inputs if path is not None]
        self._claimed: set[str] = set()

    def claim(self, path: Path, is_own: IsOwn) -> None:
        """Refuse `path` unless it can be written, and is new, empty or an earlier output."""
        require_writable(path)
        real = os.path.realpath(path)
        require(real not in self._claimed, f"{path}: is named for two outputs. Choose another.")
        self._claimed.add(real)
        if path.exists():
            require(
                _identity(path) not in self._input_identities,
                f"{path}: is an input, and would be overwritten. Choose another output.",
            )
            require(
                _is_replaceable(path, is_own),
                f"{path}: is not an earlier output of this command, and would be overwritten. "
                "Choose another output, or delete that file first.",
            )

    def claim_unmarked(self, path: Path, overwrite: bool) -> None:
        """For a file, such as a scan, that does not show who wrote it or has corrected it."""
        self.claim(path, lambda path: True)
        require(
            overwrite or not path.exists() or not path.stat().st_size,
            f"{path}: exists. Choose another output, or add --overwrite.",
        )

    def claim_json(self, path: Path | None) -> None:
        """Results may have any suffix, and may replace a .json file outside the data."""
        if path is not None:
            self.claim(path, lambda path: IS_OWN["results"](path) or self._is_loose_json(path))

    def _is_loose_json(self, path: Path) -> bool:
        above = map(_identity, path.resolve().parents)
        return path.suffix.lower() == ".json" and self._input_identities.isdisjoint(above)

    @cached_property
    def _input_identities(self) -> set[tuple[int, int]]:
        return {_identity(path) for path in self._inputs if path.exists()}


def require_suffix(path: Path, suffixes: Collection[str]) -> None:
    require(
        path.suffix.lower() in suffixes,
        f"{path}: the output's name must end in {' or '.join(sorted(suffixes))}.",
    )


def earlier_outputs(targets: Iterable[tuple[Path | None, IsOwn]]) -> Callable[[Path], bool]:
    """Recognises them in a folder that is both read and written to."""
    named = {path: is_own for path, is_own in targets if path and os.path.isfile(path)}  # noqa: PTH113
    own = {path.resolve() for path, is_own in named.items() if _is_replaceable(path, is_own)}
    names = {path.name for path in own}
    return lambda path: path.name in names and path.resolve() in own


def _is_replaceable(path: Path, is_own: IsOwn) -> bool:
    try:
        return path.stat().st_size == 0 or is_own(path)
    except OSError as error:
        raise UserError(
            f"{path}: exists and cannot be read ({error.strerror}). Choose another output."
        ) from error


def _identity(path: Path) -> tuple[int, int]:
    """The same under every name that links, or letter case, give a file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def mirrored(paths: list[Path], folder: Path) -> dict[Path, Path]:
    """Each file's place in `folder`, with as many of its own folders as tell it from the others."""
    shared = os.path.commonpath([os.path.abspath(path.parent) for path in paths])  # noqa: PTH100
    return {path: folder / os.path.relpath(path, shared) for path in paths}


# Whether a command would itself have written an existing file. A cloud can have the same suffixes.


def _begins(pattern: bytes) -> IsOwn:
    def is_own(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(400).replace(b'"', b""), re.DOTALL))

    return is_own


def _holds_embeddings(path: Path) -> bool:
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = {name.removesuffix(".npy") for name in archive.namelist()}
            return names - {"centres", "offsets"} == {"embeddings", "paths"}
        with path.with_suffix(INDEX_SUFFIX).open(newline="", errors="replace") as index:
            rows = sum(int(row["rows"]) for row in csv.DictReader(index))
        return rows == len(npy.open_memmap(path, "r"))
    except (OSError, ValueError, KeyError, TypeError, csv.Error, zipfile.BadZipFile):
        return False


def _is_export(path: Path) -> bool:
    """Both formats keep the manifest's key as plain text, which other programs' models lack."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        is_checkpoint = contents[:4] == b"PK\x03\x04"  # which has a manifest too
        return not is_checkpoint and contents.find(MANIFEST_KEY.encode()) >= 0


IS_OWN: dict[str, IsOwn] = {
    "results": _begins(rb"\{\r?\n (split|settings|duplicates): |\[\r?\n \{\r?\n  path: "),
    "export": _is_export,
    "embeddings.npz": _holds_embeddings,
    "embeddings.npy": _holds_embeddings,
    "embeddings.csv": _begins(rb"path,(row,|x,y,z,)?e0\b"),
    "index": _begins(rb"path,first_row,rows\s"),
    "predictions": _begins(rb"path,(class,probability,p\(|row,x,y,z,predicted_part)"),
    "labels": _begins(rb"-?\d+\r?\n(-?\d+\r?\n|\Z)"),
    "parts": _begins(rb".*property uchar blue\nproperty int label\nend_header"),
    "picture.ply": _begins(rb".{0,70}comment Drawn by point2vec"),
    "picture.png": lambda path: True,
    "picture.html": lambda path: True,
}
