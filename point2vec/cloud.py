"""The one record of a cloud, and its channels: what a model sees of a point beside its position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from point2vec.utils.errors import did_you_mean, require, warn

Parts = tuple[tuple[int, ...], ...]  # each class's part labels, or for scenes its codes
UNLABELLED = -1
Attributes = dict[str, np.ndarray]
MOST_WIDTH = 64
# A channel that no file has: the logarithms of the object's radius, height and width.
SIZE, SIZE_WIDTH, SIZE_SPREAD = "(size)", 3, 5.0
NOT_PROJECTED = "has x and y in degrees, or in another system that does not follow the ground"
# For hashing positions. Models store such hashes, so these never change.
ODD_NUMBERS = np.array([11749869230777074271, 4976686463289251617, 755828109848996025], np.uint64)
_SPELLINGS = {**dict.fromkeys(["colour", "colors", "colours", "rgb"], "color"), "normals": "normal"}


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
        return replace(
            self,
            points=self.points[rows],
            parts=None if self.parts is None else self.parts[rows],
            attributes={name: values[rows] for name, values in self.attributes.items()},
            finite=None,
        )


def fingerprint(points: np.ndarray) -> np.ndarray:
    """An int64 (1,) that is the same under any name, format and order. Those of pieces add up."""
    bits = (np.ascontiguousarray(points, np.float32) + np.float32(0)).view(np.uint32)
    mixed = bits.astype(np.uint64) @ ODD_NUMBERS
    return ((mixed ^ mixed >> 29) * ODD_NUMBERS[0]).sum(keepdims=True).view(np.int64)


def attributes_of_each(clouds: Sequence[Cloud]) -> dict[str, list[np.ndarray]]:
    """Each prepared cloud's values of any channel that one of them has. The others get NaN."""
    found = {}
    widths = {name: of.shape[1] for cloud in clouds[::-1] for name, of in cloud.attributes.items()}
    for name, width in widths.items():
        blanks = (np.broadcast_to(np.float32(np.nan), (len(x.points), width)) for x in clouds)
        found[name] = [
            x.attributes.get(name, blank) for x, blank in zip(clouds, blanks, strict=True)
        ]
        for index, values in enumerate(found[name]):
            require_width(name, values.shape[1], width, f"cloud {index}")
    return found


def by_file_row(values: np.ndarray, finite: np.ndarray | None, filler: float) -> np.ndarray:
    """Line values for the points up with their file, which may have had non-finite rows too."""
    if finite is None:
        return values
    aligned = np.full((len(finite), *values.shape[1:]), filler, values.dtype)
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
        require(
            np.isfinite([self.centre, self.spread]).all() and min(self.spread, default=1) > 0,
            f"The channel {self.name} has no usable scaling.",
        )

    @property
    def width(self) -> int:
        return len(self.centre)


# Their ranges are known. Any other field is scaled by what the training data holds.
STANDARD = {
    "color": Channel("color", (0.5,) * 3, (0.25,) * 3),
    "normal": Channel("normal", (0.0,) * 3, (1.0,) * 3),
    "intensity": Channel("intensity"),  # each file is scaled by its own range, before this
    "returns": Channel("returns", (1.0, 1.0), (1.5, 1.5)),
    SIZE: Channel(SIZE, (0.0,) * SIZE_WIDTH, (SIZE_SPREAD,) * SIZE_WIDTH),
}


def channel_names(given: Iterable[str]) -> tuple[str, ...]:
    """As the readers spell attributes."""
    spelt = ["_".join(name.lower().split()).removeprefix("scalar_") for name in given]
    names = tuple(_SPELLINGS.get(name, name) for name in spelt)
    require(len(set(names)) == len(names), "data.channels names a channel twice.")
    require(
        {"classification", "class"}.isdisjoint(names),
        "data.channels must not name the classification: a model would learn to copy it.",
    )
    return names


def count_columns(channels: Sequence[Channel]) -> int:
    """Each channel has one more than its width, which says whether it is there."""
    return sum(channel.width + 1 for channel in channels)


def first_column(channels: Sequence[Channel], name: str) -> int | None:
    """Where a channel begins, counted from the x of a point."""
    names = [channel.name for channel in channels]
    return 3 + count_columns(channels[: names.index(name)]) if name in names else None


def sizes_in(points: Any, channels: Sequence[Channel]) -> Any:
    """Those (B, SIZE_WIDTH) of clouds (B, N, 3 + C), or (B, 0) without that channel."""
    at = first_column(channels, SIZE)
    return points[:, 0, :0] if at is None else points[:, 0, at : at + SIZE_WIDTH] * SIZE_SPREAD


def usual_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and spread of each column of (N, w) that take its deciles to -1 and 1."""
    centres, spreads = np.zeros(values.shape[1]), np.ones(values.shape[1])
    for index, column in enumerate(values.T):
        if (known := column[np.isfinite(column)]).size:
            low, high = np.percentile(known, [10, 90])
            if low == high:  # such as a flag that is rarely set
                low, high = known.min(), known.max()
            centres[index], spreads[index] = (low + high) / 2, (high - low) / 2 or 1
    return centres, spreads


def as_columns(attributes: Attributes, names: Sequence[str], of: object) -> Attributes:
    """Those of the named attributes that a cloud has, as float32 (N, w)."""
    columns = {}
    for name in names:
        if name in attributes:
            values = np.asarray(attributes[name])
            require(values.dtype.kind in "biuf", f"{of}: its {name} is not a number.")
            if name == "color":
                values = _from_0_to_1(values, of)
            columns[name] = values.reshape(len(values), -1).astype(np.float32)
            width = STANDARD[name].width if name in STANDARD else columns[name].shape[1]
            require_width(name, columns[name].shape[1], width, of)
    if "returns" in columns:
        number, count = columns["returns"].T
        if (is_wrong := (number < 1) | (number > count)).any() and columns["returns"].any():
            warn(f"{of}: has returns that cannot be true, such as 0 of 0. They count as missing.")
        columns["returns"][is_wrong] = np.nan
    return columns


def _from_0_to_1(colors: np.ndarray, of: object) -> np.ndarray:
    """The readers have done this, but a user's own `Cloud` may hold bytes."""
    if colors.dtype in (np.uint8, np.uint16):
        return colors / np.iinfo(colors.dtype).max
    require(not (colors > 1.5).any(), f"{of}: its color must be from 0 to 1, or uint8 or uint16.")
    return colors


def require_width(name: str, found: int, expected: int, of: object) -> None:
    require(found == expected, f"{of}: its {name} has {found} value(s) a point, not {expected}.")


def is_blank(values: np.ndarray) -> bool:
    """Programs fill a field that they know nothing of with zeros."""
    return not np.nan_to_num(values).any()


def file_scaling(name: str, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and spread that undo what differs from one sensor or program to the next."""
    if name == "intensity":
        return usual_range(np.where(sample == 0, np.nan, sample))  # made-up points have none
    is_8_bits_of_16 = name == "color" and np.nanmax(sample) <= 255.5 / 65535
    return np.zeros(1), np.full(1, 255 / 65535 if is_8_bits_of_16 else 1.0)


def warn_of_missing(missing: Sequence[str], available: Iterable[str], of: object) -> None:
    if missing:
        others = set(available) - set(missing)
        hints = "".join(did_you_mean(name, others) for name in missing if name not in STANDARD)
        warn(f"{of}: has no {' or '.join(missing)}, or only zeros. It counts as missing.{hints}")


def channel_values(attributes: Attributes, names: Sequence[str], of: object) -> Attributes:
    """One cloud's channels as float32 (N, w). Those that it lacks are left out, with a warning."""
    scaled, names = {}, [name for name in names if name != SIZE]
    for name, values in as_columns(attributes, names, of).items():
        if not is_blank(values):
            centre, spread = file_scaling(name, values)
            scaled[name] = ((values - centre) / spread).astype(np.float32)
    warn_of_missing([name for name in names if name not in scaled], attributes, of)
    return scaled
