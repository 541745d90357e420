"""A set of prepared clouds, which lie end to end in one long record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from point2vec.cloud import Cloud, shared_attributes

_SAMPLE = 100_000


@dataclass
class CloudSet:
    open: Callable[[], Cloud]  # all points of the split, usually as memory maps
    spans: np.ndarray  # (clouds, 2): each one's first row there, and one past its last
    labels: np.ndarray  # (clouds,)
    sources: np.ndarray  # (clouds, 2): each one's file, and its place among that file's clouds
    files: Sequence[str] = ("",)

    @classmethod
    def in_memory(cls, clouds: Sequence[Cloud]) -> Self:
        parts = [cloud.parts for cloud in clouds if cloud.parts is not None]
        joined = partial(
            Cloud,
            np.concatenate([cloud.points for cloud in clouds]),
            parts=np.concatenate(parts) if parts else None,
            attributes={name: np.concatenate(of) for name, of in shared_attributes(clouds).items()},
        )
        ends = np.cumsum([len(cloud.points) for cloud in clouds])
        spans = np.stack([np.r_[0, ends[:-1]], ends], axis=1)
        sources = np.arange(len(clouds))[:, None] * [0, 1]
        return cls(joined, spans, np.array([cloud.label for cloud in clouds]), sources)

    @cached_property
    def _joined(self) -> Cloud:
        return self.open()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the files again; pickling a memory map would copy it.
        return {key: value for key, value in vars(self).items() if key != "_joined"}

    def __len__(self) -> int:
        return len(self.labels)

    def cloud(self, index: int) -> Cloud:
        rows = self._joined.take(slice(*self.spans[index]))
        return replace(rows, points=np.array(rows.points), label=int(self.labels[index]))

    def source(self, index: int) -> tuple[str, int]:
        file, place = self.sources[index].tolist()
        return self.files[file], place

    def sample_attributes(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Their values at a few evenly spaced points of each cloud."""
        attributes = {name: of for name, of in self._joined.attributes.items() if name in names}
        (firsts, ends), count = self.spans.T, max(_SAMPLE // len(self), 1)
        rows = firsts + np.arange(count)[:, None] * (ends - firsts) // count
        return {name: values[rows.ravel()] for name, values in attributes.items()}

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        return replace(
            self,
            spans=self.spans[indices],
            labels=self.labels[indices],
            sources=self.sources[indices],
        )
