"""The full-size pretraining step inside a real `fit`, against the plain step."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

import torch
from plain_step import make_plain_step

from measuring.figures import Figure
from measuring.modes import CLOUDS_A_SECOND, MODES
from measuring.paced_fit import PacedFit
from measuring.timing import gflops, in_turns, seconds_of, speed_up
from measuring.workload import Workload
from point2vec.nn.fast.layers import USES_ONEDNN

_PAPERS_CLOUDS = 64_800 * 512  # its steps, and its batch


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


def measure_modes(workload: Workload) -> Iterator[Figure]:
    """The step eagerly, compiled and as CUDA graphs. A mode that fails leaves the others."""
    fits = {}
    for mode, settings in MODES.items():
        if not (workload.on_cpu and "model.cuda_graphs" in settings):
            fits[mode] = _fit(workload, settings)
    with ExitStack() as stack:
        for fit in fits.values():
            stack.push(fit)
        with ThreadPoolExecutor() as pool:  # they compile side by side, which takes minutes
            have_started = list(pool.map(_warms_up, fits.values()))
        timers: dict[str, Callable[[], float]] = {"plain": _plain(workload)}
        for mode, has_started in zip(fits, have_started, strict=True):
            if has_started:
                timers[mode] = fits[mode]
        seconds = in_turns(timers, workload.rounds)

    plain_seconds = seconds.pop("plain")
    yield Figure(f"plain: {CLOUDS_A_SECOND}", workload.batch_size / median(plain_seconds))
    for mode, step_seconds in seconds.items():
        step = median(step_seconds)
        turns = fits[mode].turns[-workload.rounds :]
        waiting = median(turn["waiting"] for turn in turns)
        hours = _PAPERS_CLOUDS / workload.batch_size * step / 3600
        yield Figure(f"{mode}: {CLOUDS_A_SECOND}", workload.batch_size / step)
        yield Figure(f"{mode}: times the plain step's speed", speed_up(step_seconds, plain_seconds))
        yield Figure(f"{mode}: hours for the paper's 800 epochs", hours)
        yield Figure(f"{mode}: peak memory, GB", turns[-1]["peak_bytes"] / 1e9)
        yield Figure(f"{mode}: waiting for data, %", 100 * waiting / step)


def _warms_up(fit: PacedFit) -> bool:
    """The first turn compiles, and records the CUDA graphs."""
    try:
        fit.wait_until_ready()
        fit()
    except (SystemExit, BrokenPipeError) as failure:
        print(failure, file=sys.stderr)
        return False
    return True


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

    def turn() -> None:  # like `fit`, it may launch a step while the GPU still runs the last one
        for _ in range(steps):
            step(clouds)

    return lambda: seconds_of(turn) / steps


def _steps_a_turn(workload: Workload) -> int:
    """On a GPU, more than the loader's workers can have fetched between two turns."""
    return 1 if workload.on_cpu else 16
