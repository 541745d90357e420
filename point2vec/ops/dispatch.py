"""How a call reaches a back end: the operators, the choice of a back end, and the check of one.

A back end is the module `<library>_backend` of this package. It has the `DEVICES` and the three
functions of `torch_backend`. Clouds reach it checked, contiguous and float32, and indices leave it
contiguous and int64.
"""

from __future__ import annotations  # pytorch3d is tested under Python 3.9

import importlib
import os
import timeit
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from itertools import repeat
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from point2vec.ops.triton_tools import describe_missing_tools
from point2vec.utils.errors import UserError, warn

BACKENDS = ("triton", "pytorch3d", "numba", "torch")  # each is named after its library
# For each type of device, in order of preference. The last resort is always torch.
DEFAULTS = {"cuda": ("triton", "pytorch3d"), "cpu": ("numba",)}
OPTIONAL = ("pytorch3d",)  # whose absence is normal, and gets no warning
CHECKED_ON_FIRST_USE = ("triton", "pytorch3d")
ENVIRONMENT_VARIABLE = "POINT2VEC_BACKEND"
CLOUD_SIZES = (1000, 8200)  # checked: kernels take another path for clouds that outgrow registers
# A short job is over before numba has loaded its kernels, let alone compiled them. So the first few
# small calls on a CPU take the plain version, whose results are the same.
_FEW_DISTANCES = 2_000_000
_plain_calls_left = repeat(True, 12)

# `point2vec doctor` times the grouping of one batch of this size.
CLOUDS = 32
POINTS = 1024
PATCHES = 64
PATCH_SIZE = 32
TIMED_RUNS = 4  # the fastest run counts, since the first may compile


# The operators `torch.ops.point2vec.*`, which torch.compile treats as opaque calls. Everything that
# cannot be traced happens inside them: choosing a back end and reading values.


def _sample(points: Tensor, count: int, start: Tensor | None, backend: str | None) -> Tensor:
    kernels = _choose_backend(backend, points, count)
    if len(points) == 0:
        return _empty_sample(points, count)
    if points.dtype == torch.float64:
        points = points - _central_point(points)
    points = _as_float32("points", points)
    start = _as_start(start, points)
    return kernels.farthest_point_sample(points, count, start)


def _knn(queries: Tensor, points: Tensor, k: int, backend: str | None) -> Tensor:
    kernels = _choose_backend(backend, points, queries.shape[1])
    if queries.numel() == 0:
        return _empty_groups(queries, points, k)
    queries, points = _as_search_inputs(queries, points)
    return kernels.knn(queries, points, k)


def _ball_query(
    queries: Tensor, points: Tensor, k: int, radius: float, backend: str | None
) -> Tensor:
    kernels = _choose_backend(backend, points, queries.shape[1])
    if queries.numel() == 0:
        return _empty_groups(queries, points, k)
    queries, points = _as_search_inputs(queries, points)
    return kernels.ball_query(queries, points, k, radius)


def _empty_sample(points: Tensor, count: int, *_: object) -> Tensor:
    batch = points.shape[0]
    return points.new_empty((batch, count), dtype=torch.int64)


def _empty_groups(queries: Tensor, points: Tensor, k: int, *_: object) -> Tensor:
    batch, query_count = queries.shape[:2]
    return points.new_empty((batch, query_count, k), dtype=torch.int64)


def _define_operator(
    name: str, arguments: str, compute: Callable[..., Tensor], allocate: Callable[..., Tensor]
) -> None:
    _library.define(f"{name}({arguments}, str? backend) -> Tensor")
    _library.impl(name, compute, "CompositeExplicitAutograd")  # every real device
    _library.impl(name, allocate, "Meta")  # also serves the compiler's fake tensors


# `torch.library.custom_op` would import the compiler on its first call, which costs every process
# and loader worker a second or more.
_library = torch.library.Library("point2vec", "DEF")
_SAMPLE_ARGUMENTS = "Tensor points, SymInt count, Tensor? start"
_KNN_ARGUMENTS = "Tensor queries, Tensor points, SymInt k"
_BALL_ARGUMENTS = "Tensor queries, Tensor points, SymInt k, float radius"
_define_operator("farthest_point_sample", _SAMPLE_ARGUMENTS, _sample, _empty_sample)
_define_operator("knn", _KNN_ARGUMENTS, _knn, _empty_groups)
_define_operator("ball_query", _BALL_ARGUMENTS, _ball_query, _empty_groups)
operators = torch.ops.point2vec


def _as_search_inputs(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Convert both to contiguous float32. If either is float64, both move to a common origin."""
    if torch.float64 in (queries.dtype, points.dtype):
        origin = _central_point(points.double())
        queries = queries - origin
        points = points - origin
    # A NaN in the points spoils the origin and so the queries too. Blame the points first.
    points = _as_float32("points", points)
    queries = _as_float32("queries", queries)
    return queries, points


def _as_float32(name: str, clouds: Tensor) -> Tensor:
    """Convert clouds to contiguous float32, and refuse coordinates that are not finite.

    Values are checked on the CPU only, since reading one from a GPU would stall its queue. NumPy
    does that, because torch would set OpenMP's threads spinning just before a kernel starts.
    """
    clouds = clouds.float().contiguous()
    if clouds.is_cpu and not np.isfinite(clouds.numpy()).all():
        raise UserError(f"{name} holds NaN or infinite coordinates. Remove those points.")
    return clouds


def _as_start(start: Tensor | None, points: Tensor) -> Tensor:
    """The first index for each cloud, as contiguous int64. Off the CPU it is clamped to range."""
    batch, size, _ = points.shape
    if start is None:
        return points.new_zeros(batch, dtype=torch.int64)
    last = size - 1
    clamped = start.clamp(0, last)
    if start.is_cpu and not torch.equal(start, clamped):
        out_of_range = start[start != clamped]
        example = int(out_of_range[0])
        raise UserError(f"start must hold indices from 0 to {last}, not {example}.")
    return clamped.long().contiguous()


def _central_point(points: Tensor) -> Tensor:
    """The origin (B, 1, 3) for float64 clouds: the point that is nearest to the centroid.

    Far from the origin, float32 would round neighbouring points to the same place. Subtracting a
    point of the cloud keeps the ties of a lattice exact, which subtracting the centroid would not.
    """
    centroid = points.mean(dim=1, keepdim=True)
    distances = (points - centroid).square().sum(dim=2, keepdim=True)
    nearest = distances.argmin(dim=1, keepdim=True)
    return points.take_along_dim(nearest, dim=1)


# Choosing a back end.


def _choose_backend(name: str | None, points: Tensor, queries_a_cloud: int) -> ModuleType:
    is_default = name is None and not os.environ.get(ENVIRONMENT_VARIABLE)
    is_small = points.is_cpu and queries_a_cloud * points.numel() // 3 <= _FEW_DISTANCES
    if is_default and is_small and next(_plain_calls_left, False):
        return load_backend("torch")
    return load_backend(choose_backend_name(name, points.device))


def choose_backend_name(name: str | None, device: torch.device) -> str:
    """The back end asked for by argument, else by the environment, else the device's default."""
    source = "backend"
    if name is None:
        source = ENVIRONMENT_VARIABLE
        name = os.environ.get(ENVIRONMENT_VARIABLE)
    if not name:
        return _default_backend_name(device)
    check_backend_name(name, source)
    problem = find_problem(name, device)
    if problem:
        raise UserError(
            f"{source}={name} cannot be used on {device}: {problem}. "
            f"Choose another back end, or leave {source} unset."
        )
    return name


def check_backend_name(name: str | None, source: str = "backend") -> None:
    if name is not None and name not in BACKENDS:
        choices = ", ".join(BACKENDS)
        raise UserError(f"{source} must be one of {choices}, not {name!r}.")


@cache
def load_backend(name: str) -> ModuleType:
    return importlib.import_module(f"point2vec.ops.{name}_backend")


@cache
def _default_backend_name(device: torch.device) -> str:
    for name in DEFAULTS.get(device.type, ()):
        if name in OPTIONAL and not find_spec(name):
            continue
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
        if name in CHECKED_ON_FIRST_USE:
            return find_disagreement(kernels, device)
    except Exception as error:  # compilers, drivers and binary extensions fail in many ways
        failure = _describe_failure(error)
        if name == "triton" and device.type == "cuda":
            # Only a failure is diagnosed: Triton needs no tools while its cache holds their output.
            missing_tools = describe_missing_tools()
            if missing_tools is not None:
                return f"{missing_tools} Here {failure}"
        return failure
    return None


def _describe_failure(error: Exception) -> str:
    message = str(error).rstrip(".")  # the caller ends the sentence
    return f"it failed with {type(error).__name__}: {message}"


def find_disagreement(kernels: ModuleType, device: torch.device) -> str | None:
    """Say which op differs from the plain version, or return None if all agree."""
    plain = load_backend("torch")
    generator = torch.Generator().manual_seed(0)
    for size in CLOUD_SIZES:
        points = _integer_clouds(size, generator)
        queries = _integer_clouds(3, generator)
        queries[:, 0] += 512  # an empty ball
        start = torch.tensor([0, size - 1], device="cpu")
        calls = {
            "farthest_point_sample": (points, 6, start),
            "knn": (queries, points, 4),
            "ball_query": (queries, points, 8, 50.0),
        }
        for op, arguments in calls.items():
            on_device = [x.to(device) if isinstance(x, Tensor) else x for x in arguments]
            result = getattr(kernels, op)(*on_device)
            expected = getattr(plain, op)(*arguments)
            if not torch.equal(result.cpu(), expected):
                return f"its {op} disagrees with the plain version"
    return None


def _integer_clouds(size: int, generator: torch.Generator) -> Tensor:
    """Two clouds whose squared distances are exact in float32, however a back end rounds."""
    shape = (2, size, 3)
    return torch.randint(512, shape, generator=generator, dtype=torch.float32, device="cpu")


def examine(name: str, device: torch.device) -> tuple[str, str]:
    """The time that a back end takes to group a batch, or "" if it has none, and a verdict."""
    try:
        problem = find_problem(name, device)
        if problem is None:
            problem = find_disagreement(load_backend(name), device)
        if problem:
            return "", f"unavailable: {problem}"
        if name == "triton" and device.type == "cpu":
            return "", "agrees with the plain version; interpreted, so not timed"
        seconds = _time_grouping(name, device)
    except Exception as error:  # a broken back end is a finding, and must not hide the others
        return "", f"unavailable: {_describe_failure(error)}"
    verdict = "the plain version" if name == "torch" else "agrees with the plain version"
    milliseconds = 1000 * seconds
    return f"{milliseconds:.1f} ms", verdict


def _time_grouping(backend: str, device: torch.device) -> float:
    points = torch.rand(CLOUDS, POINTS, 3).to(device)

    def group() -> None:
        chosen = _sample(points, PATCHES, None, backend)
        centres = points.take_along_dim(chosen.unsqueeze(2), dim=1)
        neighbours = _knn(centres, points, PATCH_SIZE, backend)
        neighbours[0, 0, 0].item()  # waits for the device

    seconds = timeit.repeat(group, number=1, repeat=TIMED_RUNS)
    return min(seconds)
