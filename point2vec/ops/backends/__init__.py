"""The back ends. Each is a module here, named after its library, that implements `Kernels`."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

from torch import Tensor, device


class Kernels(Protocol):
    """Clouds arrive checked, contiguous and float32; indices leave contiguous and int64."""

    def runs_on(self, device: device) -> bool: ...

    def farthest_point_sample(self, points: Tensor, count: int, start: Tensor) -> Tensor: ...

    def knn(self, queries: Tensor, points: Tensor, k: int) -> Tensor: ...

    def ball_query(self, queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor: ...


@dataclass(frozen=True)
class Backend:
    library: str
    default_on: tuple[str, ...] = ()  # device types
    optional: bool = False  # its absence is normal, and gets no warning
    checked_on_first_use: bool = False

    def is_installed(self) -> bool:
        return find_spec(self.library) is not None


# In order of preference. Where no other is a default, torch is used.
BACKENDS = {
    backend.library: backend
    for backend in [
        Backend("triton", default_on=("cuda",), checked_on_first_use=True),
        Backend("pytorch3d", default_on=("cuda",), optional=True, checked_on_first_use=True),
        Backend("numba", default_on=("cpu",)),
        Backend("torch"),
    ]
}
