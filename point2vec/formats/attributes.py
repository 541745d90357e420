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
_CLASSES = ["classification", "class"]
BRACKETS = re.compile(r" ?(\([^()]*\)|\[[^\[\]]*\])")
_PREFIX = re.compile(r"^(scalar_|field\.)")  # CloudCompare's, and that of ROS
_STANDARD_NAMES = ("color", "normal", "intensity", "returns", "classification")
_TYPE_RANGES = {"uint8": (0, 255), "uint16": (0, 65535)}
_SPLAT_BASIS = 0.5 / np.pi**0.5  # the spherical harmonic of degree 0


def bare(name: str) -> str:
    """A name in lower case, and without a unit in brackets."""
    return BRACKETS.sub("", name).strip().lower()


def named_fields(pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """Fields under lower-case names without spaces. A name that repeats gets _2, _3 and so on."""
    fields: dict[str, Value] = {}
    repeats: Counter[str] = Counter()
    for given, values in pairs:
        name = stem = "_".join(bare(given).split())
        while name in fields:
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem] + 1}"
        if stem.strip("_"):
            fields[name] = values
    return fields


def field_name(given: str) -> str:
    """What `standardize` calls a field that a file, or a user, spells like this."""
    return _PREFIX.sub("", "_".join(bare(given).split()))


def standardize(fields: Fields, verbatim: bool = False) -> Fields:
    """The attributes of a `Cloud`, from the fields of a file. `verbatim` rescales none."""
    if not fields:
        return {}
    rest = named_fields((field_name(name), values) for name, values in fields.items())
    attributes = {}
    if (color := _take(rest, _COLORS, widths=(3, 4))) is not None:
        # LAS has 16 bits a channel, but many programs fill in 8-bit values.
        limits = (0, 255) if color.dtype == np.uint8 else None
        attributes["color"] = color if verbatim else to_unit_range(color[:, :3], limits)
    elif not verbatim and (harmonics := _take(rest, ["fdc0 fdc1 fdc2"], widths=(3,))) is not None:
        attributes["color"] = (0.5 + _SPLAT_BASIS * harmonics).clip(0, 1).astype(np.float32)
    if (normal := _take(rest, _NORMALS, widths=(3,))) is not None:
        attributes["normal"] = normal if verbatim else normal.astype(np.float32)
    if (intensity := _take(rest, _INTENSITIES, widths=(1,))) is not None:
        intensity, limits = intensity[:, 0], _TYPE_RANGES.get(intensity.dtype.name)
        attributes["intensity"] = intensity if verbatim else to_unit_range(intensity, limits)
    if (returns := _take(rest, _RETURNS, widths=(2,))) is not None:
        whole = np.nan_to_num(returns).clip(0, 255).astype(np.uint8)
        attributes["returns"] = returns if verbatim else whole
    if (classes := _take(rest, _CLASSES, widths=(1,))) is not None:
        classes = np.nan_to_num(classes[:, 0], nan=-1)
        whole = classes.astype(np.int32)
        attributes["classification"] = whole if (whole == classes).all() else classes
    # A field that is left under a standard name has another shape, or repeats an attribute.
    others = [(f"raw_{n}" if n in _STANDARD_NAMES else n, _own_copy(v)) for n, v in rest.items()]
    return named_fields([*attributes.items(), *others])


def to_unit_range(values: np.ndarray, limits: tuple[float, float] | None) -> np.ndarray:
    """Float32 from 0 to 1. Without `limits`, the range is the first usual one that fits."""
    low, high = limits or _usual_range(values)
    scaled = values.astype(np.float32)
    scaled -= low
    scaled /= high - low
    return scaled.clip(0, 1, out=scaled)


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    known = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    least, most = (float(known.min()), float(known.max())) if known.size else (0, 0)
    if least > -0.1 and most < 1.5:  # filters and rounding overshoot a little
        return 0, 1
    if least >= 0 and most <= 65535:
        return 0, 255 if most <= 255 else 65535
    if least >= -2048 and most <= 2047 and (known == np.round(known)).all():
        return -2048, 2047  # Leica's intensities
    return least, most if most > least else least + 1


def _take(fields: Fields, alternatives: list[str], widths: tuple[int, ...]) -> np.ndarray | None:
    """Remove the first alternative that `fields` has in a fitting width. Return it as (N, w)."""
    names = {letters_of(name): name for name in reversed(fields)}
    for keys in map(str.split, alternatives):
        if all(key in names and fields[names[key]].ndim <= 2 for key in keys):
            table = np.column_stack([fields[names[key]] for key in keys])
            if keys in (["rgb"], ["rgba"]) and table.shape[1] == 1:
                table = _unpack_colors(table)
            if table.shape[1] in widths:
                for key in keys:
                    del fields[names[key]]
                return table
    return None


def _unpack_colors(packed: np.ndarray) -> np.ndarray:
    """PCL and ROS keep 0xAARRGGBB in one number, and often in the bits of a float32."""
    is_bits = packed.dtype.kind == "f" and (packed.itemsize == 4 or (packed % 1 > 0).any())
    whole = packed.astype(np.float32).view(np.uint32) if is_bits else packed.astype(np.int64)
    return (whole >> np.array([16, 8, 0], np.uint8)).astype(np.uint8)


def letters_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _own_copy(values: np.ndarray) -> np.ndarray:
    """Contiguous, writeable and in the machine's byte order, as torch needs it."""
    return np.require(values, values.dtype.newbyteorder("="), ["C", "W"])
