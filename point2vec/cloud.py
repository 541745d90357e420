"""The one record of a cloud, and its channels: what a model sees of a point beside its position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from point2vec.utils.errors import UserError, did_you_mean, require, warn

Parts = tuple[tuple[int, ...], ...]  # each class's part labels, or for scenes its codes
UNLABELLED = -1
Attributes = dict[str, np.ndarray]
MOST_WIDTH = 64
# A channel that no file has: the logarithms of the object's radius, height and width.
SIZE = "(size)"
SIZE_WIDTH = 3
SIZE_SPREAD = 5.0
NOT_PROJECTED = "has x and y in degrees, or in another system that does not follow the ground"
# For hashing positions. Models store such hashes, so these never change.
ODD_NUMBERS = np.array([11749869230777074271, 4976686463289251617, 755828109848996025], np.uint64)
_SPELLINGS = {
    "colour": "color",
    "colors": "color",
    "colours": "color",
    "rgb": "color",
    "normals": "normal",
}


@dataclass(frozen=True, eq=False)
class Cloud:
    """Points, and all that is known about them.

    Attributes:
        points: (N, 3). From a file they are float64, finite, and in its own order and frame.
        label: The class of the whole cloud, or -1. For a model of numbers, its number.
        parts: A whole-number label for each point, (N,), if there is one.
        attributes: Further fields by name, such as `color`, each with a row for each point.
        kind: `mesh` if the points are samples of a file's surface.
        finite: Which of a file's rows became points. None if all did.
        name: What messages call it, such as its file's path.
        metres: The length of a unit of x and y, and of z, as the file states. None for degrees.
        unit: The name of the file's unit, or None if it states none.
    """

    points: np.ndarray
    label: int = UNLABELLED
    parts: np.ndarray | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    kind: Literal["points", "mesh"] = "points"
    finite: np.ndarray | None = None
    name: str = ""
    metres: tuple[float | None, float | None] = (1.0, 1.0)
    unit: str | None = None

    def take(self, rows: np.ndarray | slice) -> Self:
        """The same cloud with these rows only, in everything that has a row for each point."""
        points = self.points[rows]
        parts = None
        if self.parts is not None:
            parts = self.parts[rows]
        attributes = {}
        for name, values in self.attributes.items():
            attributes[name] = values[rows]
        return replace(self, points=points, parts=parts, attributes=attributes, finite=None)


def fingerprint(points: np.ndarray) -> np.ndarray:
    """A hash of the points as int64 (1,), the same under any name, format and order.

    The fingerprints of a cloud's pieces add up to the fingerprint of the whole.
    """
    positions = np.ascontiguousarray(points, np.float32)
    positions = positions + np.float32(0)  # turns -0.0 into 0.0
    bits = positions.view(np.uint32)
    hashes = bits.astype(np.uint64) @ ODD_NUMBERS
    hashes ^= hashes >> 29
    hashes *= ODD_NUMBERS[0]
    return hashes.sum(keepdims=True).view(np.int64)


def attributes_of_each(clouds: Sequence[Cloud]) -> dict[str, list[np.ndarray]]:
    """For each channel, the values of every prepared cloud. A cloud that lacks it gets NaN."""
    widths = {}
    for cloud in reversed(clouds):  # so that the first cloud with a channel sets its width
        for name, values in cloud.attributes.items():
            widths[name] = values.shape[1]

    nan = np.float32(np.nan)
    by_channel: dict[str, list[np.ndarray]] = {}
    for name, width in widths.items():
        by_channel[name] = []
        for index, cloud in enumerate(clouds):
            if name in cloud.attributes:
                values = cloud.attributes[name]
            else:
                values = np.broadcast_to(nan, (len(cloud.points), width))
            require_width(name, values.shape[1], width, f"cloud {index}")
            by_channel[name].append(values)
    return by_channel


def by_file_row(values: np.ndarray, finite: np.ndarray | None, filler: float) -> np.ndarray:
    """Spread per-point values over the file's rows. Rows that were dropped get `filler`."""
    if finite is None:
        return values
    shape = (len(finite), *values.shape[1:])
    aligned = np.full(shape, filler, values.dtype)
    aligned[finite] = values
    return aligned


@dataclass(frozen=True)
class Channel:
    """An attribute, and the scaling `(value - centre) / spread` of each of its columns.

    It has no columns while its scaling is still to be taken from the training data.
    """

    name: str
    centre: tuple[float, ...] = (0.0,)
    spread: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        require(
            len(self.centre) == len(self.spread) <= MOST_WIDTH,
            f"The channel {self.name} must have between 1 and {MOST_WIDTH} values a point.",
        )
        is_finite = np.isfinite([self.centre, self.spread]).all()
        is_positive = min(self.spread, default=1) > 0
        if not (is_finite and is_positive):
            raise UserError(f"The channel {self.name} has no usable scaling.")

    @property
    def width(self) -> int:
        return len(self.centre)


# The channels whose ranges are known. Any other is scaled by the range of the training data.
STANDARD = {
    "color": Channel("color", (0.5,) * 3, (0.25,) * 3),
    "normal": Channel("normal", (0.0,) * 3, (1.0,) * 3),
    "intensity": Channel("intensity"),  # each file is scaled by its own range, before this
    "returns": Channel("returns", (1.0, 1.0), (1.5, 1.5)),
    SIZE: Channel(SIZE, (0.0,) * SIZE_WIDTH, (SIZE_SPREAD,) * SIZE_WIDTH),
}


def channel_names(spellings: Iterable[str]) -> tuple[str, ...]:
    """The names that a user gave for channels, spelled as the readers spell attributes."""
    names = []
    for spelling in spellings:
        words = spelling.lower().split()
        name = "_".join(words).removeprefix("scalar_")
        names.append(_SPELLINGS.get(name, name))
    if len(set(names)) < len(names):
        raise UserError("data.channels names a channel twice.")
    require(
        {"classification", "class"}.isdisjoint(names),
        "data.channels must not name the classification: a model would learn to copy it.",
    )
    return tuple(names)


def count_columns(channels: Sequence[Channel]) -> int:
    """A channel takes a column for each of its values, and one that says whether it is present."""
    return sum(channel.width + 1 for channel in channels)


def first_column(channels: Sequence[Channel], name: str) -> int | None:
    """The column at which a channel begins, where x is column 0. None if it is not listed."""
    column = 3
    for channel in channels:
        if channel.name == name:
            return column
        column += channel.width + 1
    return None


def sizes_in(points: Any, channels: Sequence[Channel]) -> Any:
    """The sizes (B, SIZE_WIDTH) of clouds (B, N, 3 + C), or (B, 0) without the size channel."""
    start = first_column(channels, SIZE)
    if start is None:
        return points[:, 0, :0]
    end = start + SIZE_WIDTH
    return points[:, 0, start:end] * SIZE_SPREAD


def usual_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column of (N, w), the centre and spread that take its outer deciles to -1 and 1."""
    width = values.shape[1]
    centres = np.zeros(width)
    spreads = np.ones(width)
    for index, column in enumerate(values.T):
        finite_values = column[np.isfinite(column)]
        if not finite_values.size:
            continue
        low, high = np.percentile(finite_values, [10, 90])
        if low == high:  # such as a flag that is rarely set
            low = finite_values.min()
            high = finite_values.max()
        centres[index] = (low + high) / 2
        spread = (high - low) / 2
        if spread:
            spreads[index] = spread
    return centres, spreads


def as_columns(attributes: Attributes, names: Sequence[str], source: object) -> Attributes:
    """The named attributes that a cloud has, as float32 (N, w). Messages begin with `source`."""
    columns = {}
    for name in names:
        if name not in attributes:
            continue
        values = np.asarray(attributes[name])
        if values.dtype.kind not in "biuf":
            raise UserError(f"{source}: its {name} is not a number.")
        if name == "color":
            values = _from_0_to_1(values, source)
        values = values.reshape(len(values), -1)
        if name in STANDARD:
            expected_width = STANDARD[name].width
            require_width(name, values.shape[1], expected_width, source)
        columns[name] = values.astype(np.float32)
    if "returns" in columns:
        _blank_impossible_returns(columns["returns"], source)
    return columns


def _blank_impossible_returns(returns: np.ndarray, source: object) -> None:
    """Set the rows of (N, 2) to NaN whose return number is not from 1 to the number of returns."""
    number, count = returns.T
    is_impossible = (number < 1) | (number > count)
    if is_impossible.any() and returns.any():
        warn(f"{source}: has returns that cannot be true, such as 0 of 0. They count as missing.")
    returns[is_impossible] = np.nan


def _from_0_to_1(colors: np.ndarray, source: object) -> np.ndarray:
    """The readers scale colours, but a `Cloud` that a user builds may hold bytes."""
    if colors.dtype in (np.uint8, np.uint16):
        return colors / np.iinfo(colors.dtype).max
    is_too_large = (colors > 1.5).any()
    require(not is_too_large, f"{source}: its color must be from 0 to 1, or uint8 or uint16.")
    return colors


def require_width(name: str, width: int, expected: int, source: object) -> None:
    if width != expected:
        raise UserError(f"{source}: its {name} has {width} value(s) a point, not {expected}.")


def is_blank(values: np.ndarray) -> bool:
    """Programs fill a field that they know nothing of with zeros."""
    return not np.nan_to_num(values).any()


def file_scaling(name: str, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and spread that undo what differs from one sensor or program to the next."""
    if name == "intensity":
        measured = np.where(sample == 0, np.nan, sample)  # made-up points have no intensity
        return usual_range(measured)
    spread = 1.0
    if name == "color" and np.nanmax(sample) <= 255.5 / 65535:
        spread = 255 / 65535  # 8-bit colours in a 16-bit field
    return np.zeros(1), np.full(1, spread)


def warn_of_missing(missing: Sequence[str], available: Iterable[str], source: object) -> None:
    if not missing:
        return
    other_names = set(available) - set(missing)
    hints = ""
    for name in missing:
        if name not in STANDARD:
            hints += did_you_mean(name, other_names)
    listed = " or ".join(missing)
    warn(f"{source}: has no {listed}, or only zeros. It counts as missing.{hints}")


def channel_values(attributes: Attributes, names: Sequence[str], source: object) -> Attributes:
    """One cloud's channels as float32 (N, w). Any that it lacks are left out, with a warning."""
    names = [name for name in names if name != SIZE]
    columns = as_columns(attributes, names, source)
    scaled = {}
    for name, values in columns.items():
        if is_blank(values):
            continue
        centre, spread = file_scaling(name, values)
        scaled[name] = ((values - centre) / spread).astype(np.float32)
    missing = [name for name in names if name not in scaled]
    warn_of_missing(missing, attributes, source)
    return scaled
