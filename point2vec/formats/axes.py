"""Recognises the names that programs give to the coordinates."""

import re
from collections.abc import Sequence
from functools import lru_cache

from point2vec.errors import require
from point2vec.formats.units import DEGREES, FEET, METRES, Unit, Units

AXES = ("x", "y", "z")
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
