"""What all readers have in common: their options, their result, limits and errors."""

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
_COUNTING_BYTES = 1 << 24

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
    label_file: Path | None = field(default=None, repr=False)  # in place of `label_column`

    def __post_init__(self) -> None:
        if self.unit is not None and self.unit not in UNITS:
            listed = ", ".join(UNITS)
            raise UserError(f"The unit must be one of {listed}.")
        _ = self.naming  # so that a slip is reported once, not for every file

    @cached_property
    def naming(self) -> Naming | None:
        if self.columns is None:
            return None
        return parse_columns(self.columns)


def parse_columns(columns: str | Sequence[str | int]) -> Naming:
    """Parse the value of --columns, or a list of its entries."""
    if isinstance(columns, str):
        columns = columns.split(",")
    entries = [str(entry).strip() for entry in columns]
    if len(entries) == 1:
        known_layout = _LAYOUTS.get(entries[0].lower())
        if known_layout:
            return parse_columns(known_layout)
    flag = f"--columns {','.join(entries)!r:.200}"

    names = []
    types = []
    for entry in entries:
        name, value_type = _name_and_type(entry)
        names.append(name)
        types.append(value_type)
    has_picks = any("=" in name for name in names)
    if has_picks or not set(AXES).issubset(names):
        return Naming((), (), _parse_picks(entries, flag))

    layout = []
    for name in names:
        if name == "_":
            layout.append("")
        elif name and name in layout:
            raise UserError(f"{flag} repeats a name. Write _ to skip one.")
        else:
            layout.append(name)
    return Naming(tuple(layout), tuple(types), {})


def _name_and_type(entry: str) -> tuple[str, str]:
    """Split an entry such as x:float64. The type is float32 unless it is given."""
    match = _TYPED.fullmatch(entry)
    if match is None:
        return entry.lower(), "float32"
    name, value_type = match.groups()
    return name.lower(), value_type.lower()


def _parse_picks(entries: list[str], flag: str) -> dict[str, int | str]:
    """The column for each name, from entries such as 1,2,3 or x=E,y=N,z=H."""
    picks: dict[str, int | str] = {}
    for position, entry in enumerate(entries):
        name, _, column = entry.rpartition("=")
        name = name.strip().lower()
        column = column.strip()
        is_index = re.fullmatch(r"-?\d{1,9}", column)
        if not name and position < 3:
            name = AXES[position]
        elif not name and not is_index:
            name = column
        if not name or not column:
            raise UserError(f"{flag} does not say what {entry!r} is. {EXAMPLES}")
        if name in picks:
            raise UserError(f"{flag} gives {name} twice. {EXAMPLES}")
        picks[name] = int(column) if is_index else column
    if not set(AXES).issubset(picks):
        raise UserError(f"{flag} does not give x, y and z. {EXAMPLES}")
    return picks


class Unit(NamedTuple):
    name: str
    metres: float | None  # None where no factor gives lengths along the ground


METRES = Unit("metres", 1.0)
FEET = Unit("feet", 0.3048)
DEGREES = Unit("degrees", None)
UNSTATED = Unit("metres (assumed)", 1.0)
UNITS = {"m": METRES, "ft": FEET, "cm": Unit("centimetres", 1e-2), "mm": Unit("millimetres", 1e-3)}


class Units(NamedTuple):
    across: Unit = UNSTATED  # of x and y
    up: Unit = UNSTATED

    @classmethod
    def stated(cls, across: Unit | None, up: Unit | None) -> Self:
        """An axis without a unit is taken to match the other, and a file without any as metres."""
        across = across or up or UNSTATED
        if up is None:
            up = METRES if across == DEGREES else across
        return cls(across, up)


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
    triangle_blocks = []
    first_vertex = np.int64(0)
    for part in parts:
        if part.triangles is not None:
            triangle_blocks.append(part.triangles + first_vertex)
        first_vertex += len(part.vertices)
    triangles = None
    if triangle_blocks:
        triangles = np.concatenate(triangle_blocks)

    fields = {}
    for name, values in parts[0].fields.items():
        row_shape = values.shape[1:]
        blocks = []
        for part in parts:
            block = part.fields.get(name)
            if block is not None and block.shape[1:] == row_shape:
                blocks.append(block)
        if len(blocks) == len(parts):
            fields[name] = np.concatenate(blocks)

    vertices = np.concatenate([part.vertices for part in parts])
    placeholders = sum(part.placeholders for part in parts)
    return Geometry(vertices, triangles, fields, placeholders=placeholders)


def rotation_matrix(xyzw: list[float]) -> np.ndarray:
    """The matrix (3, 3) with which a quaternion rotates a column vector."""
    from scipy.spatial.transform import Rotation

    norm = math.hypot(*xyzw)
    require(1e-99 < norm < 1e99, "is damaged: a rotation is not a quaternion")
    quaternion = np.array(xyzw, np.float64)
    return Rotation.from_quat(quaternion).as_matrix()


def require_points(has_points: object) -> None:
    if not has_points:
        raise NoPoints("holds no points")


def check_count(count: int, what: str = "points") -> None:
    if count < 0:
        raise UserError(f"is damaged: it declares {count} {what}")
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
        while chunk := file.read(_COUNTING_BYTES):
            lines += chunk.count(b"\n")
            check_count(lines, "lines or more")


def check_unpacked_size(size: int, *files: Path) -> None:
    """A few kilobytes can announce gigabytes, which are compressed, repeated or not stored."""
    stored_size = sum(file.stat().st_size for file in files)
    limit = max(MAX_UNPACKED_BYTES, MAX_EXPANSION * stored_size)
    require(
        size <= limit,
        f"would unpack to {size >> 20:,} MiB, and the limit is {MAX_UNPACKED_BYTES >> 20} MiB or "
        f"{MAX_EXPANSION} times the file's size. Unless it is damaged, save it uncompressed.",
    )


def file_size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def check_bytes_left(file: BinaryIO, needed: int) -> None:
    left = file_size(file) - file.tell()
    if needed > left:
        raise UserError(f"is truncated: its header announces {needed} bytes, but {left} follow")


def read_struct(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    size = struct.calcsize(layout)
    check_bytes_left(file, size)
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
            if not isinstance(cause, OSError):
                continue
            if cause.errno not in (None, errno.EINVAL):
                raise cause from None
        message = f"is truncated, damaged or not {format_name}. Copy or export it again."
        raise UserError(message) from error
