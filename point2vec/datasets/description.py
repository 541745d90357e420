"""What a task must know of its data in order to be built."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from point2vec.datasets.catalog import Parts
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.preparation import Axis
from point2vec.errors import require


@dataclass(frozen=True)
class DataDescription:
    up_axis: Axis = "y"
    scale: float | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        return cls(corpus.up_axis, corpus.scale, corpus.class_names, corpus.parts)

    @classmethod
    def given(cls, up_axis: Axis, scale: float | None, classes: Any, parts: Any) -> Self:
        """From the arguments `classes` and `parts` of `from_config`."""
        require(not isinstance(classes, str), "`classes` must be a number or a list of names.")
        names = () if classes is None else tuple(map(str, _listed(classes)))
        require(len(set(names)) == len(names), "`classes` has a name twice.")
        if parts is None:
            return cls(up_axis, scale, names)
        lists = _listed(parts)
        if all(isinstance(label, Integral) for label in lists):  # shared by all categories
            lists = [lists] * max(len(names), 1)
        elif not names:
            names = tuple(map(str, range(len(lists))))
        require(
            len(lists) == max(len(names), 1) and all(len(own) for own in lists),
            "`parts` needs a list of labels for each category.",
        )
        return cls(up_axis, scale, names, tuple(tuple(sorted(map(int, own))) for own in lists))


def _listed(count_or_items: Integral | Iterable[Any]) -> list[Any]:
    if isinstance(count_or_items, Integral):
        return list(range(int(count_or_items)))
    return list(count_or_items)
