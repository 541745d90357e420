"""How text spells a table: its numbers, its delimiters, its quotes and its comments."""

import math
import re
import unicodedata
from collections.abc import Iterator

from point2vec.utils.errors import UserError, require

# As Visual C writes NaN and infinity, also when it has rounded them.
_MSVC = r"[+-]?1[.,]#(?:QNAN|SNAN|IND|INF|QNB|QO|IO|J|R|\$)\w{0,30}(?:[+-]\d+)?"
_SPREADSHEET_ERROR = r"#(?:N/A|NV|[A-ZÄÖÜ/0]+[!?])(?=[,;\t|\"]|\s*$)"
_HASHED_NAN = re.compile(rf"{_MSVC}|(?<!\w){_SPREADSHEET_ERROR}")
_MISSING = re.compile(r"|n/?a|null|none|[-?.]|[+-]?[qs]?nanq?(\(\w*\))?", re.IGNORECASE)
# (1.5), 1.5- and 1.5D3 count, so that their rows are refused and do not pass for titles.
_DIGITS = r"(\d+([.,'\u2019\xa0\u202f]\d+)*\.?|[.,]\d+)([ed][+-]?\d+)?"
_NUMBER = re.compile(rf"[+\u2212-]?({_DIGITS}|nan?|inf(inity)?)|\({_DIGITS}\)|{_DIGITS}-", re.I)
_WHOLE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+")
_GROUPED = {
    ".": re.compile(r"[+-]?\d{1,3}(([ ']\d{3})+(\.\d*)?|(,\d{3})+\.\d*)"),
    ",": re.compile(r"[+-]?\d{1,3}(([ ']\d{3})+(,\d*)?|(\.\d{3})+,\d*)"),
}

Delimiter = str | None  # None is any run of spaces and tabs, as in `str.split`

_DELIMITERS = (";", ",", None, "\t", "|")
_COMMENT_MARKS = ("#", "//", "%", "```")
_MAX_LINES_OF_A_CELL = 100
_OPENING_QUOTE = r'(?<![^\s,;|])"'  # elsewhere it means inches
_QUOTATION = re.compile(rf'{_OPENING_QUOTE}((?:[^"]|"")*+)"')
_COMMENT_AFTER_ROW = re.compile(r"(?<=[\s\d])#")
_NO_BREAK_IN_NUMBER = re.compile(r"(?<=\d)[\xa0\u202f](?=\d{3}(?![\d.]))")
_THOUSANDS = re.compile(r"[+-]?(0|[1-9]\d{0,2}(,\d{3})*)")
_HALF_A_DECIMAL = re.compile(r"-0|0\d+")


def respell_nans(line: str) -> str:
    """Write Visual C's 1.#QNAN and a spreadsheet's #N/A as nan, lest they pass for comments."""
    if "#" not in line:
        return line
    return _HASHED_NAN.sub("nan", line)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_grouped(cell: str, decimal_mark: str) -> bool:
    """Whether a number has marks between its thousands that cannot be taken for anything else."""
    return bool(_GROUPED[decimal_mark].fullmatch(cell))


def parse_number(cell: str, decimal_mark: str = ".") -> float:
    """A cell's value, NaN if it is missing, or a ValueError."""
    try:
        return _parse_plain(cell, decimal_mark)
    except ValueError:
        if is_missing(cell):
            return math.nan
    cell = unicodedata.normalize("NFKC", cell)
    cell = cell.replace("\N{MINUS SIGN}", "-")
    cell = cell.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if is_grouped(cell, decimal_mark):
        cell = re.sub(rf"[^\d{decimal_mark}-]", "", cell)
    return _parse_plain(cell, decimal_mark)


def parse_field(cell: str, decimal_mark: str) -> float:
    """Like `parse_number`, once the coordinates have shown the file's decimal mark."""
    try:
        return parse_number(cell, decimal_mark)
    except ValueError:
        other_mark = "," if decimal_mark == "." else "."
        if _WHOLE_THOUSANDS.fullmatch(cell):
            return float(cell.replace(other_mark, ""))
        return parse_number(cell, other_mark)


def _parse_plain(cell: str, decimal_mark: str) -> float:
    # Beside decimal commas, a point groups thousands or is a mistake. Python would allow 1_000.
    if "_" in cell or (decimal_mark == "," and "." in cell):
        raise ValueError(cell)
    return float(cell.replace(decimal_mark, "."))


def split(line: str, delimiter: Delimiter, comments: bool = True) -> list[str]:
    """The cells of a line without their quotes, and up to a comment at its end."""
    if delimiter is None and line.isascii() and "#" not in line and '"' not in line:
        return line.split()
    line = respell_nans(line)
    if not line.isascii() and "\t" in line:
        line = _NO_BREAK_IN_NUMBER.sub("", line)

    # Shrink each quotation to one mark, split, and put the quotations back.
    quotations = []
    if '"' in line:
        quotations = _QUOTATION.findall(line)
        line = _QUOTATION.sub("\x01", line)
    if comments and "#" in line:
        before_comment = _COMMENT_AFTER_ROW.split(line, maxsplit=1)[0]
        if re.search(r"[\d\x01]", before_comment):  # "Point #3" is a name
            line = before_comment
    cells = line.split(delimiter)
    if quotations:
        texts = iter(quotations)
        cells = [re.sub("\x01", lambda _: next(texts, ""), cell) for cell in cells]
    return [cell.strip() for cell in cells]


def has_open_quote(line: str) -> bool:
    """Whether a quoted cell goes on in the next line. A stray mark in a title does not."""
    are_marks_paired = line.count('"') % 2 == 0
    if are_marks_paired or is_comment(line):
        return False
    without_quotations = _QUOTATION.sub("0", line)
    opening = re.search(_OPENING_QUOTE, without_quotations)
    if opening is None:
        return False
    before = without_quotations[: opening.start()]
    starts_a_cell = re.search(r"(^|[,;\t|\d]) *$", before) is not None
    return starts_a_cell and "#" not in before


def whole_rows(lines: list[str], following: Iterator[str]) -> list[str]:
    """Join a quoted cell of several lines, if need be with `following` lines.

    Blank lines stand in for those that were joined, so that the rest keep their numbers.
    """
    rows = []
    remaining = iter(lines)
    for line in remaining:
        joined = 0
        while has_open_quote(line):
            next_line = next(remaining, None) or next(following, None)
            if next_line is None or joined == _MAX_LINES_OF_A_CELL or _is_swallowed_row(next_line):
                raise UserError(f"has a quotation mark that is not closed, in {line.strip()!r:.80}")
            line = f"{line.rstrip()} {next_line}"
            joined += 1
        rows.append(line)
        rows.extend(["\n"] * joined)
    return rows


def _is_swallowed_row(line: str) -> bool:
    """Whether a line within a quotation looks like a row of its own."""
    inside, _, _ = line.partition('"')
    if not is_row(inside):
        return False
    delimiter = find_delimiter(inside)
    cells = split(inside, delimiter)
    return _count_numbers(cells, delimiter) >= 3


def is_comment(line: str) -> bool:
    return respell_nans(line).lstrip(' \t"\xa0').startswith(_COMMENT_MARKS)


def is_blank(line: str) -> bool:
    """Spreadsheets keep the delimiters of a blank row."""
    return not line.strip(' \t\n,;|"\xa0\x1a')


def point_count(line: str) -> int | None:
    """The number on a line that has nothing else, which is how PTS announces its rows."""
    match = re.fullmatch(r" *(?:\t *)?(\d{1,18})[\s,;]*", line)
    return int(match[1]) if match else None


def find_delimiter(row: str) -> Delimiter:
    """The delimiter that yields the most numbers, and then the fewest other cells."""

    def score(delimiter: Delimiter) -> tuple[int, int]:
        cells = split(row, delimiter)
        return _count_numbers(cells, delimiter), -len(cells)

    delimiters = [mark for mark in _DELIMITERS if mark is None or mark in row]
    return max(delimiters, key=score)


def is_row(line: str) -> bool:
    """Whether a line is data. A row with one bad value counts, lest it pass for a title."""
    if is_comment(line) or is_blank(line):
        return False
    delimiter = find_delimiter(line)
    cells = split(line, delimiter)
    numbers = _count_numbers(cells, delimiter)
    if len(cells) <= 3 or is_number(cells[0]):
        return numbers >= 2
    is_mostly_words = numbers < len(cells) / 2
    is_sentence = delimiter is None and is_mostly_words
    return numbers >= 3 and not is_sentence


def find_decimal_mark(values: list[str]) -> str:
    with_comma = [value for value in values if "," in value]
    if not with_comma:
        return "."
    for value in with_comma:
        if is_grouped(value.strip("\N{MINUS SIGN}"), "."):
            return "."
    some_lack_a_comma = len(with_comma) < len(values)
    if some_lack_a_comma and all(_THOUSANDS.fullmatch(value) for value in values):
        raise UserError(
            f"is ambiguous: the comma in {with_comma[0]!r:.40} could mark decimals or thousands. "
            "Save it with decimal points and without thousands separators."
        )
    return ","


def check_commas_have_one_role(rows: list[list[str]]) -> None:
    """In comma-separated rows, 0,05 is two integers; only -0 or 05 gives the decimal away."""
    if len(rows[0]) <= 3:
        return
    cells = []
    for row in rows:
        cells += row[:6]
    if any("." in cell or "," in cell for cell in cells):
        return
    require(
        not any(_HALF_A_DECIMAL.fullmatch(cell) for cell in cells),
        "is ambiguous: commas seem to mark both columns and decimals. "
        "Save it with decimal points, or with semicolons between the columns.",
    )


def _count_numbers(cells: list[str], delimiter: Delimiter) -> int:
    if delimiter == ";":  # only here can a space in 1 234,5 be told from a delimiter
        cells = [cell.replace(" ", "") if is_grouped(cell, ",") else cell for cell in cells]
    return sum(map(is_number, cells))
