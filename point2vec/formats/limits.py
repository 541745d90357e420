"""The size limits, which readers check before they allocate."""

from pathlib import Path

from point2vec.errors import NoPoints, require

MAX_POINTS = 100_000_000  # 2.4 GB as float64
POINT_BYTES = 24
MAX_COLUMNS = 10_000
MAX_HEADER_BYTES = 4 << 20
MAX_TOP_LINES = 10_000  # of text, above its first row
MAX_TOP_LINE_LENGTH = 250_000
MAX_TOP_LENGTH = 1_000_000
MAX_CONCAVE_CORNERS = 10_000
MAX_UNPACKED_BYTES = 512 << 20
MAX_EXPANSION = 100  # measured points compress by a factor of 2 to 10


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


def check_unpacked_size(size: int, path: Path) -> None:
    check_expansion(size, path.stat().st_size)


def check_expansion(size: int, stored: int) -> None:
    """A few kilobytes can announce gigabytes, which are compressed, repeated or not stored."""
    require(
        size <= max(MAX_UNPACKED_BYTES, MAX_EXPANSION * stored),
        f"would unpack to {size >> 20:,} MiB, and the limit is {MAX_UNPACKED_BYTES >> 20} MiB or "
        f"{MAX_EXPANSION} times the file's size. Unless it is damaged, save it uncompressed.",
    )
