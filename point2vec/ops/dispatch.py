"""How a call reaches a back end: the operators, the choice of a back end, and the check of one.

A back end is the module `<library>_backend` of this package. It has the `DEVICES` and the three
functions of `torch_backend`. Clouds reach it checked, contiguous and float32, and indices leave it
contiguous and int64.
"""

from __future__ import annotations  # pytorch3d is tested under Python 3.9

import importlib
import os
import timeit
from functools import cache, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from point2vec.utils.errors import UserError, warn

BACKENDS = ("triton", "pytorch3d", "numba", "torch")  # by their libraries
DEFAULTS = {"cuda": ("triton", "pytorch3d"), "cpu": ("numba",)}  # in order, and after them torch
OPTIONAL = ("pytorch3d",)  # whose absence is normal, and gets no warning
CHECKED_ON_FIRST_USE = ("triton", "pytorch3d")
ENVIRONMENT_VARIABLE = "POINT2VEC_BACKEND"
CLOUD_SIZES = (1000, 8200)  # checked: kernels take another path for clouds that outgrow registers
CLOUDS, POINTS, PATCHES, PATCH_SIZE = 32, 1024, 64, 32  # timed: one batch's grouping
TIMED_RUNS = 4  # the best counts, since the first may compile


# The operators `torch.ops.point2vec.*`, which torch.compile treats as opaque calls. Everything that
# cannot be traced happens inside them: choosing a back end and reading values.


def _sample(points: Tensor, count: int, start: Tensor | None, backend: str | None) -> Tensor:
    kernels = load_backend(choose_backend_name(backend, points.device))
    if len(points) == 0:
        return _empty_sample(points, count)
    (points,) = _as_geometry(points=points)
    return kernels.farthest_point_sample(points, count, _as_start(start, points))


def _search(op: str, queries: Tensor, points: Tensor, k: int, *rest: Any) -> Tensor:
    *radius, backend = rest
    kernels = load_backend(choose_backend_name(backend, points.device))
    if queries.numel() == 0:
        return _empty_groups(queries, points, k)
    return getattr(kernels, op)(*_as_geometry(queries=queries, points=points), k, *radius)


def _empty_sample(points: Tensor, count: int, *_: object) -> Tensor:
    return points.new_empty((points.shape[0], count), dtype=torch.int64)


def _empty_groups(queries: Tensor, points: Tensor, k: int, *_: object) -> Tensor:
    return points.new_empty((*queries.shape[:2], k), dtype=torch.int64)


# `torch.library.custom_op` would import the compiler on its first call, which costs every process
# and loader worker a second or more.
_library = torch.library.Library("point2vec", "DEF")
_SEARCH = "Tensor queries, Tensor points, SymInt k"
for _op, _arguments, _real, _fake in [
    ("farthest_point_sample", "Tensor points, SymInt count, Tensor? start", _sample, _empty_sample),
    ("knn", _SEARCH, partial(_search, "knn"), _empty_groups),
    ("ball_query", f"{_SEARCH}, float radius", partial(_search, "ball_query"), _empty_groups),
]:
    _library.define(f"{_op}({_arguments}, str? backend) -> Tensor")
    _library.impl(_op, _real, "CompositeExplicitAutograd")  # every real device
    _library.impl(_op, _fake, "Meta")  # also serves the compiler's fake tensors
operators = torch.ops.point2vec


def _as_geometry(**clouds: Tensor) -> list[Tensor]:
    """Convert `points`, and any other clouds in its frame, to contiguous float32.

    Values are checked on the CPU only, since reading one from a GPU would stall its queue. NumPy
    does that, because torch would set OpenMP's threads spinning just before a kernel starts.
    """
    if any(cloud.dtype == torch.float64 for cloud in clouds.values()):
        # Far from the origin, float32 would round neighbouring points to the same place.
        origin = _central_point(clouds["points"].double())
        clouds = {name: cloud - origin for name, cloud in clouds.items()}
    clouds = {name: cloud.float().contiguous() for name, cloud in clouds.items()}
    for name, cloud in reversed(clouds.items()):  # a bad origin spoils the others: blame it first
        if cloud.is_cpu and not np.isfinite(cloud.numpy()).all():
            raise UserError(f"{name} holds NaN or infinite coordinates. Remove those points.")
    return list(clouds.values())


def _as_start(start: Tensor | None, points: Tensor) -> Tensor:
    """The first index for each cloud, as contiguous int64. Off the CPU it is clamped to range."""
    batch, size, _ = points.shape
    if start is None:
        return points.new_zeros(batch, dtype=torch.int64)
    in_range = start.clamp(0, size - 1)
    if start.is_cpu and not torch.equal(start, in_range):
        raise UserError(
            f"start must hold indices from 0 to {size - 1}, not {int(start[start != in_range][0])}."
        )
    return in_range.long().contiguous()


def _central_point(points: Tensor) -> Tensor:
    """The point nearest to the centroid, which unlike the centroid keeps a lattice's ties exact."""
    spread = (points - points.mean(dim=1, keepdim=True)).square().sum(dim=2, keepdim=True)
    return points.take_along_dim(spread.argmin(dim=1, keepdim=True), dim=1)  # (B, 1, 3)


# Choosing a back end.


def choose_backend_name(name: str | None, device: torch.device) -> str:
    """The back end asked for by argument, else by the environment, else the device's default."""
    source = "backend"
    if name is None:
        name, source = os.environ.get(ENVIRONMENT_VARIABLE), ENVIRONMENT_VARIABLE
    if not name:
        return _default_backend_name(device)
    check_backend_name(name, source)
    if problem := find_problem(name, device):
        raise UserError(
            f"{source}={name} cannot be used on {device}: {problem}. "
            f"Choose another back end, or leave {source} unset."
        )
    return name


def check_backend_name(name: str | None, source: str = "backend") -> None:
    if name is not None and name not in BACKENDS:
        raise UserError(f"{source} must be one of {', '.join(BACKENDS)}, not {name!r}.")


@cache
def load_backend(name: str) -> ModuleType:
    return importlib.import_module(f"point2vec.ops.{name}_backend")


@cache
def _default_backend_name(device: torch.device) -> str:
    for name in DEFAULTS.get(device.type, ()):
        if find_spec(name) or name not in OPTIONAL:
            problem = find_problem(name, device)
            if problem is None:
                return name
            warn(f"Using a slower back end than {name} on {device}, because {problem}.")
    return "torch"


# Checking a back end, on first use and for `point2vec doctor`.


@cache
def find_problem(name: str, device: torch.device) -> str | None:
    """Why a back end cannot be used on a device, or None if it can."""
    if find_spec(name) is None:
        return f"{name} is not installed"
    try:
        kernels = load_backend(name)
        if kernels.DEVICES and device.type not in kernels.DEVICES:
            return f"it does not run on {device.type} tensors"
        return find_disagreement(kernels, device) if name in CHECKED_ON_FIRST_USE else None
    except Exception as error:  # compilers, drivers and binary extensions fail in many ways
        return f"it failed with {type(error).__name__}: {error}"


def find_disagreement(kernels: ModuleType, device: torch.device) -> str | None:
    """Say which op differs from the plain version, or return None if all agree."""
    plain, generator = load_backend("torch"), torch.Generator().manual_seed(0)
    for size in CLOUD_SIZES:
        points, queries = _whole_numbers(size, generator), _whole_numbers(3, generator)
        queries[:, 0] += 512  # an empty ball
        calls = {
            "farthest_point_sample": (points, 6, torch.tensor([0, size - 1], device="cpu")),
            "knn": (queries, points, 4),
            "ball_query": (queries, points, 8, 50.0),
        }
        for op, arguments in calls.items():
            moved = [x.to(device) if isinstance(x, Tensor) else x for x in arguments]
            if not torch.equal(getattr(kernels, op)(*moved).cpu(), getattr(plain, op)(*arguments)):
                return f"its {op} disagrees with the plain version"
    return None


def _whole_numbers(size: int, generator: torch.Generator) -> Tensor:
    """Two clouds whose squared distances are exact in float32, however a back end rounds."""
    return torch.randint(512, (2, size, 3), generator=generator, dtype=torch.float32, device="cpu")


def examine(name: str, device: torch.device) -> tuple[str, str]:
    """How long a back end takes to group a batch, if it can, and what else there is to say."""
    try:
        if problem := find_problem(name, device) or find_disagreement(load_backend(name), device):
            return "", f"unavailable: {problem}"
        if name == "triton" and device.type == "cpu":
            return "", "agrees with the plain version; interpreted, so not timed"
        points = torch.rand(CLOUDS, POINTS, 3).to(device)
        seconds = min(timeit.repeat(partial(_group, points, name), number=1, repeat=TIMED_RUNS))
    except Exception as error:  # a broken back end is a finding, and must not hide the others
        return "", f"unavailable: it failed with {type(error).__name__}: {error}"
    verdict = "the plain version" if name == "torch" else "agrees with the plain version"
    return f"{1000 * seconds:.1f} ms", verdict


def _group(points: Tensor, backend: str) -> None:
    centres = points.take_along_dim(_sample(points, PATCHES, None, backend)[:, :, None], dim=1)
    _search("knn", centres, points, PATCH_SIZE, backend)[0, 0, 0].item()  # waits for the device
