"""Our kernels on the device, against the plain version on the CPU."""

import runpy
import sys
from collections.abc import Iterator
from typing import Any

import torch

from gpu_check.running import CHECKOUT
from point2vec import ops
from point2vec.ops.dispatch import find_problem

CLOUDS = runpy.run_path(str(CHECKOUT / "tests/ops/clouds.py"))
SIZES = {"cuda": (33, 1024, 2048, 8192, 20_000), "cpu": (33, 1024)}  # each takes another path


def calls(device: torch.device) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    for size in SIZES[device.type]:
        for kind in CLOUDS["KINDS"]:
            queries, points = kind(2, 64, seed=1), kind(2, size)
            case, start = f"{size} points, {kind.__name__}", torch.tensor([0, size - 1])
            count = min(size, 1024 if device.type == "cuda" else 64)
            yield case, ops.farthest_point_sample, (points, count, start)
            yield case, ops.knn, (queries, points, 32)
            yield case, ops.ball_query, (queries, points, 32, 0.2)


def main(device: torch.device) -> None:
    backends = ["triton", "torch"] if device.type == "cuda" else ["numba"]
    if problem := find_problem(backends[0], device):
        sys.exit(f"{backends[0]} cannot be used: {problem}")
    wrong, compared = [], 0
    for case, op, arguments in calls(device):
        expected = op(*arguments, backend="torch")
        moved = [x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments]
        for backend in backends:
            compared += 1
            if not torch.equal(op(*moved, backend=backend).cpu(), expected):
                wrong.append(f"{backend}'s {op.__name__} on {case}")
                print("Differs:", wrong[-1])
    if wrong:
        sys.exit(f"{len(wrong)} of {compared} results differ, first {wrong[0]}")
    print(f"{compared} results of {' and '.join(backends)} equal the plain version's")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the plain version's operators are too small to share
    main(torch.device(sys.argv[1]))
