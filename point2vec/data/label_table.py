"""Each file's class, and perhaps its split, from a table such as labels.csv.

The folder's own file names guide the reading: the right separator is the one that sets them apart.
"""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from point2vec.data.catalog import SPLIT_NAMES, Place
from point2vec.data.targets import as_numbers, require_classes
from point2vec.formats import SUFFIXES, read_text
from point2vec.formats.attributes import bare, letters_of
from point2vec.formats.base import blaming
from point2vec.utils.errors import UserError, require

MAX_BYTES = 64 * 2**20
_NO_VALUE = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL")  # as R, Excel, pandas and SQL write it
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")

_SEPARATORS = ",;\t| "
_SAMPLED_ROWS, _SAMPLED_LETTERS = 1000, 200_000
# Each column's usual headers, in letters only. An earlier group wins over a later one.
_FILE_HEADERS = (("file", "filename", "filepath", "path"), ("name", "id", "fileid"))
_CLASS_HEADERS = (
    ("class", "label", "classname", "labelname", "classes", "labels"),
    ("category", "target", "species", "type", "classid", "labelid"),
)
_SPLIT_HEADERS = (("split", "set", "subset", "partition"),)
_REMEDY = "Begin the table with the header `file,class` or `file,class,split`."


class FileNames:
    """`chairs/1.ply` answers to `1.ply`, `1`, `chairs/1` and `C:\\scans\\Chairs\\1.PLY`."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.example = files[0].name if files else ""
        self._by_whole_name: dict[str, list[Path]] = defaultdict(list)
        self._by_tail: dict[str, list[Path]] = defaultdict(list)
        depth = len(root.parts)
        self._deepest = max((len(path.parts) - depth for path in files), default=0)
        for path in files:
            name = _plain("/".join(path.parts[depth:])).casefold()
            for spelling in (name, name.rpartition(".")[0]):
                self._by_whole_name[spelling].append(path)
                for tail in _tails(spelling)[1:]:
                    self._by_tail[tail].append(path)

    def find(self, name: str) -> list[Path]:
        """The files that fit best. There are several if the name is ambiguous."""
        name = _plain(name)
        whole = name.casefold()
        found = self._by_whole_name.get(whole) or self._by_tail.get(whole)
        for tail in _tails("/".join(whole.rsplit("/", self._deepest)[1:])):
            found = found or self._by_whole_name.get(tail)
        if found and len(found) > 1:  # they may differ in letter case
            return [path for path in found if _is_spelt(path, name)] or found
        return found or []


def _plain(name: str) -> str:
    """macOS stores accents as separate characters, and Windows writes backslashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _tails(name: str) -> list[str]:
    """a/b/c -> a/b/c, b/c, c"""
    parts = name.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _is_spelt(path: Path, name: str) -> bool:
    spellings = (f"/{_plain(form.as_posix())}" for form in (path, path.with_suffix("")))
    return any(own.endswith(f"/{name}") or f"/{name}".endswith(own) for own in spellings)


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Label(NamedTuple):
    line: int
    file: str
    class_name: str
    split: str | None


def locate(name: str, root: Path) -> Path:
    """A relative name is looked up in the working folder, and then in the data folder."""
    given = Path(name).expanduser()
    table = given if given.is_file() else root / given
    require(table.is_file(), f"{name}: there is no such table of labels, here or in {root}.")
    require(table.suffix.lower() not in _WORKBOOKS, f"{table}: is a workbook. Save it as CSV.")
    require(
        table.stat().st_size <= MAX_BYTES,
        f"{table}: is over {MAX_BYTES // 2**20} MB, which is too large for a table of labels.",
    )
    return table


def without_table(files: list[Path], table: Path) -> list[Path]:
    """A table in the data folder has a cloud's suffix."""
    return [path for path in files if path.name != table.name or path.resolve() != table.resolve()]


def read_labels(
    table: Path, root: Path, files: list[Path], target: str | None = None
) -> tuple[dict[Path, Place], list[str]]:
    """Each file's place, and a problem for each file that only the table or the folder has.

    With a `target`, the places have that column's numbers, and no classes.
    """
    text, names = read_text(table), FileNames(root, files)
    labels: dict[Path, Label] = {}
    problems, what = [], target or "class"
    with blaming(table):
        title, parsed = _parse_labels(text, names, target)
        for label in parsed:
            if not (found := names.find(label.file)):
                problems.append(f"{table}, line {label.line}: {label.file!r} is not in {root}.")
                continue
            require(
                len(found) == 1,
                f"line {label.line}: {label.file!r} could be {' or '.join(map(str, found[:3]))}. "
                "Give its path within the data folder, with the suffix.",
            )
            first = labels.setdefault(found[0], label)
            require(
                (first.class_name, first.split) == (label.class_name, label.split),
                f"lines {first.line} and {label.line} disagree about {label.file!r}. Delete one.",
            )
        classed = {path: one for path, one in labels.items() if one.class_name not in _NO_VALUE}
        require(classed, f"gives no file a {what}.")
        places = {path: _place(classed[path]) for path in files if path in classed}
        if target is not None:
            cells = [(classed[path].line, classed[path].class_name) for path in places]
            pairs = zip(places.items(), as_numbers(cells, target), strict=True)
            places = {path: Place(place.split, None, number) for (path, place), number in pairs}
        else:
            is_titled = letters_of(title) in {*_CLASS_HEADERS[0], *_CLASS_HEADERS[1]} - {"target"}
            require_classes([one.class_name for one in classed.values()], title, is_titled)
            _check_spellings(list(classed.values()))
    for path in files:
        if path not in labels:
            problems.append(f"{path}: is not in {table}.")
        elif path not in places:
            problems.append(f"{path}: has no {what} at line {labels[path].line} of {table}.")
    return places, problems


def _check_spellings(labels: list[Label]) -> None:
    """`Chair` beside `chair`, or `1.0` beside `1`, is likelier a slip than a second class."""
    seen: dict[str, Label] = {}
    for label in labels:
        require(
            not _INVISIBLE.search(label.class_name),
            f"line {label.line}: the class {label.class_name!r} holds an invisible control "
            "character. Delete it.",
        )
        words = unicodedata.normalize("NFKC", label.class_name).casefold().split()
        first = seen.setdefault(re.sub(r"^(\d+)\.0+$", r"\1", " ".join(words)), label)
        require(
            first.class_name == label.class_name,
            f"the class {first.class_name!r} at line {first.line} is spelt {label.class_name!r} "
            f"at line {label.line}. Spell a class in one way.",
        )


def _place(label: Label) -> Place:
    if label.split is None:
        return Place(None, label.class_name)
    require(
        label.split.casefold() in SPLIT_NAMES,
        f"line {label.line}: the split is {label.split!r}, and must be train, val or test.",
    )
    return Place(SPLIT_NAMES[label.split.casefold()], label.class_name)


def _parse_labels(text: str, files: FileNames, target: str | None) -> tuple[str, list[Label]]:
    """The header of the column of labels, if it has one, and the rows."""
    header, rows = _header_and_body(list(_rows(text, _separator(text, files))), files)
    titles = [*map(letters_of, header)]
    file = _file_column(rows, files, titles)
    others = sorted({i for row in rows for i, cell in enumerate(row.cells) if cell} - {file})
    others = [column for column in others if not _counts_rows(rows, column)] or others
    name = _target_column(header, target) if target else _titled(titles, _CLASS_HEADERS, "class")
    split = _titled(titles, _SPLIT_HEADERS, "split")
    if split is None and (name is not None or len(others) > 1):
        split = next((i for i in others[::-1] if i != name and _holds_splits(rows, i)), None)
    if name is None:
        left = [column for column in others if column != split]
        require(left, f"has no column of classes. {_REMEDY}")
        require(len(left) == 1, f"has {len(left)} columns that could be the class. {_REMEDY}")
        name = left[0]
    return Row(0, header).cell(name), [
        Label(row.line, row.cell(file), row.cell(name), None if split is None else row.cell(split))
        for row in rows
    ]


def _target_column(header: list[str], target: str) -> int:
    """`height` finds `Height (m)`."""
    for spell in (str, letters_of, lambda title: letters_of(bare(title))):
        if found := [place for place, title in enumerate(header) if spell(title) == spell(target)]:
            require(len(found) == 1, f"has {len(found)} columns called {target}. Rename one.")
            return found[0]
    has = f"Its columns: {', '.join(header):.200}." if header else "Give it a header."
    raise UserError(f"has no column {target}. {has}")


def _rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that hold something, without padding or empty cells at their ends."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            cells = [_plain_cell(cell) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if "".join(cells).strip("-=:+`"):  # a rule under the header holds nothing either
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise UserError(f"has a quote that is not closed before line {reader.line_num}.") from error


def _plain_cell(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip().strip("\u200b\ufeff")
    if quoted := re.fullmatch(r"""'(.*)'|“(.*)”|="(.*)"|'([-=+@].*)""", cell):
        return quoted[quoted.lastindex or 0]  # the last two keep text from becoming a formula
    return cell


def _separator(text: str, files: FileNames) -> str:
    """Judged by the table's start, so that a large file of another kind is refused quickly."""
    start = text[:_SAMPLED_LETTERS]
    counts: Counter[str] = Counter()
    for separator in _SEPARATORS:
        with suppress(UserError):  # an open quote, which reading the whole table will report
            for row in islice(_rows(start, separator), _SAMPLED_ROWS):
                counts[separator] += len(row.cells) > 1 and any(map(files.find, row.cells))
    require(
        counts.total(),
        "has no row with both a class and a file of the data folder near its top. Each row needs "
        f"a file's name, such as {files.example}, or its path in that folder, and then its class.",
    )
    return max(_SEPARATORS, key=counts.__getitem__)


def _header_and_body(rows: list[Row], files: FileNames) -> tuple[list[str], list[Row]]:
    """Titles lie above the header. Comments, and repeats of the header, may lie anywhere."""

    def is_data(row: Row) -> bool:
        return any(map(files.find, row.cells))

    first = next((i for i, row in enumerate(rows) if len(row.cells) > 1 and is_data(row)), 0)
    # The first rows may name files that are missing. They are no header, and must be reported.
    values = {cell for row in rows[first:] if is_data(row) for cell in row.cells if cell}
    while first and _looks_like_data(rows[first - 1], values):
        first -= 1
    header = next((row.cells for row in rows[:first][::-1] if len(row.cells) > 1), [])
    body = [
        row
        for row in rows[first:]
        if row.cells != header and (not row.cells[0].startswith("#") or files.find(row.cells[0]))
    ]
    is_for_columns = any(len(row.cells) <= len(header) for row in body[:_SAMPLED_ROWS])
    if header and not is_for_columns and all(row.cells[0].isdecimal() for row in body):
        header = ["", *header]  # R gives its row numbers no header
    for row in body if is_for_columns else []:
        require(
            len(row.cells) <= len(header),
            f"line {row.line} has more cells than the header. Put a name that holds the separator "
            "in double quotes.",
        )
    return header, body


def _looks_like_data(row: Row, values: set[str]) -> bool:
    if row.cells[0].startswith("#"):
        return False
    names_a_cloud = any(PurePath(cell).suffix.lower() in SUFFIXES for cell in row.cells)
    return names_a_cloud if len(row.cells) == 1 else names_a_cloud or bool(values & {*row.cells})


def _titled(titles: list[str], groups: tuple[tuple[str, ...], ...], role: str) -> int | None:
    for group in groups:
        found = [column for column, title in enumerate(titles) if title in group]
        require(
            len(found) < 2,
            f"the columns {' and '.join(titles[i] for i in found)} could each be the {role}. "
            "Rename or delete all but one.",
        )
        if found:
            return found[0]
    return None


def _file_column(rows: list[Row], files: FileNames, titles: list[str]) -> int:
    """One that names many different files. A class's or row's number can name one by accident."""
    cells = {pair for row in rows[:_SAMPLED_ROWS] for pair in enumerate(row.cells)}
    counts = Counter(column for column, cell in cells if files.find(cell))
    require(counts, f"names no file of the data folder in its first {_SAMPLED_ROWS:,} rows.")
    best = sorted(column for column, count in counts.items() if 2 * count > max(counts.values()))
    for group in _FILE_HEADERS:
        if titled := [i for i in best if i < len(titles) and titles[i] in group]:
            return max(titled, key=counts.__getitem__)
    best = [column for column in best if not _counts_rows(rows, column)] or best
    require(len(best) == 1, f"has {len(best)} columns that could be the file. {_REMEDY}")
    return best[0]


def _counts_rows(rows: list[Row], column: int) -> bool:
    """pandas and R write the rows' numbers first."""
    cells = [row.cell(column) for row in rows]
    return column == 0 and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _holds_splits(rows: list[Row], column: int) -> bool:
    return all(row.cell(column).casefold() in SPLIT_NAMES for row in rows)
