"""XYZ, PTS, TXT, CSV and the like: one point a row, below any titles, comments and header."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from point2vec.formats import base
from point2vec.formats import text_dialect as dialect
from point2vec.formats.attributes import CLASS_FIELDS, field_name, letters_of, named_fields
from point2vec.formats.base import Fields, Geometry, ReadOptions
from point2vec.formats.columns import REMEDY, check_first_is_x, check_one_point_a_row
from point2vec.formats.decoding import NOT_TEXT, open_text
from point2vec.formats.text_header import names_axes
from point2vec.formats.text_layout import Layout, find_layout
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
_CODE_LINE = re.compile(r"-?\d+( [01]\.\d+)?\s*")  # with or without its confidence


def read(path: Path, options: ReadOptions) -> Geometry:
    base.check_line_count(path)
    with open_text(path) as file:
        preamble, sample = _read_top(file)
        layout = find_layout(preamble, sample, path.name, options)
        counts = _announced_counts(preamble[: layout.first_line])
        base.check_count(sum(counts))
        parser = _Parser(layout, counts)
        top = preamble + sample
        lines = chain(top[layout.first_line :], file)
        table = parser.parse(lines)

    announced = sum(parser.counts)
    point_count = len(table) - parser.empty_rows
    if parser.counts and announced not in (point_count, len(table)):
        raise UserError(f"announces {announced} points but has {point_count}. Is it truncated?")
    points = table[:, :3]
    if layout.fourth is not None:
        check_one_point_a_row(len(table), layout.width)
        check_first_is_x(points, layout.fourth, layout.width)
    for column, cell in parser.words.items():
        name = layout.fields[column]
        warn(f"{path}: column {name} has words such as {cell!r:.40}, read as NaN")
    labels = None
    if options.label_column is not None:
        labels = table[:, 3]
    fields = _fields(table, layout)
    return Geometry(
        points, fields=fields, labels=labels, placeholders=parser.empty_rows, units=layout.units
    )


def has_classification(path: Path, options: ReadOptions) -> bool:
    """Whether a column is named so. Only the top of the file is read."""
    with open_text(path) as file:
        preamble, sample = _read_top(file)
    layout = find_layout(preamble, sample, path.name, options)
    names = [field_name(name) for name in layout.fields.values()]
    return any(letters_of(name) in CLASS_FIELDS for name in names)


def _announced_counts(lines: list[str]) -> list[int]:
    counts = []
    for line in lines:
        count = dialect.point_count(line)
        if count is not None:
            counts.append(count)
    return counts


def _fields(table: np.ndarray, layout: Layout) -> Fields:
    """The columns after the coordinates and the label, unless they are empty."""
    fields = []
    first_position = len(layout.required)
    for position, name in enumerate(layout.fields.values(), first_position):
        values = table[:, position]
        if not np.isnan(values).all():
            fields.append((name, values))
    return named_fields(fields)


def _read_top(file: TextIO) -> tuple[list[str], list[str]]:
    """The lines above the first row of numbers, and a sample of lines from that row on."""
    lines = _short_lines(file)
    preamble: list[str] = []
    length = 0
    for line in islice(lines, MAX_TOP_LINES):
        if not preamble and line.lower().startswith("ncols "):
            raise UserError(
                "is a raster in Esri's ASCII format, not a table of points. Export it as XYZ."
            )
        joined = dialect.whole_rows([line], lines)
        if dialect.is_row(joined[0]):
            next_lines = list(islice(lines, _SAMPLE_LINES - 1))
            sample = joined + dialect.whole_rows(next_lines, lines)
            _refuse_list_of_codes(preamble + sample)
            lines_above = preamble[-3:]
            if any(map(names_axes, lines_above)):
                return preamble, sample
            start = _end_of_details(sample)
            return preamble + sample[:start], sample[start:]
        preamble += joined
        length += len(joined[0])
        if length > MAX_TOP_LENGTH:
            break
    require("\0" not in "".join(preamble), NOT_TEXT)
    _refuse_list_of_codes(preamble)
    raise UserError(f"holds no points: none of its first {len(preamble)} lines has x, y and z")


def _refuse_list_of_codes(lines: list[str]) -> None:
    if len(lines) > 1 and all(map(_CODE_LINE.fullmatch, lines)):
        raise UserError(
            "holds no points, but a list of labels, as `predict` writes to .txt. It has no "
            "coordinates to compare or to draw: to score a prediction, write it as .las or .laz."
        )


def _short_lines(file: TextIO) -> Iterator[str]:
    """The file's lines. One that is too long is refused before it is read whole."""
    while line := file.readline(MAX_TOP_LINE_LENGTH + 1):
        if len(line) > MAX_TOP_LINE_LENGTH:
            raise UserError(
                f"has a line longer than the limit of {MAX_TOP_LINE_LENGTH:,} characters. "
                "A row must be one point. Is it transposed?"
            )
        yield line


def _end_of_details(sample: list[str]) -> int:
    """The index of the first real row.

    Details such as "Origin,10,20,0" look like rows, but the header comes after them.
    """
    has_passed_header = False
    for index, line in enumerate(sample):
        if dialect.is_row(line):
            if has_passed_header:
                return index
            cells = dialect.split(line, dialect.find_delimiter(line))
            if dialect.is_number(cells[0]):
                return 0
        elif names_axes(line) and not dialect.is_comment(line):
            has_passed_header = True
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
        line_number = self.layout.first_line + 1
        tables = []
        while block := list(islice(lines, _BLOCK_LINES)):
            try:
                tables.append(self._parse_tidy(block))
            except ValueError:
                block = dialect.whole_rows(block, lines)
                tables.extend(self._parse_in_pieces(block, line_number))
            line_number += len(block)
        if len(tables) == 1:
            return tables[0]
        return np.concatenate(tables)

    def _parse_in_pieces(self, block: list[str], line_number: int) -> Iterator[np.ndarray]:
        """Most of an untidy block may still be tidy."""
        for start in range(0, len(block), _PIECE_LINES):
            piece = block[start : start + _PIECE_LINES]
            try:
                table = self._parse_tidy(piece)
            except ValueError:
                table = self._parse_untidy(piece, line_number + start)
            yield table

    def _parse_tidy(self, lines: list[str]) -> np.ndarray:
        """Parse lines with NumPy, or raise a ValueError if it cannot be trusted with them."""
        layout = self.layout
        if layout.decimal_mark == ",":
            if layout.delimiter == ",":
                raise ValueError("only quotes tell the commas apart")
            # Swapped, so that NumPy refuses a point as it would a comma.
            lines = [line.replace(".", "!").replace(",", ".") for line in lines]
        starts_blank = not lines[0].strip()
        if starts_blank or dialect.has_open_quote(lines[-1]):
            raise ValueError("the block may have no rows, or half of one")
        if 0 not in layout.required and any(map(_may_be_comment, lines)):
            raise ValueError("NumPy would take a comment for a row")
        used_columns = None
        if layout.has_tail:
            used_columns = range(layout.width)
        table = np.loadtxt(
            lines,
            self._row_type,
            comments=None,
            delimiter=layout.delimiter,
            usecols=used_columns,
            quotechar='"',
            ndmin=1,
        )
        missing_rows = len(lines) - len(table)
        if missing_rows and missing_rows != lines.count("\n"):
            raise ValueError("an unclosed quote swallowed rows")
        for column in layout.gaps:
            if (table[str(column)] != "").any():
                raise ValueError("a column that was passed over as empty is not")
        columns = [table[str(column)] for column in layout.wanted]
        return np.stack(columns, axis=1)

    @cached_property
    def _row_type(self) -> np.dtype:
        """Unlike `usecols`, a field for every column makes NumPy refuse ragged rows."""
        wanted = set(self.layout.wanted)
        fields = []
        for column in range(self.layout.width):
            value_type = "f8" if column in wanted else "U1"
            fields.append((str(column), value_type))
        return np.dtype(fields)

    def _parse_untidy(self, lines: list[str], first_number: int) -> np.ndarray:
        """Parse lines cell by cell. `first_number` is the first one's line number, for messages."""
        layout = self.layout
        width = len(layout.wanted)
        rows = []
        for number, line in enumerate(lines, first_number):
            if dialect.is_blank(line):
                if line.count(layout.delimiter or "\t") >= 2:
                    rows.append([math.nan] * width)
                    self.empty_rows += 1
                continue
            if self.counts:
                count = dialect.point_count(line)
                if count is not None:
                    self.counts.append(count)
                    continue
            if dialect.is_comment(line) or line == layout.header_line:
                continue
            try:
                rows.append(self._parse_row(line))
            except UserError as error:
                text = line.strip()
                raise UserError(f"line {number} ({text!r:.80}) {error}") from None
        return np.array(rows).reshape(-1, width)

    def _parse_row(self, line: str) -> list[float]:
        layout = self.layout
        cells = self._cells(line)
        for column in layout.gaps:
            if cells[column]:
                raise UserError(f"has a value in a column that is empty above it. {REMEDY}")
        values = []
        for column in layout.required:
            cell = cells[column]
            try:
                values.append(dialect.parse_number(cell, layout.decimal_mark))
            except ValueError:
                raise UserError(
                    f"has {cell!r:.40} where a number belongs. Write numbers as in "
                    "-1.5 or 1.5e3, with one decimal mark throughout and no thousands separators, "
                    "or pick other columns with --columns."
                ) from None
        for column in layout.fields:
            cell = cells[column]
            try:
                values.append(dialect.parse_field(cell, layout.decimal_mark))
            except ValueError:  # a word in a field is no reason to refuse the points
                self.words.setdefault(column, cell)
                values.append(math.nan)
        return values

    def _cells(self, line: str) -> list[str]:
        delimiter = self.layout.delimiter
        width = self.layout.width
        cells = dialect.split(line, delimiter)
        if len(cells) == width:
            return cells
        if self.layout.has_tail and len(cells) > width:
            return cells
        # A # may be part of a text, and tabs may enclose an empty cell.
        literal_cells = dialect.split(line, delimiter or "\t", comments=False)
        if len(literal_cells) == width:
            return literal_cells
        raise UserError(f"has {len(cells)} values, but other rows have {width}. Is it cut off?")


def _may_be_comment(line: str) -> bool:
    return line[0] in ' \t"#/%' and dialect.is_comment(line)
