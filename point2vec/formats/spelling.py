"""Numbers as programs and spreadsheets spell them."""

import math
import re
import unicodedata

_MSVC = (
    r"[+-]?1[.,]#(?:QNAN|SNAN|IND|INF|QNB|QO|IO|J|R|\$)\w{0,30}(?:[+-]\d+)?"  # also when rounded
)
_SPREADSHEET_ERROR = r"#(?:N/A|NV|[A-ZÄÖÜ/0]+[!?])(?=[,;\t|\"]|\s*$)"
_HASHED_NAN = re.compile(rf"{_MSVC}|(?<!\w){_SPREADSHEET_ERROR}")
_MISSING = re.compile(r"|n/?a|null|none|[-?.]|[+-]?[qs]?nanq?(\(\w*\))?", re.IGNORECASE)
_DIGITS = r"(\d+([.,'\u2019\xa0\u202f]\d+)*\.?|[.,]\d+)([ed][+-]?\d+)?"
_NUMBER = re.compile(rf"[+\u2212-]?({_DIGITS}|nan?|inf(inity)?)|\({_DIGITS}\)|{_DIGITS}-", re.I)
_WHOLE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+")
_GROUPED = {
    ".": re.compile(r"[+-]?\d{1,3}(([ ']\d{3})+(\.\d*)?|(,\d{3})+\.\d*)"),
    ",": re.compile(r"[+-]?\d{1,3}(([ ']\d{3})+(,\d*)?|(\.\d{3})+,\d*)"),
}


def respell_nans(line: str) -> str:
    """Write Visual C's 1.#QNAN and a spreadsheet's #N/A as nan, lest they pass for comments."""
    return _HASHED_NAN.sub("nan", line) if "#" in line else line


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
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'")
    if negative := re.fullmatch(r"\((\d.*)\)|(\d.*)-", cell):  # as accountants write it
        cell = f"-{negative[1] or negative[2]}"
    if is_grouped(cell, decimal_mark):
        cell = re.sub(rf"[^\d{decimal_mark}-]", "", cell)
    return _parse_plain(cell.lower().replace("d", "e"), decimal_mark)  # Fortran's 1.5D+03


def parse_field(cell: str, decimal_mark: str) -> float:
    """Like `parse_number`, once the coordinates have shown the file's decimal mark."""
    try:
        return parse_number(cell, decimal_mark)
    except ValueError:
        other_mark = "," if decimal_mark == "." else "."
        if _WHOLE_THOUSANDS.fullmatch(cell):
            return float(cell.replace(other_mark, ""))
        return parse_number(cell, other_mark)


def parse_word(word: str) -> float:
    """For formats that never group thousands, so that a comma can only mark decimals."""
    return parse_number(word.replace(",", "."))


def _parse_plain(cell: str, decimal_mark: str) -> float:
    # Beside decimal commas, a point groups thousands or is a mistake. Python would allow 1_000.
    if "_" in cell or (decimal_mark == "," and "." in cell):
        raise ValueError(cell)
    return float(cell.replace(decimal_mark, "."))
