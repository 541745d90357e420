"""Clocks. What is compared takes turns, so that a machine's changing speed hits all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object]) -> float:
    began = now()
    work()
    return now() - began


def in_turns(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each timer's seconds in every round, after one round of warming up."""
    results = [{name: timer() for name, timer in timers.items()} for _ in range(1 + rounds)]
    return {name: [result[name] for result in results[1:]] for name in timers}


def medians(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    timers = {name: lambda work=work: seconds_of(work) for name, work in works.items()}
    return {name: statistics.median(taken) for name, taken in in_turns(timers, rounds).items()}


def speed_up(seconds: Sequence[float], over: Sequence[float]) -> float:
    """The median of the rounds' ratios."""
    return statistics.median(theirs / ours for ours, theirs in zip(seconds, over, strict=True))


def gflops(device: torch.device) -> float:
    """What a 2048 x 2048 float32 matrix product reaches."""
    matrix = torch.randn(2048, 2048, device=device)
    return 2 * 2048**3 / 1e9 / medians({"": lambda: matrix @ matrix}, 5)[""]
