"""Whether the first three columns of a table without names can be taken for x, y and z."""

import math

import numpy as np

from point2vec.errors import require
from point2vec.formats.axes import REMEDY

_BEYOND_ANY_MAP = 1e8  # but not beyond the seconds since 1970
_ENOUGH_TO_COUNT = 5
_ENOUGH_TO_BE_SORTED = 10  # fewer random rows could be in order by chance


def check_one_point_a_row(rows: int, columns: int) -> None:
    """Points may have a few more values than x, y and z; a wider table is something else."""
    require(
        columns <= min(max(rows, 12), 64),
        f"has {rows} rows of {columns} values, but a row must be one point. Is it transposed? "
        "If it is not, name its columns with --columns.",
    )


def check_first_is_x(first_three: np.ndarray, fourth: np.ndarray, width: int) -> None:
    """Refuse a table that may as well be `id x y z` or `time x y z`.

    `first_three` is (N, 3), and `fourth` has some or all values of the next of `width` columns.
    """
    # The top rows clear most tables. Doubt needs all rows, since a grid's first line also rises.
    top = [
        value for value in first_three[:_ENOUGH_TO_BE_SORTED, 0].tolist() if math.isfinite(value)
    ]
    is_measured = any(value % 1 and abs(value) < _BEYOND_ANY_MAP for value in top)
    if is_measured and sorted(top) not in (top, top[::-1]):
        return
    if _other_role(first_three[:200], fourth[:200], width) or len(top) < _ENOUGH_TO_BE_SORTED:
        role = _other_role(first_three, fourth, width)
        require(not role, f"is ambiguous: its first column seems to {role}. {REMEDY}")


def _other_role(first_three: np.ndarray, fourth: np.ndarray, width: int) -> str | None:
    first, second, third = first_three[np.isfinite(first_three).all(axis=1)].T
    fourth = fourth[np.isfinite(fourth)].astype(np.float64)
    if not len(first) or not len(fourth):
        return None
    if np.abs(first).min() > max(_BEYOND_ANY_MAP, 30 * np.abs(second).max()):
        return "hold times"
    if len(first) < _ENOUGH_TO_COUNT:
        return None
    steps = np.diff(first) * np.sign(first[-1] - first[0])
    is_sorted = steps.min() >= 0 and steps.any()
    if _is_whole(first):
        fractions = [not _is_whole(column) and np.ptp(column) for column in (second, third, fourth)]
        counts_up = is_sorted and steps.min() > 0 and (steps.max() == 1 or any(fractions[:2]))
        if counts_up or (all(fractions) and np.ptp(first)):
            return "number the rows"
    if is_sorted and len(first) >= _ENOUGH_TO_BE_SORTED:
        # Clouds are sorted by x too, but then x does not tick like a clock, and what follows z is
        # a colour, a normal or an intensity.
        ticks = np.mean(np.abs(steps - np.median(steps)) < np.median(steps) / 4) > 0.9
        lowest = -1.01 if width >= 6 else 0  # only a normal is negative
        is_attribute = _is_whole(fourth) or lowest <= fourth.min() <= fourth.max() <= 1.01
        if ticks or not is_attribute:
            return "hold times"
    return None


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())
