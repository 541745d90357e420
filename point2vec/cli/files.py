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
from point2vec.data.copies import warn_of_repeats
from point2vec.data.listing import cloud_files, cloud_files_of_each, refuse_octree_node
from point2vec.formats import ReadOptions, read_cloud
from point2vec.formats.copc import indexed_copies
from point2vec.model.loading import is_a_models_file, locate
from point2vec.model.model import Model, load
from point2vec.nn.features import LayerNumbers, choose_layers
from point2vec.scenes.receipts import without_predictions
from point2vec.utils.errors import UserError, require, warn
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
        named: Sequence[Path],
        flags: argparse.Namespace,
        is_output: Callable[[Path], bool] = lambda path: False,
    ) -> Self:
        """The named files, and those in the named folders that are not an earlier output."""
        label_column = getattr(flags, "label_column", None)
        unit = getattr(flags, "unit", None)
        options = ReadOptions(flags.columns, label_column, unit=unit)
        for path in named:
            _require_data(path)
        folders = [path for path in named if path.is_dir()]
        files_by_folder = cloud_files_of_each(folders) if folders else {}
        paths = []
        for path in named:
            if not path.is_dir():
                paths.append(path)
                continue
            files = files_by_folder.pop(path, [])
            inputs = [file for file in files if not is_output(file)]
            require(inputs or cloud_files(path), f"{path}: holds no point cloud files.")
            paths += inputs
        require(paths, f"{named[0]}: holds no point cloud files, apart from earlier outputs.")
        copies = indexed_copies(paths)
        warn_of_repeats(list(copies.items()))
        paths = [path for path in paths if path not in copies]
        skip_bad = getattr(flags, "skip_bad_files", False)
        return cls(paths, options, skip_bad)

    def without_predictions(self, named: Sequence[Path]) -> Self:
        """Less the scans that `predict` wrote, unless they or their own folder were named."""
        kept = set(named)
        for folder in named:
            if folder.is_dir():
                inside = [path for path in self.paths if path.is_relative_to(folder)]
                kept.update(without_predictions(inside))
        paths = [path for path in self.paths if path in kept]
        return replace(self, paths=paths)

    def reader(self, model: Model) -> Callable[[Path], Cloud]:
        """It reads attributes too, if the model has channels, and refuses what the model would."""
        preprocessing = model.manifest.preprocessing
        has_channels = bool(preprocessing.channels)

        def read(path: Path) -> Cloud:
            cloud = read_cloud(path, columns=self.options.columns, attributes=has_channels)
            if not model.manifest.is_for_scenes:
                preprocessing.require_object(cloud, path)
            return cloud

        return read

    def read(self, model: Model, doing: str) -> Iterator[tuple[Path, Cloud]]:
        return self.each(self.reader(model), doing)

    def each(
        self, work: Callable[[Path], T], doing: str, problems: dict[Path, str] | None = None
    ) -> Iterator[tuple[Path, T]]:
        """What `work` gives for each file that it does not refuse.

        After a bad file, the rest are only checked. With `skip_bad`, or with a dictionary for the
        `problems`, their results still come.
        """
        goes_on = self.skip_bad or problems is not None
        if problems is None:
            problems = {}
        for result in each_file(self.paths, work, doing, problems):
            if goes_on or not problems:
                yield result
        messages = list(problems.values())
        total = len(self.paths) + self.others
        if len(messages) == total == 1:
            raise UserError(messages[0])
        if messages and len(messages) == total:
            raise UserError(list_problems(messages))
        require_no_bad_files(messages, self.skip_bad)

    def rows(
        self, model: Model, compute: Compute, batch_size: int
    ) -> Iterator[tuple[Path, np.ndarray]]:
        """The row that `compute` gives for each readable file."""
        for paths, clouds in self._batches(model, batch_size):
            rows = compute(clouds, batch_size)
            clouds.clear()  # before the next batch is read
            yield from zip(paths, rows, strict=True)

    def _batches(self, model: Model, batch_size: int) -> Iterator[tuple[list[Path], list[Cloud]]]:
        """Large clouds go in smaller batches, to bound the memory."""
        paths = []
        clouds = []
        points = 0
        for path, cloud in self.read(model, "Computing"):
            paths.append(path)
            clouds.append(cloud)
            points += len(cloud.points)
            if len(clouds) == batch_size or points > _POINTS_AT_ONCE:
                yield paths, clouds
                paths = []
                clouds = []
                points = 0
        if clouds:
            yield paths, clouds

    def all_rows(
        self, model: Model, compute: Compute, batch_size: int
    ) -> tuple[list[Path], np.ndarray]:
        """The same rows in one array, which is never held twice."""
        paths: list[Path] = []
        for path, row in self.rows(model, compute, batch_size):
            if not paths:
                shape = len(self.paths), *row.shape
                rows = np.empty(shape, row.dtype)
            rows[len(paths)] = row
            paths.append(path)
        return paths, rows[: len(paths)]


def _require_data(path: Path) -> None:
    require(path.exists(), f"{path}: does not exist.")
    refuse_octree_node(path)
    require(
        path.is_dir() or not is_a_models_file(path),
        f"{path}: is a model, where a point cloud belongs. If a pattern such as runs/* has "
        "matched several runs, name one.",
    )


def load_model(options: argparse.Namespace) -> Model:
    model = load(
        options.checkpoint,
        options.device,
        up_axis=options.up_axis,
        encoder=options.encoder,
        drop_strays=options.drop_strays,
        teacher=getattr(options, "teacher", False),
    )
    if getattr(options, "unit", None):
        require(model.manifest.is_for_scenes, "--unit is for models of scenes.")
    if model.manifest.is_for_scenes and options.drop_strays is False:
        warn("--no-drop_strays has no effect: it is for objects. Scenes always hide noise.")
    return model


def chosen_layers(model: Model, options: argparse.Namespace) -> LayerNumbers:
    """Those of --layers, or else the model's own."""
    if options.layers is None:
        return model.manifest.layers
    layers = choose_layers(options.layers, model.encoder)
    if model.manifest.is_for_scenes:
        require(layers is None, "--layers is for models of objects. Scenes use the last layer.")
    return layers


def feature_flags(options: argparse.Namespace) -> list[str]:
    """The flags that make different models of one checkpoint, for `Outputs.claim_model`."""
    flags = []
    if options.teacher:
        flags.append("--teacher")
    if options.layers is not None:
        flags.append(f"--layers={options.layers}")
    return flags


class Outputs:
    """The files that one command is going to write, given the files and folders that it reads.

    Without `overwrite`, it replaces only files that are empty or carry its mark.
    """

    def __init__(
        self, inputs: Iterable[str | Path | None], command: str = "", overwrite: bool = False
    ) -> None:
        self._inputs = []
        for path in inputs:
            if path is not None:
                self._inputs.append(Path(path).expanduser())
        self._command = command
        self._overwrite = overwrite
        self._claimed: set[str] = set()

    def claim(self, *paths: Path | None) -> None:
        for path in paths:
            if path is not None:
                self._claim(path, self._command, "is not this command's own unchanged output")

    def claim_model(self, path: Path, checkpoint: Path, *data: str | None) -> None:
        """Its mark says what it was made from, so that one model never replaces another."""
        require_writable(path)  # before a download
        file = locate(checkpoint).resolve()
        self._input_identities.add(_identity(file))  # which may have been given by its name
        status = file.stat()
        source = [str(file), status.st_size, status.st_mtime_ns]
        mark = json.dumps([self._command, *source, *data])
        self._claim(path, mark, "is not known to be made from the same model and data")

    def claim_scan(self, path: Path, why_not: str) -> None:
        """A classified scan takes long to make, so it gets no mark."""
        self._claim(path, "", why_not)

    def _claim(self, path: Path, mark: str, why_not: str) -> None:
        require_writable(path)
        real_path = os.path.realpath(path)
        is_free = real_path not in self._claimed
        require(is_free, f"{path}: is named for two outputs. Choose another.")
        self._claimed.add(real_path)
        if path.exists():
            is_earlier_output = _is_earlier_output(path, mark)
            is_input = _identity(path) in self._input_identities
            if not is_input and not is_earlier_output:
                is_input = self._is_in_input_folder(path)
            require(
                not is_input,
                f"{path}: is an input, and would be overwritten. Choose another output, or if it "
                "is only an earlier output, delete it first.",
            )
            require(
                is_earlier_output or self._overwrite,
                f"{path}: {why_not}, and would be overwritten. "
                "Choose another output, or add --overwrite.",
            )
        mark_when_written(path, mark)

    def _is_in_input_folder(self, path: Path) -> bool:
        """In a folder that is read as a whole, any file but a model may be a list or a table."""
        folders = [folder for folder in self._inputs if folder.is_dir()]
        if not folders or path.suffix.lower() == ".safetensors":
            return False
        for parent in [*path.resolve().parents, *_absolute(path).parents]:
            if parent.exists() and _identity(parent) in self._input_identities:
                return True
        for folder in folders:
            for file in cloud_files(folder):  # which may be links
                if file.exists() and file.samefile(path):
                    return True
        return False

    @cached_property
    def _input_identities(self) -> set[tuple[int, int]]:
        return {_identity(path) for path in self._inputs if path.exists()}


def require_suffix(path: Path, suffixes: Collection[str]) -> None:
    listed = " or ".join(sorted(suffixes))
    suffix = path.suffix.lower()
    require(suffix in suffixes, f"{path}: the output's name must end in {listed}.")


def earlier_outputs(command: str, *targets: Path | None) -> Callable[[Path], bool]:
    """A test that recognises these outputs in a folder that is both read and written to."""
    outputs = set()
    for path in targets:
        if path is None or not os.path.isfile(path):  # noqa: PTH113
            continue
        if _is_earlier_output(path, command):
            outputs.add(path.resolve())
    names = {path.name for path in outputs}

    def is_output(path: Path) -> bool:
        return path.name in names and path.resolve() in outputs

    return is_output


def _is_earlier_output(path: Path, mark: str) -> bool:
    is_empty = not path.stat().st_size
    return is_empty or has_mark(path, mark)


def _identity(path: Path) -> tuple[int, int]:
    """The same under every name that links, or letter case, give a file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _absolute(path: Path) -> Path:
    """Unlike `resolve`, this does not follow links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def mirrored(paths: list[Path], named: list[Path], folder: Path) -> dict[Path, Path]:
    """Each file's place in `folder`, which is its place in the folder that was named.

    `named` are the files and folders on the command line, in which `paths` were found. Several
    folders each get a subfolder.
    """
    roots = _outermost_folders(named)
    absolute_paths = {path: _absolute(path) for path in paths}
    root_names = _distinct_names(roots)
    places = {}
    for path, absolute in absolute_paths.items():
        root = next(parent for parent in absolute.parents if parent in root_names)
        below_root = absolute.relative_to(root)
        places[path] = folder / root_names[root] / below_root
    return places


def _outermost_folders(named: list[Path]) -> set[Path]:
    """The named folders and the named files' folders, less those that lie in another of them."""
    folders = set()
    for path in named:
        absolute = _absolute(path)
        folders.add(absolute if path.is_dir() else absolute.parent)
    return {folder for folder in folders if folders.isdisjoint(folder.parents)}


def _distinct_names(roots: set[Path]) -> dict[Path, Path]:
    """For each folder, as few of the last parts of its path as tell all of the folders apart."""
    if len(roots) == 1:
        return dict.fromkeys(roots, Path())
    for depth in range(1, 100):
        names = {}
        for root in roots:
            parts = root.parts[1:]  # without the drive
            names[root] = Path(*parts[-depth:])
        if len(set(names.values())) == len(roots):
            return names
    # They differ in their drives alone.
    for number, root in enumerate(sorted(roots), 1):
        names[root] = Path(str(number))
    return names
