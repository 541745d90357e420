"""Which columns of a table are x, y and z: by the user's word, their names or their values."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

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
_INITIALS = {"e": "x", "n": "y", "h": "z", "u": "z"}  # surveyors'; only as a set do they say so
_AXIS_WORDS = {**dict(zip(AXES, AXES, strict=True)), **_SYNONYMS, **_WEAK_SYNONYMS}
_METRE = ["metre", "metres", "meter", "meters"]
_UNITS = {
    **dict.fromkeys(["m", *_METRE], METRES),
    **dict.fromkeys(["ft", "ftus", "usft", "foot", "feet"], FEET),
    **dict.fromkeys(["deg", "degree", "degrees"], DEGREES),
    **dict.fromkeys(["inch", "inches"], Unit("inches", 0.0254)),
    **dict.fromkeys(["yd", "yard", "yards"], Unit("yards", 0.9144)),
    **{
        name: Unit(f"{prefix}metres", metres)
        for prefix, symbols, metres in [
            ("nano", ["nm"], 1e-9),
            ("micro", ["um", "\u00b5m", "\u03bcm", "micron", "microns"], 1e-6),
            ("milli", ["mm"], 1e-3),
            ("centi", ["cm"], 1e-2),
            ("deci", ["dm"], 0.1),
            ("kilo", ["km"], 1e3),
        ]
        for name in symbols + [prefix + word for word in _METRE]
    },
}
# Unlike "normal" or "velocity", these leave an axis a position: "field.x" and "X_coord" are x.
_QUALIFIER = re.compile(
    r"field|pose?|position|points?|vertex|location|coord(inate)?s?|cartesian|cent(re|er)"
    r"|world|global|local|map|utm|in"
)
_COMPONENT = re.compile(r"(?:points?|position|coordinates)[:_]([012])")  # ParaView's "Points:0"

_BEYOND_ANY_MAP = 1e8  # but not beyond the seconds since 1970
_ENOUGH_TO_COUNT = 5
_ENOUGH_TO_BE_SORTED = 10  # fewer random rows could be in order by chance


def rename(header: Sequence[str], naming: Naming) -> list[str]:
    """New names for a table's columns, with x, y and z once each. "" stands for no name."""
    layout, types, picks = naming
    if set(types) - {"float32"}:
        raise UserError("is not raw binary. In --columns, types are for raw binary only.")
    own = [found[0] for found in candidates(header) if len(found) == 1]
    if layout and len(own) == 3 and own != [layout.index(axis) for axis in AXES]:
        # Such as x,y,z for id,x,y,z: the names can only mean the header's own columns.
        require(
            layout[:3] == AXES and set(layout[3:]) <= set(map(bare, header)),
            "has a header with x, y and z in other places than --columns says. "
            "To overrule it, pick the columns, as in --columns x=1,y=0,z=2.",
        )
        picks = dict(zip(AXES, own, strict=True))
    if picks:
        chosen = {_position(column, header): name for name, column in picks.items()}
        require(len(chosen) == len(picks), "has a column that --columns picks twice")
    else:
        chosen, width = dict(enumerate(layout)), len(header)
        require(len(chosen) <= width, f"has {width} columns, but --columns names {len(chosen)}")
    taken = set(chosen.values())
    return [chosen.get(i, "" if bare(n) in taken else n) for i, n in enumerate(header)]


def _position(column: int | str, header: Sequence[str]) -> int:
    width = len(header)
    if isinstance(column, int):
        require(
            -width <= column < width,
            f"has {width} columns, counted from 0, but --columns picks column {column}",
        )
        return column % width
    for simplified in (str.lower, bare):
        found = [i for i, name in enumerate(header) if simplified(name) == simplified(column)]
        if len(found) == 1:
            return found[0]
    has = f"has the columns {', '.join(header):.200}" if any(header) else "has no header"
    raise UserError(f"{has}, but --columns needs exactly one called {column!r}. {EXAMPLES}")


def words(name: str) -> list[str]:
    """Those of "posX_m" are pos, x and m."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def hinted_axis(name: str) -> str | None:
    """The axis that a name mentions, whatever else it says."""
    return next((_AXIS_WORDS[word] for word in words(name) if word in _AXIS_WORDS), None)


def candidates(names: Sequence[str]) -> list[list[int]]:
    """For each axis, the columns whose names say most plainly that they hold it."""
    claims = [_claim(name) for name in names]
    if not any(claim and claim[0] != "z" for claim in claims):
        initials = [_INITIALS.get(bare(name)) for name in names if name]
        if "x" in initials and "y" in initials:
            pairs = zip(claims, map(_INITIALS.get, map(bare, names)), strict=True)
            claims = [(axis, 9) if axis else claim for claim, axis in pairs]
    found = []
    for axis in AXES:
        doubts = {i: claim[1] for i, claim in enumerate(claims) if claim and claim[0] == axis}
        least = min(doubts.values(), default=0)
        found.append([i for i, doubt in doubts.items() if doubt == least])
    return found


def find_axes(names: Sequence[str]) -> list[int] | None:
    """The columns of x, y and z, or None unless the names have all three."""
    found = candidates(names)
    if not all(found):
        return None
    for axis, columns in zip(AXES, found, strict=True):
        rivals = " and ".join(names[i] for i in columns)
        require(
            len(columns) == 1,
            f"is ambiguous: it names {axis} more than once ({rivals:.100}). {REMEDY}",
        )
    return [columns[0] for columns in found]


def named_units(names: Sequence[str]) -> Units:
    """The units of the columns of x, y and z, as far as their names give them."""
    x, y, z = map(_unit, names)
    require(not (x and y) or x == y, "has x and y in two units. Convert one of them.")
    return Units.stated(x or y, z)


def _unit(name: str) -> Unit | None:
    named = words(re.sub(r"(?i)(?<=[\W_])in\W*$", "inch", name))  # unlike in "x in mm"
    unit = next((_UNITS[word] for word in named if word in _UNITS), None)
    return unit or (DEGREES if _WEAK_SYNONYMS.get(bare(name)) == "x" else None)


@lru_cache(maxsize=1024)  # the files of a folder share their names
def _claim(name: str) -> tuple[str, int] | None:
    """The axis that a name stands for, and how much doubt it leaves."""
    if (plain := bare(name)) in AXES:
        return plain, 0
    if component := _COMPONENT.fullmatch(plain):
        return AXES[int(component[1])], 1
    if plain in ("px", "py", "pz"):
        return plain[1], 4
    named = [word for word in words(BRACKETS.sub("", name)) if word not in _UNITS]
    rest = [word for word in named if not _QUALIFIER.fullmatch(word)]
    if len(rest) != 1 or rest[0] not in _AXIS_WORDS:
        return None
    doubt = 5 if rest[0] in _WEAK_SYNONYMS else 2 if rest[0] in _SYNONYMS else 1
    return _AXIS_WORDS[rest[0]], doubt + 2 * (len(named) > 1)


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
    top = [*filter(math.isfinite, first_three[:_ENOUGH_TO_BE_SORTED, 0].tolist())]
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
