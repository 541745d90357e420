"""Run by test_triton.py: compile, for each architecture, what the back end would really launch."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from point2vec.ops import triton_backend as kernels

launch = triton.JITFunction.run


def compile_for(capability):
    def compile_only(kernel, *arguments, **settings):
        compiled = launch(kernel, *arguments, **settings | {"warmup": True})
        assert compiled.asm["cubin"]
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert "fma." not in compiled.asm["ptx"]
        print(f"{compiled.name}@{capability}")

    triton.JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton remembers each device's target
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    for size in (1, 128, 1024, 8192, 8193):
        points = torch.zeros(1, size, 3)
        kernels.farthest_point_sample(points, 1, torch.zeros(1, dtype=torch.int64))
        kernels.knn(points, points, 1)
        kernels.ball_query(points, points, 1, 0.5)


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        compile_for(int(capability))
