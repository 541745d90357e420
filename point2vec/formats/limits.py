"""The size limit, which readers check before they allocate."""

from pathlib import Path

from point2vec.errors import require

MAX_POINTS = 100_000_000  # 2.4 GB as float64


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
