"""The one record of a cloud: what a file gives, a data set holds and a batch stacks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class Cloud:
    """Points, and all that is known about them.

    Attributes:
        points: (N, 3). From a file they are float64, finite, and in its own order and frame.
        label: The class of the whole cloud, or -1.
        parts: A whole-number label for each point, (N,), if there is one.
        attributes: Further fields by name, such as `color`, each with a row for each point.
        kind: `mesh` if the points are samples of a file's surface.
        finite: Which of a file's rows became points. None if all did.
        name: What messages call it, such as its file's path.
        metres: The length of a unit of x and y, and of z, as the file states. None for degrees.
    """

    points: np.ndarray
    label: int = UNLABELLED
    parts: np.ndarray | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    kind: Literal["points", "mesh"] = "points"
    finite: np.ndarray | None = None
    name: str = ""
    metres: tuple[float | None, float | None] = (1.0, 1.0)

    def take(self, rows: np.ndarray | slice) -> Self:
        """The same cloud with these rows only, in everything that has a row for each point."""
        return replace(
            self,
            points=self.points[rows],
            parts=None if self.parts is None else self.parts[rows],
            attributes={name: values[rows] for name, values in self.attributes.items()},
            finite=None,
        )


def shared_attributes(clouds: Sequence[Cloud]) -> dict[str, list[np.ndarray]]:
    """Each cloud's values of the numeric attributes that all have, in the same shape."""
    shared = {}
    for name in clouds[0].attributes:
        of_each = [cloud.attributes[name] for cloud in clouds if name in cloud.attributes]
        is_numeric = all(values.dtype.kind in "biuf" for values in of_each)
        if len(of_each) == len(clouds) and is_numeric and len({v.shape[1:] for v in of_each}) == 1:
            shared[name] = of_each
    return shared
