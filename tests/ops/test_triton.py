"""Triton without a GPU. Its mode is fixed when it is imported, so each test has its own process."""

from importlib.util import find_spec

import pytest

from tests.ops.processes import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("triton") is None, reason="needs triton"),
]


def test_interpreted():
    arguments = "-m", "pytest", "-q", "--noconftest", "tests/ops/triton_interpreted.py"
    run_python(*arguments, TRITON_INTERPRET=1)


def test_compiles_ahead_of_time(tmp_path):
    arguments = "-m", "tests.ops.triton_compiled", "80", "90"
    compiled = run_python(*arguments, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    kernels = {"sample_in_registers", "sample_in_memory", "search_in_ball"}
    kernels |= {"nearest_in_registers", "nearest_streamed"}
    assert set(compiled.split()) == {f"{name}@{sm}" for name in kernels for sm in (80, 90)}
