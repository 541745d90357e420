"""Reads many files for a command, and reports all bad ones together."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.errors import UserError, require, warn
from point2vec.formats import read_cloud
from point2vec.progress import progress

_POINTS_AT_ONCE = 2_000_000


def read_each(files: list[Path], skip_bad: bool, doing: str) -> Iterator[tuple[Path, Cloud]]:
    problems = []
    for path in progress(files, doing):
        try:
            cloud = read_cloud(path)
        except UserError as error:
            problems.append(str(error))
            continue
        if skip_bad or not problems:  # otherwise only look for further problems
            yield path, cloud
    if len(files) == len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        listing = f"{len(problems)} bad file(s):\n  " + "\n  ".join(problems)
        require(len(problems) < len(files), listing)
        require(skip_bad, f"{listing}\nFix them, or leave them out with --skip_bad_files.")
        warn(f"Left out {listing}")


def compute_for_files(
    compute: Callable[[list[np.ndarray], int], np.ndarray],
    files: list[Path],
    skip_bad: bool,
    batch_size: int,
) -> tuple[list[Path], np.ndarray]:
    """One row for each readable file. Large clouds go in smaller batches, to bound the memory."""
    paths, rows = [], []
    waiting: list[np.ndarray] = []
    for path, cloud in read_each(files, skip_bad, "Computing"):
        paths.append(path)
        waiting.append(cloud.points)
        if len(waiting) == batch_size or sum(map(len, waiting)) > _POINTS_AT_ONCE:
            rows.append(compute(waiting, batch_size))
            waiting = []
    if waiting:
        rows.append(compute(waiting, batch_size))
    return paths, np.concatenate(rows)


def by_file_row(values: np.ndarray, cloud: Cloud, filler: float) -> np.ndarray:
    """Line values for the points up with the file, which may have had non-finite rows too."""
    if cloud.finite is None:
        return values
    aligned = np.full((len(cloud.finite), *values.shape[1:]), filler, values.dtype)
    aligned[cloud.finite] = values
    return aligned
