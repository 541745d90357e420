"""Check and time every back end, for `point2vec doctor`."""

from __future__ import annotations

import time
from dataclasses import dataclass

import torch

from point2vec.ops.backends import BACKENDS
from point2vec.ops.dispatch import choose_backend_name, find_problem, load_backend
from point2vec.ops.functional import farthest_point_sample, knn
from point2vec.ops.self_check import find_disagreement

CLOUDS, POINTS, PATCHES, PATCH_SIZE = 32, 1024, 64, 32  # the timed work: one batch's grouping
TIMED_RUNS = 3


@dataclass(frozen=True)
class BackendReport:
    name: str
    available: bool  # it runs on the device and agrees with the plain version
    detail: str
    is_default: bool  # a call without `backend=` uses it
    milliseconds: float | None


def diagnose(device: torch.device) -> list[BackendReport]:
    """A report for each back end, in order of preference."""
    default = choose_backend_name(None, device)
    reports = []
    for name in BACKENDS:
        try:
            available, detail, milliseconds = _examine(name, device)
        except Exception as error:  # a broken back end is a finding, and must not hide the others
            available, milliseconds = False, None
            detail = f"it failed with {type(error).__name__}: {error}"
        reports.append(BackendReport(name, available, detail, name == default, milliseconds))
    return reports


def _examine(name: str, device: torch.device) -> tuple[bool, str, float | None]:
    if problem := find_problem(name, device) or find_disagreement(load_backend(name), device):
        return False, problem, None
    if name == "triton" and device.type == "cpu":
        return True, "agrees with the plain version; interpreted, so not timed", None
    detail = "the plain version" if name == "torch" else "agrees with the plain version"
    return True, detail, _time_grouping(name, device)


def _time_grouping(backend: str, device: torch.device) -> float:
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(CLOUDS, POINTS, 3, generator=generator).to(device)
    seconds = []
    for _ in range(1 + TIMED_RUNS):
        began = time.perf_counter()
        chosen = farthest_point_sample(points, PATCHES, backend=backend)
        centres = points.take_along_dim(chosen[:, :, None], dim=1)
        knn(centres, points, PATCH_SIZE, backend=backend)[0, 0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return 1000 * min(seconds[1:])  # the first run may have compiled
