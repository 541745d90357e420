"""Reads as many records as a header has announced, in text or in binary."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import BinaryIO

import numpy as np

from point2vec.formats.attributes import named_fields
from point2vec.formats.base import AXES, Fields, check_bytes_left, check_count
from point2vec.formats.text_dialect import parse_number, respell_nans
from point2vec.utils.errors import UserError, require

_BLOCK_BYTES = 1 << 22
_BLOCK_LINES = 20_000

Table = tuple[np.ndarray, Fields]  # x, y and z as float64 (N, 3), and the other fields if wanted


def content_lines(lines: Iterable[str]) -> Iterator[str]:
    """The lines without # comments, and without those that are then blank."""
    for line in lines:
        if "#" in line:
            line, _, _ = respell_nans(line).partition("#")
        line = line.strip()
        if line:
            yield line


def take(lines: Iterator[str], count: int, what: str) -> Iterator[list[str]]:
    """Exactly `count` lines, in blocks."""
    for start in range(0, count, _BLOCK_LINES):
        size = min(_BLOCK_LINES, count - start)
        block = list(islice(lines, size))
        if len(block) < size:
            available = start + len(block)
            raise UserError(f"is truncated: it ends after {available} of {count} {what}")
        yield block


def parse_words(words: Sequence[str]) -> list[float]:
    try:
        return list(map(float, words))
    except ValueError:
        try:  # these formats never group thousands, so a comma can only mark decimals
            return [parse_number(word.replace(",", ".")) for word in words]
        except ValueError:
            line = " ".join(words)
            raise UserError(f"is damaged: {line!r:.60} should be numbers") from None


def parse_count(word: str, what: str) -> int:
    """A whole number from a header, checked against the limit."""
    is_whole = re.fullmatch(r"[+-]?\d{1,30}", word)
    if not is_whole:
        raise UserError(f"is damaged: {word!r:.40} should be a number of {what}")
    count = int(word)
    check_count(count, what)
    return count


class TextRows:
    """Takes values from all lines at once, as float64, which keeps every digit of any type."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        try:
            table = np.loadtxt(lines, comments=None, ndmin=2)
            self._values = table.ravel()
            lengths = np.full(len(lines), table.shape[1])
        except ValueError:  # the lines differ in length, or spell their numbers in another way
            rows = [parse_words(line.split()) for line in lines]
            self._values = np.array(list(chain.from_iterable(rows)))
            lengths = np.array([len(row) for row in rows])
        self._ends = np.cumsum(lengths)
        self.left = lengths  # how many values each line has yet to give

    def next_values(self, may_lack: bool = False) -> np.ndarray:
        """One value of each line. With `may_lack`, a line that has ended gives NaN."""
        has_more = self.left > 0
        self._check(has_more | may_lack)
        positions = self._ends - self.left
        values = self._values.take(positions, mode="clip")
        self.left = self.left - has_more
        return np.where(has_more, values, np.nan)

    def next_lists(self) -> tuple[np.ndarray, np.ndarray]:
        """A list of each line, written as its length and values. All values, and the lengths."""
        lengths = self.next_values()
        is_count = (lengths >= 0) & (lengths % 1 == 0)
        self._check(is_count & (lengths <= self.left))
        sizes = lengths.astype(np.int64)
        starts = self._ends - self.left
        values = self._values[runs(starts, sizes)]
        self.left = self.left - sizes
        return values, sizes

    def table(self, width: int | None = None) -> np.ndarray:
        """All values at once. Each line must have `width` of them, or as many as the first."""
        width = width or int(self.left[0])
        self._check(self.left == width, f"is not {width} values")
        return self._values.reshape(-1, width)

    def _check(self, is_sound: np.ndarray, fault: str = "lacks values") -> None:
        if not is_sound.all():
            line = self._lines[is_sound.argmin()]
            raise UserError(f"is truncated or damaged: the line {line!r:.60} {fault}")


def check_no_more_lines(lines: Iterator[str]) -> None:
    extra = sum(1 for line in lines if line != "\x1a")  # DOS ends a file with this character
    require(
        not extra,
        f"is damaged: it has more lines than its header announces ({extra} more). "
        "Correct the count in the header.",
    )


def record_type(names: Sequence[str], types: Sequence[np.dtype]) -> np.dtype:
    """A record without gaps. Values called "" or "_" are padding, and repeats get a number."""
    sizes = [dtype.itemsize for dtype in types]
    offsets = list(accumulate(sizes, initial=0))
    index_by_name = named_fields((name, index) for index, name in enumerate(names))
    indices = index_by_name.values()
    return np.dtype(
        {
            "names": list(index_by_name),
            "formats": [types[index] for index in indices],
            "offsets": [offsets[index] for index in indices],
            "itemsize": sum(sizes),
        }
    )


def runs(starts: np.ndarray, sizes: np.ndarray, step: int = 1) -> np.ndarray:
    """From each start, as many positions as its size says, all in one array."""
    output_starts = np.cumsum(sizes) - sizes
    shifts = np.repeat(starts - step * output_starts, sizes)
    return step * np.arange(sizes.sum()) + shifts


def gather(data: bytes, offsets: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The values that start at these bytes."""
    last_offset = len(data) - dtype.itemsize
    possible_offsets = max(0, last_offset + 1)
    value_at_each_byte = np.ndarray(possible_offsets, dtype, data, strides=(1,))
    return value_at_each_byte[offsets]


def binary_table(file: BinaryIO, count: int, record: np.dtype, attributes: bool) -> Table:
    check_bytes_left(file, count * record.itemsize)
    return _collect(_binary_blocks(file, count, record), count, record, attributes)


def _binary_blocks(file: BinaryIO, count: int, record: np.dtype) -> Iterator[np.ndarray]:
    step = max(1, _BLOCK_BYTES // record.itemsize)
    for start in range(0, count, step):
        block_count = min(step, count - start)
        data = file.read(block_count * record.itemsize)
        yield np.frombuffer(data, record)


def text_table(lines: Iterator[str], count: int, record: np.dtype, attributes: bool) -> Table:
    """A line has a value for each float64 of the record."""
    return _collect(_text_blocks(lines, count, record), count, record, attributes)


def _text_blocks(lines: Iterator[str], count: int, record: np.dtype) -> Iterator[np.ndarray]:
    width = record.itemsize // 8
    for block in take(lines, count, "points"):
        table = TextRows(block).table(width)
        yield table.view(record).ravel()


def _collect(blocks: Iterator[np.ndarray], count: int, record: np.dtype, attributes: bool) -> Table:
    """Block by block, so that fields which are not wanted never pile up in memory."""
    points = np.empty((count, 3))
    fields = {}
    for name in record.names or ():
        if attributes and name not in AXES:
            fields[name] = np.empty(count, record[name])
    start = 0
    for block in blocks:
        end = start + len(block)
        for column, axis in enumerate(AXES):
            points[start:end, column] = block[axis]
        for name, values in fields.items():
            values[start:end] = block[name]
        start = end
    return points, fields


def as_declared(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A field from text in the type that the header gives it, unless its values do not fit."""
    typed = values.astype(dtype)
    if dtype.kind == "f" or (typed == values).all():
        return typed
    return values
