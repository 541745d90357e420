"""Embedding with the full-size model, and the command line's start."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import point2vec
from measuring.figures import Figure
from measuring.timing import gflops, medians
from measuring.workload import CHECKOUT, Workload


def measure(workload: Workload) -> Iterator[Figure]:
    model = point2vec.Pretrain.from_config("pretrain").to_model().to(workload.device)
    embed = partial(model.embed, workload.clouds[:, :1024].numpy())
    seconds = medians({"": embed}, workload.rounds)[""] / workload.batch_size
    yield Figure("embed: clouds a second", 1 / seconds)
    cost = seconds * gflops(workload.device)
    yield Figure("embed: cost", cost)

    command = [sys.executable, "-m", "point2vec", "--help"]
    run = partial(subprocess.run, command, cwd=CHECKOUT, capture_output=True, check=True)
    yield Figure("point2vec --help: s", medians({"": run}, workload.rounds)[""])
