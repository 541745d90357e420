"""Scripts that reach into the package keep working as it changes."""

import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
from gpu_check.machine import Machine
from gpu_check.running import NotApplicableError, Session
from measuring.figures import Figure
from measuring.modes import describe_winner, speeds_of_modes
from measuring.timing import in_turns, speed_up
from plain_step import make_plain_step
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support.runs import REPOSITORY


@pytest.mark.slow
def test_the_benchmarks_plain_step_trains_every_weight():
    weights = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: weights.extend(optimizer.param_groups[0]["params"])
    ):
        make_plain_step(torch.device("cpu"))(torch.randn(2, 1100, 3))
    assert sum(weight.numel() for weight in weights) > 29_000_000
    assert all(weight.grad.isfinite().all() for weight in weights)


def test_timers_take_turns_and_the_first_round_is_left_out():
    clock = iter([9, 9, 1, 2, 1, 9, 2, 6])
    seconds = in_turns({"ours": clock.__next__, "theirs": clock.__next__}, 3)
    assert seconds == {"ours": [1, 1, 2], "theirs": [2, 9, 6]}
    assert speed_up(seconds["ours"], over=seconds["theirs"]) == 3


@pytest.mark.parametrize(
    ("compiled", "graphs", "advice"),
    [
        (9, 8, "eager. It needs no flags."),
        (12, 11, "compiled. Give `fit` --model.compile true"),
        (12, 13, "CUDA graphs. Give `fit` --model.compile true --model.cuda_graphs true"),
    ],
)
def test_the_flags_of_the_fastest_step_are_named(compiled, graphs, advice):
    speeds = {"plain": 99, "eager": 10, "compiled": compiled, "CUDA graphs": graphs}
    figures = [Figure(f"{mode}: clouds a second", speed) for mode, speed in speeds.items()]
    figures.append(Figure("eager: hours for the paper's 800 epochs", 50))
    assert describe_winner(speeds_of_modes(figures)) == f"The fastest step: {advice}"


def test_the_gpu_check_carries_on_after_a_stage_that_fails_or_hangs(tmp_path):
    def inapplicable(_):
        raise NotApplicableError("it needs 2 GPUs")

    def hanging(stage):
        with stage.started("-c", "import time; time.sleep(600)") as process:
            hung.append(process.pid)
            stage.deadline = 0
            return stage.finish(process)

    hung = []
    lane = {
        "crash": lambda stage: stage.python("-c", "raise SystemExit('no luck')"),
        "bug": lambda _: 1 / 0,
        "hang": hanging,
        "ddp": inapplicable,
        "fine": lambda stage: stage.python("-c", "print('all is well')"),
    }
    outcomes = Session(Machine("none"), tmp_path, tmp_path).run_lane(lane, time.monotonic() + 600)
    assert [(outcome.result, outcome.detail) for outcome in outcomes] == [
        ("FAILED", "exit code 1: no luck (see crash.log)"),
        ("FAILED", "ZeroDivisionError: division by zero (see bug.log)"),
        ("FAILED", "out of time; --minutes allows more (see hang.log)"),
        ("skipped", "it needs 2 GPUs"),
        ("passed", "all is well"),
    ]
    assert not psutil.pid_exists(hung[0])


@pytest.mark.slow
def test_without_a_gpu_the_gpu_check_fails_and_says_why(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    command = ["bash", REPOSITORY / "scripts/check_gpu.sh"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs a GPU" in done.stderr
    assert "--cpu" in done.stderr
    assert list(tmp_path.iterdir()) == []
