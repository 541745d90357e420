"""Which columns of a table are x, y and z: by the user's word, their names or their values."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from point2vec.formats.attributes import BRACKETS, bare
from point2vec.formats.base import AXES, DEGREES, EXAMPLES, FEET, METRES, Naming, Unit, Units
from point2vec.utils.errors import UserError, require

REMEDY = "Say what the columns are with --columns, as in --columns id,x,y,z."

_SYNONYMS = {
    **dict.fromkeys(["easting", "east", "rechtswert"], "x"),
    **dict.fromkeys(["northing", "north", "hochwert"], "y"),
    **dict.fromkeys(["elevation", "elev", "höhe", "hoehe"], "z"),
}
# These yield to the words above, since a table may have them beside its coordinates.
_WEAK_SYNONYMS = {
    **dict.fromkeys(["longitude", "long", "lon", "lng"], "x"),
    **dict.fromkeys(["latitude", "lat"], "y"),
    **dict.fromkeys(["height", "altitude", "alt", "up"], "z"),
}
_INITIALS = {"e": "x", "n": "y", "h": "z", "u": "z"}  # surveyors'; only E and N together count
_AXIS_WORDS = {**dict(zip(AXES, AXES, strict=True)), **_SYNONYMS, **_WEAK_SYNONYMS}
_METRE = ["metre", "metres", "meter", "meters"]


def _metric_unit(prefix: str, metres: float, symbols: list[str]) -> dict[str, Unit]:
    """A multiple of the metre, under each of its spellings."""
    unit = Unit(f"{prefix}metres", metres)
    full_names = [prefix + word for word in _METRE]
    return dict.fromkeys(symbols + full_names, unit)


_UNITS = {
    **dict.fromkeys(["m", *_METRE], METRES),
    **dict.fromkeys(["ft", "ftus", "usft", "foot", "feet"], FEET),
    **dict.fromkeys(["deg", "degree", "degrees"], DEGREES),
    **dict.fromkeys(["inch", "inches"], Unit("inches", 0.0254)),
    **dict.fromkeys(["yd", "yard", "yards"], Unit("yards", 0.9144)),
    **_metric_unit("nano", 1e-9, ["nm"]),
    **_metric_unit("micro", 1e-6, ["um", "\u00b5m", "\u03bcm", "micron", "microns"]),
    **_metric_unit("milli", 1e-3, ["mm"]),
    **_metric_unit("centi", 1e-2, ["cm"]),
    **_metric_unit("deci", 0.1, ["dm"]),
    **_metric_unit("kilo", 1e3, ["km"]),
}
# Unlike "normal" or "velocity", these leave an axis a position: "field.x" and "X_coord" are x.
_QUALIFIER = re.compile(
    r"field|pose?|position|points?|vertex|location|coord(inate)?s?|cartesian|cent(re|er)"
    r"|world|global|local|map|utm|in"
)
_COMPONENT = re.compile(r"(?:points?|position|coordinates)[:_]([012])")  # ParaView's "Points:0"

_BEYOND_ANY_MAP = 1e8  # larger than any coordinate, but smaller than the seconds since 1970
_TOP_ROWS = 200
_ENOUGH_TO_COUNT = 5
_ENOUGH_TO_BE_SORTED = 10  # fewer random rows could be in order by chance


class _Claim(NamedTuple):
    """The axis that a column's name stands for. Of several claims, the least doubtful wins."""

    axis: str
    doubt: int


def rename(header: Sequence[str], naming: Naming) -> list[str]:
    """New names for a table's columns, with x, y and z once each. "" stands for no name."""
    chosen = _chosen_names(header, naming)
    taken = set(chosen.values())
    names = []
    for index, name in enumerate(header):
        if index in chosen:
            names.append(chosen[index])
        elif bare(name) in taken:
            names.append("")
        else:
            names.append(name)
    return names


def _chosen_names(header: Sequence[str], naming: Naming) -> dict[int, str]:
    """The names that --columns gives, by the index of their column."""
    layout, types, picks = naming
    if set(types) - {"float32"}:
        raise UserError("is not raw binary. In --columns, types are for raw binary only.")
    header_axes = []
    for columns in candidates(header):
        if len(columns) == 1:
            header_axes.append(columns[0])
    if layout and len(header_axes) == 3:
        layout_axes = [layout.index(axis) for axis in AXES]
        if header_axes != layout_axes:
            # Such as x,y,z for id,x,y,z: the names can only mean the header's own columns.
            header_names = {bare(name) for name in header}
            require(
                layout[:3] == AXES and header_names.issuperset(layout[3:]),
                "has a header with x, y and z in other places than --columns says. "
                "To overrule it, pick the columns, as in --columns x=1,y=0,z=2.",
            )
            picks = dict(zip(AXES, header_axes, strict=True))
    if picks:
        chosen = {}
        for name, column in picks.items():
            index = _position(column, header)
            chosen[index] = name
        require(len(chosen) == len(picks), "has a column that --columns picks twice")
        return chosen
    width = len(header)
    if len(layout) > width:
        raise UserError(f"has {width} columns, but --columns names {len(layout)}")
    return dict(enumerate(layout))


def number_unnamed(names: Sequence[str]) -> list[str]:
    """Call each column that has no name by its index, as in column_4."""
    numbered = list(names)
    for index, name in enumerate(names):
        if not name:
            numbered[index] = f"column_{index}"
    return numbered


def _position(column: int | str, header: Sequence[str]) -> int:
    width = len(header)
    if isinstance(column, int):
        require(
            -width <= column < width,
            f"has {width} columns, counted from 0, but --columns picks column {column}",
        )
        return column % width
    for simplify in (str.lower, bare):
        names = [simplify(name) for name in header]
        wanted = simplify(column)
        if names.count(wanted) == 1:
            return names.index(wanted)
    problem = "has no header"
    if any(header):
        problem = f"has the columns {', '.join(header):.200}"
    raise UserError(f"{problem}, but --columns needs exactly one called {column!r}. {EXAMPLES}")


def words(name: str) -> list[str]:
    """The words of a name in lower case: "posX_m" has pos, x and m."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def hinted_axis(name: str) -> str | None:
    """The axis that a name mentions, whatever else it says."""
    for word in words(name):
        if word in _AXIS_WORDS:
            return _AXIS_WORDS[word]
    return None


def candidates(names: Sequence[str]) -> list[list[int]]:
    """For each axis, the columns whose names say most plainly that they hold it."""
    claims = _claims(names)
    columns_by_axis = []
    for axis in AXES:
        doubts = {}
        for index, claim in claims.items():
            if claim.axis == axis:
                doubts[index] = claim.doubt
        least_doubt = min(doubts.values(), default=0)
        columns = []
        for index, doubt in doubts.items():
            if doubt == least_doubt:
                columns.append(index)
        columns_by_axis.append(sorted(columns))
    return columns_by_axis


def _claims(names: Sequence[str]) -> dict[int, _Claim]:
    """The claim of each column that has one, by its index."""
    claims = {}
    for index, name in enumerate(names):
        claim = _claim(name)
        if claim:
            claims[index] = claim
    if any(claim.axis != "z" for claim in claims.values()):
        return claims

    # No name stands for x or y, but surveyors may have written E and N.
    axes_by_initial = [_INITIALS.get(bare(name)) for name in names]
    if "x" in axes_by_initial and "y" in axes_by_initial:
        for index, axis in enumerate(axes_by_initial):
            if axis:
                claims[index] = _Claim(axis, doubt=9)
    return claims


def find_axes(names: Sequence[str]) -> list[int] | None:
    """The columns of x, y and z, or None unless the names have all three."""
    columns_by_axis = candidates(names)
    if not all(columns_by_axis):
        return None
    axes = []
    for axis, columns in zip(AXES, columns_by_axis, strict=True):
        if len(columns) > 1:
            listed = " and ".join(names[index] for index in columns)
            raise UserError(
                f"is ambiguous: it names {axis} more than once ({listed:.100}). {REMEDY}"
            )
        axes.append(columns[0])
    return axes


def named_units(names: Sequence[str]) -> Units:
    """The units of the columns of x, y and z, as far as their names give them."""
    x, y, z = map(_unit, names)
    if x and y:
        require(x == y, "has x and y in two units. Convert one of them.")
    return Units.stated(x or y, z)


def _unit(name: str) -> Unit | None:
    # A last word "in" means inches, unlike the one in "x in mm".
    spelled_out = re.sub(r"(?i)(?<=[\W_])in\W*$", "inch", name)
    for word in words(spelled_out):
        if word in _UNITS:
            return _UNITS[word]
    is_longitude = _WEAK_SYNONYMS.get(bare(name)) == "x"
    return DEGREES if is_longitude else None


@lru_cache(maxsize=1024)  # the files of a folder share their names
def _claim(name: str) -> _Claim | None:
    plain = bare(name)
    if plain in AXES:
        return _Claim(plain, doubt=0)
    component = _COMPONENT.fullmatch(plain)
    if component:
        index = int(component[1])
        return _Claim(AXES[index], doubt=1)
    if plain in ("px", "py", "pz"):
        return _Claim(plain[1], doubt=4)

    without_brackets = BRACKETS.sub("", name)
    name_words = [word for word in words(without_brackets) if word not in _UNITS]
    key_words = [word for word in name_words if not _QUALIFIER.fullmatch(word)]
    if len(key_words) != 1 or key_words[0] not in _AXIS_WORDS:
        return None
    word = key_words[0]
    if word in _WEAK_SYNONYMS:
        doubt = 5
    elif word in _SYNONYMS:
        doubt = 2
    else:
        doubt = 1
    if len(name_words) > 1:  # it has a qualifier too
        doubt += 2
    return _Claim(_AXIS_WORDS[word], doubt)


def check_one_point_a_row(rows: int, columns: int) -> None:
    """Points may have a few more values than x, y and z; a wider table is something else."""
    max_columns = min(max(rows, 12), 64)
    require(
        columns <= max_columns,
        f"has {rows} rows of {columns} values, but a row must be one point. Is it transposed? "
        "If it is not, name its columns with --columns.",
    )


def check_first_is_x(first_three: np.ndarray, fourth: np.ndarray, width: int) -> None:
    """Refuse a table that may as well be `id x y z` or `time x y z`.

    `first_three` is (N, 3), and `fourth` has some or all values of the next of `width` columns.
    """
    # The top rows clear most tables. Doubt needs all rows, since a grid's first line also rises.
    top = first_three[:_ENOUGH_TO_BE_SORTED, 0].tolist()
    top = [value for value in top if math.isfinite(value)]
    fractional = [value for value in top if value % 1]
    is_measured = any(abs(value) < _BEYOND_ANY_MAP for value in fractional)
    ascending = sorted(top)
    is_sorted = top in (ascending, ascending[::-1])
    if is_measured and not is_sorted:
        return
    top_role = _other_role(first_three[:_TOP_ROWS], fourth[:_TOP_ROWS], width)
    if top_role is None and len(top) >= _ENOUGH_TO_BE_SORTED:
        return
    role = _other_role(first_three, fourth, width)
    if role is not None:
        raise UserError(f"is ambiguous: its first column seems to {role}. {REMEDY}")


def _other_role(first_three: np.ndarray, fourth: np.ndarray, width: int) -> str | None:
    """What the first column seems to do if it is not x, in the words of the error message."""
    is_finite = np.isfinite(first_three).all(axis=1)
    first, second, third = first_three[is_finite].T
    fourth = fourth[np.isfinite(fourth)].astype(np.float64)
    if not len(first) or not len(fourth):
        return None
    largest_second = np.abs(second).max()
    largest_coordinate = max(_BEYOND_ANY_MAP, 30 * largest_second)
    if np.abs(first).min() > largest_coordinate:
        return "hold times"
    if len(first) < _ENOUGH_TO_COUNT:
        return None

    total_change = first[-1] - first[0]
    direction = np.sign(total_change)
    steps = np.diff(first) * direction
    if _is_whole(first):
        are_measured = [_is_measured(column) for column in (second, third, fourth)]
        never_repeats = steps.min() > 0
        counts_by_one = steps.max() == 1
        precedes_measurement = any(are_measured[:2])
        if never_repeats and (counts_by_one or precedes_measurement):
            return "number the rows"
        if all(are_measured) and np.ptp(first):
            return "number the rows"

    is_sorted = steps.min() >= 0 and steps.any()
    if not is_sorted or len(first) < _ENOUGH_TO_BE_SORTED:
        return None
    # Clouds are sorted by x too, but then x does not tick like a clock, and what follows z is
    # a colour, a normal or an intensity.
    if _ticks_like_a_clock(steps) or not _could_be_attribute(fourth, width):
        return "hold times"
    return None


def _ticks_like_a_clock(steps: np.ndarray) -> bool:
    period = np.median(steps)
    is_regular = np.abs(steps - period) < period / 4
    return bool(is_regular.mean() > 0.9)


def _could_be_attribute(values: np.ndarray, width: int) -> bool:
    if _is_whole(values):
        return True
    lowest = -1.01 if width >= 6 else 0  # only a normal is negative
    return bool(lowest <= values.min() and values.max() <= 1.01)


def _is_measured(values: np.ndarray) -> bool:
    """Whether the values vary, and have fractions."""
    return not _is_whole(values) and bool(np.ptp(values))


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == np.round(values)).all())
