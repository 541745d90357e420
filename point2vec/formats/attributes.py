"""Gives the fields of every format one spelling and one range."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from point2vec.formats.base import Fields

Value = TypeVar("Value")

# Each alternative lists the fields that make up an attribute, spelled as `letters_of` does.
_COLORS = [
    "red green blue", "r g b", "rf gf bf", "diffusered diffusegreen diffuseblue",
    "colorred colorgreen colorblue", "colorr colorg colorb", "rgb0 rgb1 rgb2", "rgba0 rgba1 rgba2",
    "color0 color1 color2", "colors0 colors1 colors2",
    "color", "colors", "colour", "colours", "rgb", "rgba",
]  # fmt: skip
_NORMALS = [
    "nx ny nz", "normalx normaly normalz", "normal0 normal1 normal2", "normals0 normals1 normals2",
    "normal", "normals",
]  # fmt: skip
_INTENSITIES = ["intensity", "intensities", "reflectance", "remission", "i"]
_RETURNS = ["returnnumber numberofreturns", "returnnum numreturns", "returns"]
CLASS_FIELDS = ["classification", "class"]
BRACKETS = re.compile(r" ?(\([^()]*\)|\[[^\[\]]*\])")
_PREFIX = re.compile(r"^(scalar_|field\.)")  # CloudCompare's, and that of ROS
_SPLAT_COLORS = ["fdc0 fdc1 fdc2"]
_TYPE_RANGES = {"uint8": (0, 255), "uint16": (0, 65535)}
_SPLAT_BASIS = 0.5 / np.pi**0.5  # the spherical harmonic of degree 0


def bare(name: str) -> str:
    """A name in lower case, and without a unit in brackets."""
    return BRACKETS.sub("", name).strip().lower()


def named_fields(pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """Fields under lower-case names without spaces. A name that repeats gets _2, _3 and so on."""
    fields: dict[str, Value] = {}
    repeats: Counter[str] = Counter()
    for spelling, values in pairs:
        stem = _snake_case(spelling)
        if not stem.strip("_"):
            continue  # padding
        name = stem
        while name in fields:
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem] + 1}"
        fields[name] = values
    return fields


def _snake_case(spelling: str) -> str:
    words = bare(spelling).split()
    return "_".join(words)


def field_name(spelling: str) -> str:
    """What `standardize` calls a field that a file, or a user, spells like this."""
    return _PREFIX.sub("", _snake_case(spelling))


def standardize(fields: Fields, verbatim: bool = False) -> Fields:
    """The attributes of a `Cloud`, from the fields of a file. `verbatim` rescales none."""
    if not fields:
        return {}
    renamed = []
    for name, values in fields.items():
        renamed.append((field_name(name), values))
    remaining = named_fields(renamed)
    standard = {
        "color": _take_color(remaining, verbatim),
        "normal": _take_normal(remaining, verbatim),
        "intensity": _take_intensity(remaining, verbatim),
        "returns": _take_returns(remaining, verbatim),
        "classification": _take_classification(remaining),
    }
    attributes = []
    for name, attribute in standard.items():
        if attribute is not None:
            attributes.append((name, attribute))
    for name, values in remaining.items():
        if name in standard:  # it has another shape, or repeats an attribute
            name = f"raw_{name}"
        attributes.append((name, _as_native_array(values)))
    return named_fields(attributes)


def _take_color(fields: Fields, verbatim: bool) -> np.ndarray | None:
    color = _take(fields, _COLORS, widths=(3, 4))
    if verbatim:
        return color
    if color is None:
        return _take_splat_color(fields)
    limits = None  # LAS has 16 bits a channel, but many programs fill in 8-bit values
    if color.dtype == np.uint8:
        limits = (0, 255)
    return to_unit_range(color[:, :3], limits)


def _take_splat_color(fields: Fields) -> np.ndarray | None:
    """Gaussian splats keep their colour as coefficients of spherical harmonics."""
    harmonics = _take(fields, _SPLAT_COLORS, widths=(3,))
    if harmonics is None:
        return None
    color = 0.5 + _SPLAT_BASIS * harmonics
    color = color.clip(0, 1)
    return color.astype(np.float32)


def _take_normal(fields: Fields, verbatim: bool) -> np.ndarray | None:
    normal = _take(fields, _NORMALS, widths=(3,))
    if normal is None or verbatim:
        return normal
    return normal.astype(np.float32)


def _take_intensity(fields: Fields, verbatim: bool) -> np.ndarray | None:
    table = _take(fields, _INTENSITIES, widths=(1,))
    if table is None:
        return None
    intensity = table[:, 0]
    if verbatim:
        return intensity
    limits = _TYPE_RANGES.get(intensity.dtype.name)
    return to_unit_range(intensity, limits)


def _take_returns(fields: Fields, verbatim: bool) -> np.ndarray | None:
    returns = _take(fields, _RETURNS, widths=(2,))
    if returns is None or verbatim:
        return returns
    returns = np.nan_to_num(returns).clip(0, 255)
    return returns.astype(np.uint8)


def _take_classification(fields: Fields) -> np.ndarray | None:
    table = _take(fields, CLASS_FIELDS, widths=(1,))
    if table is None:
        return None
    classes = np.nan_to_num(table[:, 0], nan=-1)
    integers = classes.astype(np.int32)
    if (integers == classes).all():
        return integers
    return classes


def to_unit_range(values: np.ndarray, limits: tuple[float, float] | None) -> np.ndarray:
    """Float32 from 0 to 1. Without `limits`, the range is the first common one that fits."""
    low, high = limits or _guess_range(values)
    scaled = values.astype(np.float32)
    scaled -= low
    scaled /= high - low
    return scaled.clip(0, 1, out=scaled)


def _guess_range(values: np.ndarray) -> tuple[float, float]:
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    if not values.size:
        return 0, 1
    low = float(values.min())
    high = float(values.max())
    if low > -0.1 and high < 1.5:  # filters and rounding overshoot a little
        return 0, 1
    if low >= 0 and high <= 255:
        return 0, 255
    if low >= 0 and high <= 65535:
        return 0, 65535
    fits_12_bits = low >= -2048 and high <= 2047
    if fits_12_bits and (values == np.round(values)).all():
        return -2048, 2047  # Leica's intensities
    if high == low:
        return low, low + 1
    return low, high


def _take(fields: Fields, alternatives: list[str], widths: tuple[int, ...]) -> np.ndarray | None:
    """Remove the first alternative that `fields` has in a fitting width. Return it as (N, w)."""
    name_by_key = {letters_of(name): name for name in reversed(fields)}
    for alternative in alternatives:
        keys = alternative.split()
        if not all(key in name_by_key for key in keys):
            continue
        names = [name_by_key[key] for key in keys]
        columns = [fields[name] for name in names]
        if any(column.ndim > 2 for column in columns):
            continue
        table = np.column_stack(columns)
        is_packed = alternative in ("rgb", "rgba") and table.shape[1] == 1
        if is_packed:
            table = _unpack_colors(table)
        if table.shape[1] in widths:
            for name in names:
                del fields[name]
            return table
    return None


def _unpack_colors(packed: np.ndarray) -> np.ndarray:
    """PCL and ROS keep 0xAARRGGBB in one number, and often in the bits of a float32."""
    is_float = packed.dtype.kind == "f"
    if is_float and (packed.itemsize == 4 or (packed % 1 > 0).any()):
        bits = packed.astype(np.float32).view(np.uint32)
    else:
        bits = packed.astype(np.int64)
    shifts = np.array([16, 8, 0], np.uint8)
    return (bits >> shifts).astype(np.uint8)


def letters_of(name: str) -> str:
    """Only the letters and digits of a name, in lower case."""
    return re.sub(r"[\W_]", "", name.casefold())


def _as_native_array(values: np.ndarray) -> np.ndarray:
    """Contiguous, writeable and in the machine's byte order, as torch needs it."""
    native_type = values.dtype.newbyteorder("=")
    return np.require(values, native_type, ["C", "W"])
