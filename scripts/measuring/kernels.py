"""Sampling and grouping, beside whichever of fpsample and torch-fps are installed."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from measuring.figures import Figure
from measuring.timing import medians
from measuring.workload import Workload
from point2vec import ops
from point2vec.ops import take


def measure(workload: Workload) -> Iterator[Figure]:
    clouds = workload.clouds.to(workload.device)
    yield from _sampling(clouds, 2 * workload.rounds)
    yield from _grouping(clouds[:, :1024].contiguous(), 4 * workload.rounds)


def _sampling(clouds: Tensor, rounds: int) -> Iterator[Figure]:
    works: dict[str, Callable[[], object]] = {
        "ours": lambda: ops.farthest_point_sample(clouds, 1024)
    }
    if clouds.is_cpu and find_spec("fpsample"):
        peer: Any = importlib.import_module("fpsample").bucket_fps_kdline_sampling
        for height in (3, 4, 5, 6, 7):
            sample = partial(peer, n_samples=1024, h=height)
            works[f"h={height}"] = partial(_for_each, sample, clouds)
    seconds = medians(works, rounds)
    ours = seconds.pop("ours")
    yield Figure("FPS, 8,192 to 1,024: ms", 1000 * ours)
    plain = ops.farthest_point_sample(clouds, 1024, backend="torch")
    same = 100 * (ops.farthest_point_sample(clouds, 1024) == plain).float().mean().item()
    yield Figure("FPS: indices equal to the plain version's, %", same)
    if seconds:
        ratio = min(seconds.values()) / ours
        yield Figure("FPS: times fpsample's best setting", ratio)


def _for_each(sample: Callable[[np.ndarray], object], clouds: Tensor) -> None:
    for cloud in clouds.numpy():
        sample(cloud)


def _grouping(points: Tensor, rounds: int) -> Iterator[Figure]:
    works: dict[str, Callable[[], object]] = {
        "ours": lambda: ops.knn(take(points, ops.farthest_point_sample(points, 64)), points, 32)
    }
    if find_spec("torch_fps"):
        peer: Any = importlib.import_module("torch_fps").farthest_point_sampling_with_knn
        valid = torch.ones_like(points[:, :, 0], dtype=torch.bool)
        works["peer"] = lambda: peer(points, valid, 64, 32)
    seconds = medians(works, rounds)
    yield Figure("FPS and kNN, 1,024 to 64 x 32: ms", 1000 * seconds["ours"])
    if "peer" in seconds:
        yield Figure("FPS and kNN: times torch-fps", seconds["peer"] / seconds["ours"])
