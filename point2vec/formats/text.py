"""XYZ, PTS, TXT and CSV: one point a row, below any titles, comments and header."""

from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from point2vec.errors import UserError, require
from point2vec.formats import text_columns as columns
from point2vec.formats import text_dialect as dialect
from point2vec.formats.arrays import check_one_point_a_row
from point2vec.formats.decoding import open_text
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_count, check_line_count

_SAMPLE_LINES = 20  # these decide the layout; a later line that departs from it is an error
_BLOCK_LINES = 20_000
_MAX_PREAMBLE_LINES = 1000


@dataclass(frozen=True)
class _Layout:
    delimiter: dialect.Delimiter
    width: int
    wanted: list[int]  # the columns of x, y, z and any label
    decimal_commas: bool
    has_header: bool

    def parse(self, lines: list[str]) -> np.ndarray:
        """One row of the wanted columns for each line, or a ValueError."""
        # Unlike `usecols`, a field for every column makes NumPy refuse ragged rows.
        fields = [(str(i), "f8" if i in self.wanted else "U1") for i in range(self.width)]
        converters: dict = dict.fromkeys(self.wanted, dialect.parse_decimal_comma)
        table = np.loadtxt(
            lines,
            np.dtype(fields),
            delimiter=self.delimiter,
            converters=converters if self.decimal_commas else None,
            quotechar='"',
            ndmin=1,
        )
        if len(table) != len(lines):  # an unclosed quote swallows rows
            raise ValueError("rows are missing")
        return np.stack([table[str(i)] for i in self.wanted], axis=1)


def read(path: Path, label_column: int | str | None = None) -> Geometry:
    check_line_count(path)
    with open_text(path) as file:
        preamble, first_row = _read_preamble(file)
        counts = [count for count in map(dialect.point_count, preamble) if count is not None]
        check_count(sum(counts))
        sample = [first_row, *islice(file, _SAMPLE_LINES - 1)]
        layout = _find_layout(preamble, sample, label_column)

        lines, line_number, blocks = chain(sample, file), len(preamble) + 1, []
        while block := list(islice(lines, _BLOCK_LINES)):
            blocks.append(_parse_block(block, line_number, layout, counts))
            line_number += len(block)
    table = np.concatenate(blocks)  # (N, 3), or (N, 4) with labels

    require(
        not counts or sum(counts) == len(table),
        f"announces {sum(counts)} points but has {len(table)}. Is it truncated?",
    )
    if not layout.has_header and layout.width > 3:
        check_one_point_a_row(len(table), layout.width)
        require(
            len(table) < 5 or table[0, 0] not in (0, 1) or (np.diff(table[:, 0]) != 1).any(),
            "is ambiguous: its first column seems to number the rows. "
            "Add a header that names x, y and z.",
        )
    return Geometry(table[:, :3], labels=None if label_column is None else table[:, 3])


def _read_preamble(file: TextIO) -> tuple[list[str], str]:
    """The lines above the first row, and that row."""
    preamble: list[str] = []
    for line in islice(file, _MAX_PREAMBLE_LINES):
        if dialect.is_row(line):
            return preamble, line
        preamble.append(line)
        dialect.check_no_error_cell(line, len(preamble))
    raise UserError(f"holds no points: none of its first {len(preamble)} lines has x, y and z")


def _find_layout(preamble: list[str], sample: list[str], label_column: int | str | None) -> _Layout:
    delimiter = dialect.find_delimiter(sample[0])
    rows = [dialect.split(line, delimiter) for line in sample if not dialect.is_filler(line)]
    width, first_line = len(rows[0]), f"line {len(preamble) + 1} ({sample[0].strip():.60})"
    require(width >= 3, f"{first_line} has {width} values, but a point needs x, y and z")
    rows = [row for row in rows if len(row) == width]
    # A delimiter at the end of every row adds an empty column that nobody would count.
    filled = max(3, *(i + 1 for row in rows for i, cell in enumerate(row) if cell))

    names = columns.find_names(preamble, delimiter, filled)
    if names is None:
        require(
            not _is_numbered_header(rows),
            f"is ambiguous: {first_line} could be a point, or a header of column numbers. "
            "Add a header that names x, y and z, or put it in this line's place.",
        )
        if delimiter == ",":
            dialect.check_commas_have_one_role(rows)
    wanted = columns.axis_columns(names)
    if label_column is not None:
        wanted.append(columns.label_index(label_column, names, filled))
    decimal_commas = dialect.has_decimal_commas([row[i] for row in rows for i in wanted])
    return _Layout(delimiter, width, wanted, decimal_commas, has_header=names is not None)


def _is_numbered_header(rows: list[list[str]]) -> bool:
    """Whether 0, 1, 2 stands above fractions, which is how pandas saves unnamed columns."""
    cells = [cell for cell in rows[0] if cell]
    return (
        cells == [str(i) for i in range(len(cells))]
        and len(rows) > 1
        and not any(row[1].lstrip("-").isdigit() for row in rows[1:])
    )


def _parse_block(lines: list[str], start: int, layout: _Layout, counts: list[int]) -> np.ndarray:
    """Parse the lines from number `start` on, and add any further PTS count to `counts`."""
    if not dialect.is_filler(lines[0]):  # NumPy warns about a block without rows
        try:
            return layout.parse(lines)
        except ValueError:
            pass  # only an untidy block pays for a look at each line

    rows = {}
    for number, line in enumerate(lines, start):
        dialect.check_no_error_cell(line, number)
        if counts and (count := dialect.point_count(line)) is not None:
            counts.append(count)  # a PTS file may hold several scans
        elif not dialect.is_filler(line):
            rows[number] = line
    if not rows:
        return np.empty((0, len(layout.wanted)))
    try:
        return layout.parse(list(rows.values()))
    except ValueError as error:
        raise UserError(_first_problem(rows, layout)) from error


def _first_problem(rows: dict[int, str], layout: _Layout) -> str:
    for number, line in rows.items():
        try:
            layout.parse([line])
        except ValueError:
            width = len(dialect.split(line, layout.delimiter))
            cause = (
                f"has {width} values, but the first row has {layout.width}. Is it cut off?"
                if width != layout.width
                else "has a value that is missing or no number. Use one decimal mark throughout, "
                "no thousands separators, and nan for a missing value."
            )
            return f"line {number} ({line.strip()!r:.80}) {cause}"
    return "has a quotation mark that is not closed on its line"
