"""Which columns of a table are x, y and z: by the user's word, their names or their values."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from point2vec.formats.base import DEGREES, FEET, METRES, Unit, Units
from point2vec.utils.errors import UserError, require

Columns = str | tuple[int | str, ...] | None  # as users give them

AXES = ("x", "y", "z")
REMEDY = "Say what the columns are with --columns, as in --columns id,x,y,z."
_EXAMPLES = "Name the columns in order, as in id,x,y,z, or pick three, as in 1,2,3 or x=E,y=N,z=H."
_LAYOUTS = {
    "kitti": "x,y,z,intensity",
    "nuscenes": "x,y,z,intensity,ring",
    "scanobjectnn": "x,y,z,nx,ny,nz,red,green,blue,instance,label",
}
_TYPED = re.compile(r"(.*):(u?int(?:8|16|32|64)|float(?:16|32|64))", re.IGNORECASE)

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
_UNITS = {
    **dict.fromkeys(["m", "metre", "metres", "meter", "meters"], METRES),
    **dict.fromkeys(["ft", "ftus", "foot", "feet"], FEET),
    **dict.fromkeys(["deg", "degree", "degrees"], DEGREES),
    "mm": Unit("millimetres", 0.001),
    "cm": Unit("centimetres", 0.01),
    "km": Unit("kilometres", 1000.0),
}
# Unlike "normal" or "velocity", these leave an axis a position: "field.x" and "X_coord" are x.
_QUALIFIER = re.compile(
    r"field|pose?|position|points?|vertex|location|coord(inate)?s?|cartesian|cent(re|er)"
    r"|world|global|local|map|utm|in"
)
_COMPONENT = re.compile(r"(?:points?|position|coordinates)[:_]([012])")  # ParaView's "Points:0"
_BRACKETS = re.compile(r" ?(\([^()]*\)|\[[^\[\]]*\])")

_BEYOND_ANY_MAP = 1e8  # but not beyond the seconds since 1970
_ENOUGH_TO_COUNT = 5
_ENOUGH_TO_BE_SORTED = 10  # fewer random rows could be in order by chance


@dataclass(frozen=True)
class Naming:
    """What `Columns` say: a name for each column in order, or a column for each name."""

    layout: tuple[str, ...] = ()  # "" passes over a column
    types: tuple[str, ...] = ()  # of `layout`, for raw binary
    picks: dict[str, int | str] = field(default_factory=dict)

    def rename(self, header: Sequence[str]) -> list[str]:
        """New names for a table's columns, with x, y and z once each. "" stands for no name."""
        require(
            set(self.types) <= {"float32"},
            "is not raw binary. In --columns, types are for raw binary only.",
        )
        own_axes = candidates(header)
        picks = self.picks
        if self.layout and all(len(found) == 1 for found in own_axes):
            own = [found[0] for found in own_axes]
            if own != [self.layout.index(axis) for axis in AXES]:
                # Such as x,y,z for id,x,y,z: the names can only mean the header's own columns.
                require(
                    self.layout[:3] == AXES and set(self.layout[3:]) <= set(map(bare, header)),
                    "has a header with x, y and z in other places than --columns says. "
                    "To overrule it, pick the columns, as in --columns x=1,y=0,z=2.",
                )
                picks = dict(zip(AXES, own, strict=True))
        if not picks:
            require(
                len(self.layout) <= len(header),
                f"has {len(header)} columns, but --columns names {len(self.layout)}",
            )
            chosen = dict(enumerate(self.layout))
        else:
            chosen = {_position(column, header): name for name, column in picks.items()}
            require(len(chosen) == len(picks), "has a column that --columns picks twice")
        taken = set(chosen.values())
        return [chosen.get(i, "" if bare(n) in taken else n) for i, n in enumerate(header)]


@dataclass(frozen=True)
class ReadOptions:
    """What to read from a file, as `read_cloud` describes it. Faulty `columns` are refused here."""

    columns: Columns = None
    label_column: int | str | None = None
    attributes: bool = True

    def __post_init__(self) -> None:
        _ = self.naming  # so that a slip is reported once, not for every file

    @cached_property
    def naming(self) -> Naming | None:
        return None if self.columns is None else parse_columns(self.columns)


def parse_columns(columns: str | Sequence[str | int]) -> Naming:
    """Read what a user typed, or a list of its entries."""
    typed = columns.split(",") if isinstance(columns, str) else columns
    entries = [str(entry).strip() for entry in typed]
    if len(entries) == 1 and entries[0].lower() in _LAYOUTS:
        return parse_columns(_LAYOUTS[entries[0].lower()])
    problem = f"--columns {','.join(entries)!r:.200}"

    matches = [_TYPED.fullmatch(entry) for entry in entries]
    names = [(m[1] if m else entry).lower() for m, entry in zip(matches, entries, strict=True)]
    if set(AXES) <= set(names) and not any("=" in name for name in names):
        layout = tuple("" if name == "_" else name for name in names)
        named = [name for name in layout if name]
        require(len(set(named)) == len(named), f"{problem} repeats a name. Write _ to skip one.")
        return Naming(layout, tuple(m[2].lower() if m else "float32" for m in matches))

    picks: dict[str, int | str] = {}
    for position, entry in enumerate(entries):
        name, _, column = (part.strip() for part in entry.rpartition("="))
        is_index = re.fullmatch(r"-?\d{1,9}", column)
        name = name.lower() or (AXES[position] if position < 3 else "" if is_index else column)
        require(name and column, f"{problem} does not say what {entry!r} is. {_EXAMPLES}")
        require(name not in picks, f"{problem} gives {name} twice. {_EXAMPLES}")
        picks[name] = int(column) if is_index else column
    require(set(AXES) <= set(picks), f"{problem} does not give x, y and z. {_EXAMPLES}")
    return Naming(picks=picks)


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
    raise UserError(f"{has}, but --columns needs exactly one called {column!r}. {_EXAMPLES}")


def bare(name: str) -> str:
    """A name in lower case, and without a unit in brackets."""
    return _BRACKETS.sub("", name).strip().lower()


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


def named_units(x_name: str, z_name: str) -> Units:
    """The units of two columns, as far as their names give them."""
    return Units.stated(_unit(x_name), _unit(z_name))


def _unit(name: str) -> Unit | None:
    unit = next((_UNITS[word] for word in words(name) if word in _UNITS), None)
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
    named = [word for word in words(_BRACKETS.sub("", name)) if word not in _UNITS]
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
