"""Many files that are read one after another, with all bad ones reported together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from point2vec.cloud import Cloud
from point2vec.datasets.layouts.listing import cloud_files, cloud_files_of_each
from point2vec.errors import UserError, require, warn
from point2vec.formats import ReadOptions, read_cloud
from point2vec.inference.model import Model
from point2vec.progress import progress

T = TypeVar("T")
_POINTS_AT_ONCE = 2_000_000

Compute = Callable[[list[Cloud], int], np.ndarray]  # such as `Model.embed`


@dataclass(frozen=True)
class CloudFiles:
    paths: list[Path]
    columns: str | None = None
    skip_bad: bool = False
    attributes: bool = False  # whether to read them too
    others: int = 0  # good files that belong with these, and need no reading

    @classmethod
    def find(
        cls,
        given: Sequence[Path],
        columns: str | None = None,
        skip_bad: bool = False,
        is_output: Callable[[Path], bool] = lambda path: False,
    ) -> Self:
        """The given files, and those in the given folders that are not an earlier output."""
        ReadOptions(columns)  # so that a slip is reported once, not for every file
        for path in given:
            require(path.exists(), f"{path}: does not exist.")
        below = cloud_files_of_each([path for path in given if path.is_dir()])
        paths = []
        for path in given:
            if path.is_dir():
                found = [file for file in below.pop(path, []) if not is_output(file)]
                require(found or cloud_files(path), f"{path}: holds no point cloud files.")
                paths += found
            else:
                paths.append(path)
        require(paths, f"{given[0]}: holds no point cloud files, apart from earlier outputs.")
        return cls(paths, columns, skip_bad)

    def for_model(self, model: Model) -> Self:
        return replace(self, attributes=bool(model.manifest.preprocessing.channels))

    def read(self, doing: str) -> Iterator[tuple[Path, Cloud]]:
        return self.each(
            partial(read_cloud, columns=self.columns, attributes=self.attributes), doing
        )

    def each(
        self, work: Callable[[Path], T], doing: str, despite_problems: bool = False
    ) -> Iterator[tuple[Path, T]]:
        """What `work` gives for each file that it does not refuse."""
        problems = []
        for path in progress(self.paths, doing):
            try:
                result = work(path)
            except UserError as error:
                problems.append(str(error))
                continue
            if (
                self.skip_bad or despite_problems or not problems
            ):  # otherwise only look for further problems
                yield path, result
        if len(self.paths) + self.others == len(problems) == 1:
            raise UserError(problems[0])
        if problems:
            listing = f"{len(problems)} bad file(s):\n  " + "\n  ".join(problems)
            require(len(problems) < len(self.paths) + self.others, listing)
            require(self.skip_bad, f"{listing}\nFix them, or leave them out with --skip_bad_files.")
            warn(f"Left out {listing}")

    def compute_each(self, compute: Compute, batch_size: int) -> Iterator[tuple[Path, np.ndarray]]:
        """One row for each readable file."""
        for batch in self._batches(batch_size):
            paths, clouds = zip(*batch, strict=True)
            yield from zip(paths, compute(list(clouds), batch_size), strict=True)

    def compute_all(self, compute: Compute, batch_size: int) -> tuple[list[Path], np.ndarray]:
        """The same rows in one array, which is never held twice."""
        paths: list[Path] = []
        for path, row in self.compute_each(compute, batch_size):
            if not paths:
                rows = np.empty((len(self.paths), *row.shape), row.dtype)
            rows[len(paths)] = row
            paths.append(path)
        return paths, rows[: len(paths)]

    def _batches(self, size: int) -> Iterator[list[tuple[Path, Cloud]]]:
        """Large clouds go in smaller batches, to bound the memory."""
        batch, points = [], 0
        for path, cloud in self.read("Computing"):
            batch.append((path, cloud))
            points += len(cloud.points)
            if len(batch) == size or points > _POINTS_AT_ONCE:
                yield batch
                batch, points = [], 0
        if batch:
            yield batch


def by_file_row(values: np.ndarray, cloud: Cloud, filler: float) -> np.ndarray:
    """Line values for the points up with the file, which may have had non-finite rows too."""
    if cloud.finite is None:
        return values
    aligned = np.full((len(cloud.finite), *values.shape[1:]), filler, values.dtype)
    aligned[cloud.finite] = values
    return aligned
