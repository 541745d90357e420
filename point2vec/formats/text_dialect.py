"""How a text file spells a row: what separates the values, and what counts as a number."""

import re

from point2vec.errors import UserError, require

Delimiter = str | None  # None is any run of spaces and tabs, as in `str.split`

DELIMITERS = (";", ",", None, "\t")
COMMENT_MARKS = ("#", "//", "%")
_NUMBER = re.compile(r"[+-]?((\d+([.,]\d+)*\.?|[.,]\d+)(e[+-]?\d+)?|nan?|inf(inity)?)", re.I)
_QUOTATION = re.compile(r'"([^"]*)"')
_ERROR_CELL = re.compile(r"\s*#(N/A|NV|[A-Z/0]+[!?])[,;\t]")
_THOUSANDS = re.compile(r"[+-]?(0|[1-9]\d{0,2}(,\d{3})*)")
_HALF_A_DECIMAL = re.compile(r"-0|0\d+")


def split(line: str, delimiter: Delimiter) -> list[str]:
    """The cells of a line without their quotes, up to a comment at its end."""
    if '"' not in line:
        return [cell.strip() for cell in line.partition("#")[0].split(delimiter)]
    # Shrink each quotation to one mark, split, and put the quotations back.
    quoted = iter(_QUOTATION.findall(line))
    cells = _QUOTATION.sub('"', line).partition("#")[0].split(delimiter)
    return [re.sub('"', lambda _: next(quoted, '"'), cell).strip() for cell in cells]


def is_filler(line: str) -> bool:
    """Whether a line is a comment or blank. Spreadsheets keep the delimiters of a blank row."""
    content = line.strip(' \t\n,;"\xa0')
    return not content or content.startswith(COMMENT_MARKS)


def check_no_error_cell(line: str, number: int) -> None:
    """A row that starts with a spreadsheet's #N/A or #DIV/0! must not pass for a comment."""
    if _ERROR_CELL.match(line):
        raise UserError(f"line {number} ({line.strip()!r:.80}) starts with a spreadsheet error")


def point_count(line: str) -> int | None:
    """The number on a line that has nothing else, which is how PTS announces its rows."""
    match = re.fullmatch(r"\s*(\d{1,18})[\s,;]*", line)
    return int(match[1]) if match else None


def find_delimiter(row: str) -> Delimiter:
    """The delimiter that yields the most numbers, and then the fewest other cells."""

    def merit(delimiter: Delimiter) -> tuple[int, int]:
        cells = split(row, delimiter)
        return _count_numbers(cells), -len(cells)

    return max(DELIMITERS, key=merit)


def is_row(line: str) -> bool:
    """Whether a line is data. A row with one bad value counts, lest it pass for a title."""
    if is_filler(line):
        return False
    delimiter = find_delimiter(line)
    cells = split(line, delimiter)
    numbers = _count_numbers(cells)
    if len(cells) <= 3 or _NUMBER.fullmatch(cells[0]):
        return numbers >= 2
    is_sentence = delimiter is None and numbers < len(cells) / 2
    return numbers >= 3 and not is_sentence


def has_decimal_commas(values: list[str]) -> bool:
    with_comma = [value for value in values if "," in value]
    if 0 < len(with_comma) < len(values):
        require(
            not all(_THOUSANDS.fullmatch(value) for value in values),
            f"is ambiguous: the comma in {with_comma[0]!r:.40} could mark decimals or thousands. "
            "Save it with decimal points and without thousands separators.",
        )
    return bool(with_comma)


def check_commas_have_one_role(rows: list[list[str]]) -> None:
    """In comma-separated rows, 0,05 is two integers; only -0 or 05 gives the decimal away."""
    cells = [cell for row in rows for cell in row[:6]]
    require(
        len(rows[0]) <= 3
        or any("." in cell or "," in cell for cell in cells)
        or not any(_HALF_A_DECIMAL.fullmatch(cell) for cell in cells),
        "is ambiguous: commas seem to mark both columns and decimals. "
        "Save it with decimal points, or with semicolons between the columns.",
    )


def parse_decimal_comma(value: str) -> float:
    if "." in value:  # beside decimal commas, a point groups thousands or is a mistake
        raise ValueError(value)
    return float(value.replace(",", "."))


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
