"""XYZ, PTS, TXT, CSV and the like: one point a row, below any titles, comments and header."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from point2vec.formats import base
from point2vec.formats import text_dialect as dialect
from point2vec.formats.attributes import named_fields
from point2vec.formats.base import Geometry, ReadOptions
from point2vec.formats.columns import REMEDY, check_first_is_x, check_one_point_a_row
from point2vec.formats.decoding import NOT_TEXT, open_text
from point2vec.formats.text_layout import Layout, find_layout, names_axes
from point2vec.utils.errors import UserError, require, warn

SUFFIXES = (
    *(".asc", ".csv", ".neu", ".pts", ".pwn", ".tsv", ".txt"),
    *(".xyz", ".xyzi", ".xyzn", ".xyzrgb"),
)
MAX_TOP_LINES = 10_000  # above the first row
MAX_TOP_LINE_LENGTH = 250_000
MAX_TOP_LENGTH = 1_000_000
_SAMPLE_LINES = 20  # these decide the layout; a later line that departs from it is an error
_BLOCK_LINES = 20_000
_PIECE_LINES = 100


def read(path: Path, options: ReadOptions) -> Geometry:
    base.check_line_count(path)
    with open_text(path) as file:
        preamble, sample = _read_top(file)
        layout = find_layout(preamble, sample, path.name, options)
        top = preamble[: layout.first_line]
        counts = [count for count in map(dialect.point_count, top) if count is not None]
        base.check_count(sum(counts))
        parser = _Parser(layout, counts)
        table = parser.parse(chain([*preamble, *sample][layout.first_line :], file))

    found = len(table) - parser.empty_rows
    if counts and sum(counts) not in (found, len(table)):
        raise UserError(f"announces {sum(counts)} points but has {found}. Is it truncated?")
    if layout.fourth is not None:
        check_one_point_a_row(len(table), layout.width)
        check_first_is_x(table[:, :3], layout.fourth, layout.width)
    for column, cell in parser.words.items():
        warn(f"{path}: column {layout.fields[column]} has words such as {cell!r:.40}, read as NaN")
    columns = zip(layout.fields.values(), table.T[len(layout.required) :], strict=True)
    return Geometry(
        table[:, :3],
        fields=named_fields(pair for pair in columns if not np.isnan(pair[1]).all()),
        labels=None if options.label_column is None else table[:, 3],
        placeholders=parser.empty_rows,
        units=layout.units,
    )


def _read_top(file: TextIO) -> tuple[list[str], list[str]]:
    """The lines above the first row of numbers, and some lines from that row on."""
    lines = iter(partial(_read_short_line, file), "")
    preamble: list[str] = []
    length = 0
    for line in islice(lines, MAX_TOP_LINES):
        require(
            preamble or not line.lower().startswith("ncols "),
            "is a raster in Esri's ASCII format, not a table of points. Export it as XYZ.",
        )
        joined = dialect.whole_rows([line], lines)
        if dialect.is_row(joined[0]):
            sample = joined + dialect.whole_rows([*islice(lines, _SAMPLE_LINES - 1)], lines)
            start = 0 if any(map(names_axes, preamble[-3:])) else _end_of_details(sample)
            return preamble + sample[:start], sample[start:]
        preamble += joined
        if (length := length + len(joined[0])) > MAX_TOP_LENGTH:
            break
    require("\0" not in "".join(preamble), NOT_TEXT)
    raise UserError(f"holds no points: none of its first {len(preamble)} lines has x, y and z")


def _read_short_line(file: TextIO) -> str:
    line = file.readline(MAX_TOP_LINE_LENGTH + 1)
    if len(line) > MAX_TOP_LINE_LENGTH:
        raise UserError(
            f"has a line longer than the limit of {MAX_TOP_LINE_LENGTH:,} characters. "
            "A row must be one point. Is it transposed?"
        )
    return line


def _end_of_details(sample: list[str]) -> int:
    """Details such as "Origin,10,20,0" look like rows, but the header comes after them."""
    for index, line in enumerate(sample):
        if dialect.is_row(line):
            if dialect.is_number(dialect.split(line, dialect.find_delimiter(line))[0]):
                break
        elif names_axes(line) and not dialect.is_comment(line):
            return next((i for i in range(index, len(sample)) if dialect.is_row(sample[i])), 0)
    return 0


@dataclass
class _Parser:
    """Parses tidy blocks of lines with NumPy, and looks at each cell of the others."""

    layout: Layout
    counts: list[int]  # a PTS file may announce further scans between its rows
    empty_rows: int = 0  # those that have nothing but delimiters
    words: dict[int, str] = field(default_factory=dict)  # one from each field that has any

    def parse(self, lines: Iterator[str]) -> np.ndarray:
        """The wanted columns, with one row for each row of the file."""
        number, blocks = self.layout.first_line + 1, []
        while block := list(islice(lines, _BLOCK_LINES)):
            try:
                blocks.append(self._parse_tidy(block))
            except ValueError:
                block = dialect.whole_rows(block, lines)
                for start in range(0, len(block), _PIECE_LINES):  # most of it may still be tidy
                    piece = block[start : start + _PIECE_LINES]
                    try:
                        blocks.append(self._parse_tidy(piece))
                    except ValueError:
                        blocks.append(self._parse_untidy(piece, number + start))
            number += len(block)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _parse_tidy(self, lines: list[str]) -> np.ndarray:
        layout = self.layout
        if layout.decimal_mark == ",":
            if layout.delimiter == ",":
                raise ValueError("only quotes tell the commas apart")
            # Swapped, so that NumPy refuses a point as it would a comma.
            lines = [line.replace(".", "!").replace(",", ".") for line in lines]
        if not lines[0].strip() or dialect.has_open_quote(lines[-1]):
            raise ValueError("the block may have no rows, or half of one")
        if 0 not in layout.required and any(map(_may_be_comment, lines)):
            raise ValueError("NumPy would take a comment for a row")
        # Unlike `usecols`, a field for every column makes NumPy refuse ragged rows.
        wanted = dict.fromkeys(layout.wanted)
        fields = [(str(i), "f8" if i in wanted else "U1") for i in range(layout.width)]
        table = np.loadtxt(
            lines,
            np.dtype(fields),
            comments=None,
            delimiter=layout.delimiter,
            usecols=range(layout.width) if layout.has_tail else None,
            quotechar='"',
            ndmin=1,
        )
        if len(table) != len(lines) and len(table) != len(lines) - lines.count("\n"):
            raise ValueError("an unclosed quote swallowed rows")
        if any((table[str(i)] != "").any() for i in layout.gaps):
            raise ValueError("a column that was passed over as empty is not")
        return np.stack([table[str(i)] for i in layout.wanted], axis=1)

    def _parse_untidy(self, lines: list[str], start: int) -> np.ndarray:
        """Parse the lines from number `start` on."""
        layout, rows = self.layout, []
        for number, line in enumerate(lines, start):
            if dialect.is_blank(line):
                if line.count(layout.delimiter or "\t") >= 2:
                    rows.append([math.nan] * len(layout.wanted))
                    self.empty_rows += 1
            elif self.counts and (count := dialect.point_count(line)) is not None:
                self.counts.append(count)
            elif not dialect.is_comment(line) and line != layout.header_line:
                try:
                    rows.append(self._parse_row(line))
                except UserError as error:
                    raise UserError(f"line {number} ({line.strip()!r:.80}) {error}") from None
        return np.array(rows).reshape(-1, len(layout.wanted))

    def _parse_row(self, line: str) -> list[float]:
        cells, values = self._cells(line), []
        for column in self.layout.gaps:
            if cells[column]:
                raise UserError(f"has a value in a column that is empty above it. {REMEDY}")
        for column in self.layout.required:
            try:
                values.append(dialect.parse_number(cells[column], self.layout.decimal_mark))
            except ValueError:
                raise UserError(
                    f"has {cells[column]!r:.40} where a number belongs. Write numbers as in "
                    "-1.5 or 1.5e3, with one decimal mark throughout and no thousands separators, "
                    "or pick other columns with --columns."
                ) from None
        for column in self.layout.fields:
            try:
                values.append(dialect.parse_field(cells[column], self.layout.decimal_mark))
            except ValueError:  # a word in a field is no reason to refuse the points
                self.words.setdefault(column, cells[column])
                values.append(math.nan)
        return values

    def _cells(self, line: str) -> list[str]:
        delimiter, width = self.layout.delimiter, self.layout.width
        cells = dialect.split(line, delimiter)
        if len(cells) == width or (self.layout.has_tail and len(cells) > width):
            return cells
        # A # may be part of a text, and tabs may enclose an empty cell.
        if len(other := dialect.split(line, delimiter or "\t", comments=False)) == width:
            return other
        raise UserError(f"has {len(cells)} values, but other rows have {width}. Is it cut off?")


def _may_be_comment(line: str) -> bool:
    return line[0] in ' \t"#/%' and dialect.is_comment(line)
