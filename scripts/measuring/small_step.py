"""The step of `pretrain_cpu`, and the same recipe in another checkout."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from measuring.figures import Figure
from measuring.paced_fit import PacedFit
from measuring.timing import in_turns, speed_up
from measuring.workload import CHECKOUT, Workload

POINTS = 2048  # as in ModelNet40
STEPS_A_TURN = 5


def measure(workload: Workload) -> Iterator[Figure]:
    config = (workload.release or CHECKOUT) / "configs/pretrain_cpu.yaml"  # one recipe for both
    settings = {"data.data_dir": workload.data_folder(64, POINTS)}
    start, rounds = partial(PacedFit, workload, config, STEPS_A_TURN, settings), 4 * workload.rounds
    with start() as fit:
        if workload.release is None:
            seconds = in_turns({"fit": fit}, rounds)
        else:
            with start(checkout=workload.release) as release:
                seconds = in_turns({"fit": fit, "release": release}, rounds)
            ratio = speed_up(seconds["fit"], over=seconds["release"])
            yield Figure("pretrain_cpu: times the release's speed", ratio, at_least=1.2)
    yield Figure("pretrain_cpu: clouds a second", workload.batch_size / median(seconds["fit"]))
