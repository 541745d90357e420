"""The size limit, which readers check before they allocate."""

from point2vec.errors import require

MAX_POINTS = 100_000_000  # 2.4 GB as float64


def check_count(count: int, what: str = "points") -> None:
    require(count >= 0, f"is damaged: it declares {count} {what}")
    require(
        count <= MAX_POINTS,
        f"has {count:,} {what}, and the limit is {MAX_POINTS:,}. Thin it or cut it into objects.",
    )
