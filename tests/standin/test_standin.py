"""Runs the files `on_*.py` of this folder on the stand-in GPU, all in one further process."""

import os
import shutil
import sys

import pytest
import torch

from tests.ops.processes import run_python


@pytest.mark.slow
@pytest.mark.first
def test_everything_on_the_stand_in(tmp_path):
    is_possible = sys.platform == "linux" and shutil.which("c++") and torch.version.cuda is None
    if not is_possible and not os.environ.get("POINT2VEC_REQUIRE_STANDIN"):
        pytest.skip("the stand-in GPU needs Linux, c++ and a CPU build of torch")
    run_python("-m", "tests.standin", "--quiet", "--basetemp", tmp_path / "standin")
