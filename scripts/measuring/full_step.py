"""The full-size pretraining step inside a real `fit`, against the plain step."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from plain_step import make_plain_step

from measuring.figures import Figure
from measuring.paced_fit import PacedFit
from measuring.timing import gflops, in_turns, seconds_of, speed_up
from measuring.workload import Workload
from point2vec.nn.fast.layers import USES_ONEDNN


def measure(workload: Workload) -> Iterator[Figure]:
    batch_size = workload.batch_size
    with _fit(workload) as fit:
        seconds = in_turns({"fit": fit, "plain": _plain(workload)}, workload.rounds)
    step, product = median(seconds["fit"]), gflops(workload.device)
    ratio = speed_up(seconds["fit"], over=seconds["plain"])
    yield Figure("step: times the plain step's speed", ratio)
    yield Figure("step: clouds a second", batch_size / step)
    peak = fit.turns[-1]["peak_bytes"] / 1e9
    yield Figure("step: peak memory, GB", peak)
    waiting = median(turn["waiting"] for turn in fit.turns[1:])
    yield Figure("step: waiting for data, %", 100 * waiting / step)
    yield Figure("step: cost", step / batch_size * product)
    yield Figure("matrix product, GFLOP/s", product)


def measure_compiled(workload: Workload) -> Iterator[Figure]:
    graphs = not workload.on_cpu
    with _fit(workload, {"model.compile": "true", "model.cuda_graphs": str(graphs).lower()}) as fit:
        seconds = in_turns({"fit": fit, "plain": _plain(workload)}, workload.rounds)
    name = "compiled, as CUDA graphs" if graphs else "compiled"
    ratio = speed_up(seconds["fit"], over=seconds["plain"])
    yield Figure(f"{name}: times the plain step's speed", ratio)
    yield Figure(f"{name}: clouds a second", workload.batch_size / median(seconds["fit"]))


def measure_scaling(workload: Workload) -> Iterator[Figure]:
    with _fit(workload) as fit, _fit(workload, batches=160) as larger:
        seconds = in_turns({"fit": fit, "larger": larger}, workload.rounds)
    yield Figure("ten times the shapes: speed", speed_up(seconds["larger"], over=seconds["fit"]))
    if private := fit.turns[-1]["private_bytes"]:
        ratio = larger.turns[-1]["private_bytes"] / private
        yield Figure("ten times the shapes: private memory", ratio)


def measure_processor_paths(workload: Workload) -> Iterator[Figure]:
    """Whether oneDNN and bfloat16 pay, on a processor that has a use for them."""
    rivals = {}
    if workload.on_cpu and USES_ONEDNN:
        rivals["without oneDNN"] = partial(_fit, workload, onednn=False)
    if workload.on_cpu and torch.cpu._is_avx512_bf16_supported():
        rivals["in bf16-mixed"] = partial(_fit, workload, {"trainer.precision": "bf16-mixed"})
    for name, start in rivals.items():
        with _fit(workload) as fit, start() as rival:
            seconds = in_turns({"fit": fit, name: rival}, workload.rounds)
        ratio = speed_up(seconds[name], over=seconds["fit"])
        yield Figure(f"step {name}: times the default's speed", ratio)


def _fit(
    workload: Workload,
    settings: dict[str, str] | None = None,
    batches: int = 16,
    onednn: bool = True,
) -> PacedFit:
    settings = {"data.data_dir": str(workload.data_folder(batches)), **(settings or {})}
    return PacedFit(workload, "pretrain", _steps_a_turn(workload), settings, onednn=onednn)


def _plain(workload: Workload) -> Callable[[], float]:
    step, clouds = make_plain_step(workload.device), workload.clouds.to(workload.device)
    steps = _steps_a_turn(workload)
    return lambda: sum(seconds_of(partial(step, clouds)) for _ in range(steps)) / steps


def _steps_a_turn(workload: Workload) -> int:
    """On a GPU, more than the loader's workers can have fetched between two turns."""
    return 1 if workload.on_cpu else 16
