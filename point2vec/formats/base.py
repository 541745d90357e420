"""What all readers share: what they are asked, what they return, limits and errors."""

import errno
import math
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from point2vec.utils.errors import NoPoints, UserError, require

MAX_POINTS = 100_000_000  # 2.4 GB as float64
POINT_BYTES = 24
MAX_COLUMNS = 10_000
MAX_HEADER_BYTES = 4 << 20
MAX_UNPACKED_BYTES = 512 << 20
MAX_EXPANSION = 100  # measured points compress by a factor of 2 to 10

AXES = ("x", "y", "z")
EXAMPLES = "Name the columns in order, as in id,x,y,z, or pick three, as in 1,2,3 or x=E,y=N,z=H."
_LAYOUTS = {
    "kitti": "x,y,z,intensity",
    "nuscenes": "x,y,z,intensity,ring",
    "scanobjectnn": "x,y,z,nx,ny,nz,red,green,blue,instance,label",
}
_TYPED = re.compile(r"(.*):(u?int(?:8|16|32|64)|float(?:16|32|64))", re.IGNORECASE)

Columns = str | tuple[int | str, ...] | None  # as users give them
Fields = dict[str, np.ndarray]


class Naming(NamedTuple):
    """What `Columns` say: a name for each column in order, or a column for each name."""

    layout: tuple[str, ...]  # "" passes over a column
    types: tuple[str, ...]  # of `layout`, for raw binary
    picks: dict[str, int | str]


@dataclass(frozen=True)
class ReadOptions:
    """What to read from a file, as `read_cloud` describes it. Faulty `columns` are refused here."""

    columns: Columns = None
    label_column: int | str | None = None
    attributes: bool = True
    unit: str | None = None  # of a scan that states none: a key of UNITS
    in_threads: bool = False  # decompress LAZ on all cores; a process that will fork must not
    verbatim: bool = False  # for a copy: attributes keep their values, and unnamed columns count

    def __post_init__(self) -> None:
        require(self.unit in (None, *UNITS), f"The unit must be one of {', '.join(UNITS)}.")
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
        return Naming(layout, tuple(m[2].lower() if m else "float32" for m in matches), {})

    picks: dict[str, int | str] = {}
    for position, entry in enumerate(entries):
        name, _, column = (part.strip() for part in entry.rpartition("="))
        is_index = re.fullmatch(r"-?\d{1,9}", column)
        name = name.lower() or (AXES[position] if position < 3 else "" if is_index else column)
        require(name and column, f"{problem} does not say what {entry!r} is. {EXAMPLES}")
        require(name not in picks, f"{problem} gives {name} twice. {EXAMPLES}")
        picks[name] = int(column) if is_index else column
    require(set(AXES) <= set(picks), f"{problem} does not give x, y and z. {EXAMPLES}")
    return Naming((), (), picks)


class Unit(NamedTuple):
    name: str
    metres: float | None  # None where no factor gives lengths along the ground


METRES, FEET, DEGREES = Unit("metres", 1.0), Unit("feet", 0.3048), Unit("degrees", None)
UNSTATED = Unit("metres (assumed)", 1.0)
UNITS = {"m": METRES, "ft": FEET, "cm": Unit("centimetres", 1e-2), "mm": Unit("millimetres", 1e-3)}


class Units(NamedTuple):
    across: Unit = UNSTATED  # of x and y
    up: Unit = UNSTATED

    @classmethod
    def stated(cls, across: Unit | None, up: Unit | None) -> Self:
        """An axis without a unit is taken to match the other, and a file without any as metres."""
        across = across or up or UNSTATED
        return cls(across, up or (METRES if across == DEGREES else across))


@dataclass(frozen=True, eq=False)
class Geometry:
    """The unchecked content of a file. With triangles it is a mesh."""

    vertices: np.ndarray  # float64 (V, 3)
    triangles: np.ndarray | None = None  # integer (T, 3), rows of `vertices`
    fields: Fields = field(default_factory=dict)  # (V, ...), as the file names and scales them
    triangle_fields: Fields = field(default_factory=dict)  # (T, ...)
    labels: np.ndarray | None = None  # float64 (V,)
    placeholders: int = 0  # how many of the NaN rows never held a point, such as a scan's sky
    units: Units = field(default_factory=Units)


def join(parts: list[Geometry]) -> Geometry:
    """The scans or parts of one file, in order. Only the fields that all of them have are kept."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0] + [len(part.vertices) for part in parts[:-1]])
    triangles = [
        part.triangles + start
        for part, start in zip(parts, starts, strict=True)
        if part.triangles is not None
    ]
    fields = {
        name: np.concatenate([part.fields[name] for part in parts])
        for name, first in parts[0].fields.items()
        if all(name in p.fields and p.fields[name].shape[1:] == first.shape[1:] for p in parts)
    }
    return Geometry(
        np.concatenate([part.vertices for part in parts]),
        np.concatenate(triangles) if triangles else None,
        fields,
        placeholders=sum(part.placeholders for part in parts),
    )


def rotation_matrix(xyzw: list[float]) -> np.ndarray:
    """The matrix (3, 3) with which a quaternion rotates a column vector."""
    from scipy.spatial.transform import Rotation

    require(1e-99 < math.hypot(*xyzw) < 1e99, "is damaged: a rotation is not a quaternion")
    return Rotation.from_quat(np.array(xyzw, np.float64)).as_matrix()


def require_points(has_some: object) -> None:
    if not has_some:
        raise NoPoints("holds no points")


def check_count(count: int, what: str = "points") -> None:
    require(count >= 0, f"is damaged: it declares {count} {what}")
    require(
        count <= MAX_POINTS,
        f"has {count:,} {what}, and the limit is {MAX_POINTS:,}. Thin it or cut it into objects.",
    )


def check_line_count(path: Path) -> None:
    """For text without a count in its header: counting lines is far quicker than parsing them."""
    if path.stat().st_size < len("0 0 0\n") * MAX_POINTS:
        return
    lines = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            lines += chunk.count(b"\n")
            check_count(lines, "lines or more")


def check_unpacked_size(size: int, *files: Path) -> None:
    """A few kilobytes can announce gigabytes, which are compressed, repeated or not stored."""
    require(
        size <= max(MAX_UNPACKED_BYTES, MAX_EXPANSION * sum(f.stat().st_size for f in files)),
        f"would unpack to {size >> 20:,} MiB, and the limit is {MAX_UNPACKED_BYTES >> 20} MiB or "
        f"{MAX_EXPANSION} times the file's size. Unless it is damaged, save it uncompressed.",
    )


def check_bytes_left(file: BinaryIO, needed: int) -> None:
    left = os.fstat(file.fileno()).st_size - file.tell()
    require(needed <= left, f"is truncated: its header announces {needed} bytes, but {left} follow")


def read_struct(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    check_bytes_left(file, size := struct.calcsize(layout))
    return struct.unpack(layout, file.read(size))


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Begin each reader's message with the file's path."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{path}: {error}") from error
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error  # h5py's own words are a dump
        raise UserError(f"{path}: cannot be read ({reason})") from error
    except MemoryError as error:
        raise UserError(f"{path}: is too large for the memory, or is damaged. Thin it.") from error


@contextmanager
def parsing(format_name: str) -> Iterator[None]:
    """Blame the file when a library fails, in whatever way. Never put our own code in here.

    The library's words are left to the exception's cause: they speak to its programmers.
    """
    try:
        yield
    except (PermissionError, MemoryError, Warning, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in lazrs's Rust code is not an Exception
        for cause in (error, error.__context__):  # zipfile calls any failure a bad archive
            # A damaged offset makes a seek invalid. Other error numbers are not the file's fault.
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                raise cause from None
        message = f"is truncated, damaged or not {format_name}. Copy or export it again."
        raise UserError(message) from error
