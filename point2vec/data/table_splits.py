"""Finds the columns of a table that give each row's split, and reads them.

A column that is meant as the split is obeyed or refused. If it were passed over, a random split
would put rows that are marked for testing into the training set.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from point2vec.data.catalog import SPLIT_NAMES, UNCLEAR_SPLITS
from point2vec.data.table_layout import Row, Table
from point2vec.formats.attributes import letters_of
from point2vec.utils.errors import UserError, require

_TITLES = ("split", "set", "subset", "partition")
_SUFFIX = re.compile(r"(set|split|data|flag)$")  # as in "training set"
_FLAG_PREFIX = re.compile(r"^(is|in|for|usefor|usedfor)")
_FLAG_SPLITS = SPLIT_NAMES | {"holdout": "test", "heldout": "test"}
_YES = ("1", "1.0", "true", "t", "yes", "y", "x", "wahr", "ja", "vrai", "oui")
_NO = ("0", "0.0", "false", "f", "no", "n", "falsch", "nein", "faux", "non")
_FEW = 10  # different cells; a column with more holds free text


@dataclass(frozen=True)
class _Flag:
    """A column such as `is_test`."""

    column: int
    split: str
    is_blank_no: bool  # as in a column of crosses


@dataclass(frozen=True)
class SplitColumns:
    """One column with the splits' names, or else columns of flags, or else neither."""

    table: Table
    named: int | None = None
    flags: list[_Flag] = field(default_factory=list)

    @property
    def columns(self) -> list[int]:
        if self.named is not None:
            return [self.named]
        return [flag.column for flag in self.flags]

    def split_of(self, row: Row) -> str | None:
        if self.named is not None:
            return self._by_name(row, self.named)
        if self.flags:
            return self._by_flags(row)
        return None

    def _by_name(self, row: Row, column: int) -> str:
        cell = row.cell(column)
        split = SPLIT_NAMES.get(cell) or SPLIT_NAMES.get(_word(cell))
        if split is None:
            raise UserError(
                f"line {row.line}: the split is {cell!r:.40}, and must be train, val or test. "
                f"Correct it, or delete the column {self.table.name_of(column)} if it is no split."
            )
        return split

    def _by_flags(self, row: Row) -> str:
        marked = set()
        for flag in self.flags:
            if self._is_set(flag, row):
                marked.add(flag.split)
        if len(marked) > 1:
            splits = " and ".join(sorted(marked))
            raise UserError(f"line {row.line}: is marked for {splits}. Choose one split.")
        if marked:
            return marked.pop()
        flagged = {flag.split for flag in self.flags}
        for split in ("train", "test"):
            if split not in flagged:
                return split
        raise UserError(f"line {row.line}: is marked for no split. Mark one, or delete the row.")

    def _is_set(self, flag: _Flag, row: Row) -> bool:
        cell = row.cell(flag.column)
        answer = cell.casefold()
        is_no = answer in _NO or (flag.is_blank_no and not answer)
        if not is_no and answer not in _YES:
            name = self.table.name_of(flag.column)
            raise UserError(
                f"line {row.line}: its {name} is {cell!r:.40}. That column gives the split, "
                "so write true or false."
            )
        return not is_no


def find_split_columns(table: Table, spare_columns: list[int]) -> SplitColumns:
    """By a column's title, or else by the cells of the columns that have no other use."""
    titled = table.titled_column([_TITLES], "split")
    if titled is not None:
        return SplitColumns(table, titled)
    columns = [column for column in spare_columns if _holds_splits(table, column)]
    if columns:
        return SplitColumns(table, _the_only_split(table, columns))
    flags = []
    for column in spare_columns:
        flag = _as_flag(table, column)
        if flag is not None:
            flags.append(flag)
    return SplitColumns(table, flags=flags)


def _word(cell: str) -> str:
    return _SUFFIX.sub("", letters_of(cell))


def _word_counts(table: Table, column: int) -> Counter[str]:
    """Of the cells that are filled in."""
    counts: Counter[str] = Counter()
    for cell, count in Counter(table.cells(column)).items():
        if cell:
            counts[_word(cell)] += count
    return counts


def _holds_splits(table: Table, column: int) -> bool:
    """Whether it is meant to name splits, even if some of its cells name none."""
    counts = _word_counts(table, column)
    names = counts.keys() & SPLIT_NAMES.keys()
    if names <= {"valid"}:  # which is as likely the opposite of "invalid"
        return False
    names.update(counts.keys() & UNCLEAR_SPLITS)
    named_rows = sum(counts[name] for name in names)
    if 2 * named_rows >= counts.total():
        return True
    if len(counts) > _FEW:
        return False
    return len(names) > 1 or len(counts) == 2


def _the_only_split(table: Table, columns: list[int]) -> int:
    """A column of nothing but splits wins over one that may hold classes, such as train and bus."""
    pure_columns = []
    for column in columns:
        words = set(_word_counts(table, column))
        if words.issubset(SPLIT_NAMES):
            pure_columns.append(column)
    columns = pure_columns or columns
    versions = {tuple(table.cells(column)) for column in columns}
    names = " and ".join(table.name_of(column) for column in columns)
    require(
        len(versions) == 1,
        f"the columns {names} could each be the split. Give the right one the header `split`.",
    )
    return columns[0]


def _as_flag(table: Table, column: int) -> _Flag | None:
    title = _word(table.title(column))
    name = _FLAG_PREFIX.sub("", title)
    if name not in _FLAG_SPLITS or title == "valid":
        return None
    answers = [cell.casefold() for cell in table.cells(column) if cell]
    yes_count = 0
    no_count = 0
    for answer in answers:
        if answer in _YES:
            yes_count += 1
        elif answer in _NO:
            no_count += 1
    are_mostly_flags = 2 * (yes_count + no_count) >= len(answers)
    has_prefix = name != title
    if not has_prefix and not are_mostly_flags:
        return None  # such as the results of a test
    require(
        name != "valid",
        f"the column {table.name_of(column)} may mark the validation split, or usable files. "
        "Call it is_val or is_usable.",
    )
    return _Flag(column, _FLAG_SPLITS[name], is_blank_no=no_count == 0)
