"""Lines of numbers that may differ in length, such as a mesh's faces."""

import numpy as np

from point2vec.errors import UserError
from point2vec.formats.records import parse_words, runs


class TextRows:
    """Takes values from the left of all lines at once."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        try:
            table = np.loadtxt(lines, comments=None, ndmin=2)
            self._values, lengths = table.ravel(), np.full(len(lines), table.shape[1])
        except ValueError:
            rows = [parse_words(line.split()) for line in lines]
            self._values = np.array([value for row in rows for value in row])
            lengths = np.array([len(row) for row in rows])
        self._ends = np.cumsum(lengths)
        self.left = lengths  # how many values each line has yet to give

    def next_values(self, may_lack: bool = False) -> np.ndarray:
        """One value of each line. With `may_lack`, a line that has ended gives NaN."""
        has_more = self.left > 0
        self._check(has_more | may_lack)
        values = np.where(has_more, self._values.take(self._ends - self.left, mode="clip"), np.nan)
        self.left = self.left - has_more
        return values

    def next_lists(self) -> tuple[np.ndarray, np.ndarray]:
        """A list of each line, written as its length and values. All values, and the lengths."""
        lengths = self.next_values()
        self._check((lengths >= 0) & (lengths <= self.left) & (lengths % 1 == 0))
        sizes = lengths.astype(np.int64)
        values = self._values[runs(self._ends - self.left, sizes)]
        self.left = self.left - sizes
        return values, sizes

    def _check(self, is_sound: np.ndarray) -> None:
        if not is_sound.all():
            line = self._lines[is_sound.argmin()]
            raise UserError(f"is truncated or damaged: the line {line!r:.60} lacks values")
