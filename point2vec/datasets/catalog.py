"""What a layout finds in a folder, before any cloud is read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from point2vec.cloud import UNLABELLED, Cloud
from point2vec.errors import require
from point2vec.formats import Columns, read_text

Parts = tuple[tuple[int, ...], ...]  # each class's part labels


class Request(NamedTuple):
    """The data options that decide what a layout lists."""

    variant: str | None = None
    label_column: int | str | None = None
    columns: Columns = None
    labels: str | None = None
    channels: tuple[str, ...] = ()


class Entry(NamedTuple):
    path: Path
    label: int = UNLABELLED


@dataclass(frozen=True)
class Catalog:
    layout: str
    root: Path
    splits: dict[str, list[Entry]]  # "train", and any of "val" and "test"
    read: Callable[[Entry], Iterable[Cloud]]
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None  # where the layout fixes them
    variant: str | None = None
    is_benchmark: bool = True  # y up, and never to be used with files left out
    version: str = ""  # anything else that the clouds depend on
    problems: tuple[str, ...] = ()  # one for each file that had to be left out of the splits
    how_to_get: str = ""  # for a benchmark, the advice to add to an error about its files


class NoSuchVariant(UserError):
    """The data is sound, and `data.variant` asks for something else."""


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def require_files(entries: list[Entry], listing: Path) -> list[Entry]:
    missing = [entry.path for entry in entries if not entry.path.is_file()]
    require(entries, f"{listing}: lists no files.")
    require(
        not missing,
        f"{listing} lists {len(missing)} file(s) that are missing, so the data set is incomplete: "
        + ", ".join(map(str, missing[:5])),
    )
    return entries


def pick_variant(request: Request, known: Iterable[str], default: str, layout: str) -> str:
    variant, known = request.variant or default, list(known)
    if variant not in known:
        raise NoSuchVariant(f"data.variant is {variant!r}; {layout} has {', '.join(known)}.")
    return variant
