"""A command's inputs and outputs, all checked before its work starts, so that nothing is lost."""

import argparse
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from point2vec.cloud import Cloud
from point2vec.data.folders import cloud_files, cloud_files_of_each
from point2vec.formats import ReadOptions, read_cloud
from point2vec.model.loading import SUFFIXES as MODEL_SUFFIXES
from point2vec.model.loading import locate
from point2vec.model.model import Model, load
from point2vec.scenes.receipts import without_predictions
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import (
    each_file,
    has_mark,
    list_problems,
    mark_when_written,
    require_no_bad_files,
    require_writable,
)

T = TypeVar("T")
_POINTS_AT_ONCE = 2_000_000
Compute = Callable[[list[Cloud], int], np.ndarray]  # such as `Model.embed`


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
        label_column, unit = (getattr(flags, name, None) for name in ("label_column", "unit"))
        options = ReadOptions(flags.columns, label_column, unit=unit)
        for path in given:
            require(path.exists(), f"{path}: does not exist.")
            require(
                path.suffix.lower() not in MODEL_SUFFIXES or path.is_dir(),
                f"{path}: is a model, where a point cloud belongs. If a pattern such as runs/* has "
                "matched several runs, name one.",
            )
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

    def without_predictions(self, given: Sequence[Path]) -> Self:
        """Less the scans that `predict` wrote, unless they or their own folder were given."""
        kept = {*given}
        for folder in filter(Path.is_dir, given):
            kept.update(without_predictions([x for x in self.paths if x.is_relative_to(folder)]))
        return replace(self, paths=[path for path in self.paths if path in kept])

    def reader(self, model: Model) -> Callable[[Path], Cloud]:
        """It reads attributes too, if the model has channels, and refuses what the model would."""
        how = model.manifest.preprocessing

        def read(path: Path) -> Cloud:
            cloud = read_cloud(path, columns=self.options.columns, attributes=bool(how.channels))
            if not model.manifest.is_for_scenes:
                how.require_object(cloud, path)
            return cloud

        return read

    def read(self, model: Model, doing: str) -> Iterator[tuple[Path, Cloud]]:
        return self.each(self.reader(model), doing)

    def each(
        self, work: Callable[[Path], T], doing: str, problems: dict[Path, str] | None = None
    ) -> Iterator[tuple[Path, T]]:
        """What `work` gives for each file that it does not refuse. With `problems`, it goes on."""
        despite_problems, problems = problems is not None, {} if problems is None else problems
        total = len(self.paths) + self.others
        for done in each_file(self.paths, work, doing, problems):
            if self.skip_bad or despite_problems or not problems:  # or only look for more of them
                yield done
        if problems and len(problems) == total:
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
    how = {name: getattr(options, name) for name in ("up_axis", "encoder", "drop_strays")}
    model = load(options.checkpoint, options.device, **how)
    if getattr(options, "unit", None):
        require(model.manifest.is_for_scenes, "--unit is for models of scenes.")
    return model


class Outputs:
    """The files that one command is going to write, given the files and folders that it reads.

    Without `overwrite`, it replaces only files that are empty or carry its mark.
    """

    def __init__(
        self, inputs: Iterable[str | Path | None], command: str = "", overwrite: bool = False
    ) -> None:
        self._inputs = [Path(path).expanduser() for path in inputs if path is not None]
        self._command, self._overwrite, self._claimed = command, overwrite, set[str]()

    def claim(self, *paths: Path | None) -> None:
        for path in filter(None, paths):
            self._claim(path, self._command, "is not this command's own unchanged output")

    def claim_model(self, path: Path, checkpoint: Path, *data: str | None) -> None:
        """Its mark says what it was made from, so that one model never replaces another."""
        require_writable(path)  # before a download
        file = locate(checkpoint).resolve()
        self._identities.add(_identity(file))  # which may have been given by its name
        status = file.stat()
        mark = json.dumps([self._command, str(file), status.st_size, status.st_mtime_ns, *data])
        self._claim(path, mark, "is not known to be made from the same model and data")

    def claim_scan(self, path: Path, why_not: str) -> None:
        """A classified scan takes long to make, so it gets no mark."""
        self._claim(path, "", why_not)

    def _claim(self, path: Path, mark: str, why_not: str) -> None:
        require_writable(path)
        real = os.path.realpath(path)
        require(real not in self._claimed, f"{path}: is named for two outputs. Choose another.")
        self._claimed.add(real)
        if path.exists():
            is_own = _is_own(path, mark)
            require(
                _identity(path) not in self._identities and (is_own or not self._is_data(path)),
                f"{path}: is an input, and would be overwritten. Choose another output, or if it "
                "is only an earlier output, delete it first.",
            )
            require(
                is_own or self._overwrite,
                f"{path}: {why_not}, and would be overwritten. "
                "Choose another output, or add --overwrite.",
            )
        mark_when_written(path, mark)

    def _is_data(self, path: Path) -> bool:
        """In a folder that is read as a whole, any file but a model may be a list or a table."""
        folders = [one for one in self._inputs if one.is_dir()]
        if not folders or path.suffix.lower() == ".safetensors":
            return False
        above = [*path.resolve().parents, *Path(os.path.abspath(path)).parents]  # noqa: PTH100
        linked = (file for folder in folders for file in cloud_files(folder))
        return any(one.exists() and _identity(one) in self._identities for one in above) or any(
            file.exists() and file.samefile(path) for file in linked
        )

    @cached_property
    def _identities(self) -> set[tuple[int, int]]:
        return {_identity(path) for path in self._inputs if path.exists()}


def require_suffix(path: Path, suffixes: Collection[str]) -> None:
    listed = " or ".join(sorted(suffixes))
    require(path.suffix.lower() in suffixes, f"{path}: the output's name must end in {listed}.")


def earlier_outputs(command: str, *targets: Path | None) -> Callable[[Path], bool]:
    """Recognises them in a folder that is both read and written to."""
    existing = [path for path in targets if path and os.path.isfile(path)]  # noqa: PTH113
    own = {path.resolve() for path in existing if _is_own(path, command)}
    names = {path.name for path in own}
    return lambda path: path.name in names and path.resolve() in own


def _is_own(path: Path, mark: str) -> bool:
    return not path.stat().st_size or has_mark(path, mark)


def _identity(path: Path) -> tuple[int, int]:
    """The same under every name that links, or letter case, give a file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def mirrored(paths: list[Path], given: list[Path], folder: Path) -> dict[Path, Path]:
    """Each file's place in `folder`, with as many of its own folders as tell it from the others."""
    whole = {path: Path(os.path.abspath(path)) for path in (*given, *paths)}  # noqa: PTH100
    roots = {whole[path] if path.is_dir() else whole[path].parent for path in given}
    roots = {root for root in roots if roots.isdisjoint(root.parents)}
    if len(roots) == 1:
        shared = os.path.commonpath([whole[path].parent for path in paths])
        return {path: folder / whole[path].relative_to(shared) for path in paths}
    named = ({root: Path(*root.parts[1:][-depth:]) for root in roots} for depth in range(1, 100))
    names = next((one for one in named if len({*one.values()}) == len(roots)), None)
    if names is None:  # they differ in their drives alone
        names = {root: Path(str(number)) for number, root in enumerate(sorted(roots), 1)}
    root_of = {path: next(x for x in whole[path].parents if x in roots) for path in paths}
    return {x: folder / names[root] / whole[x].relative_to(root) for x, root in root_of.items()}
