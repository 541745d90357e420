"""`fit -c demo` alone and beside a busy process, with our way of waiting and with OpenMP's own."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from measuring.figures import Figure
from measuring.paced_fit import PacedFit
from measuring.timing import in_turns, speed_up
from measuring.workload import Workload

OPENMP_DEFAULT = {"GOMP_SPINCOUNT": "300000"}  # by the manual of GNU OpenMP
STEPS_A_TURN = 8


def measure(workload: Workload) -> Iterator[Figure]:
    if not workload.on_cpu:
        return
    start = partial(PacedFit, workload, "demo", STEPS_A_TURN)
    with start() as ours, start(environment=OPENMP_DEFAULT) as spinning:
        timers: dict[str, Callable[[], float]] = {
            "alone": ours,
            "spinning alone": spinning,
            "busy": partial(_beside_a_busy_process, ours),
            "spinning busy": partial(_beside_a_busy_process, spinning),
        }
        seconds = in_turns(timers, 2 * workload.rounds)

    def percent(name: str, of: str) -> float:
        return 100 * speed_up(seconds[name], over=seconds[of])

    yield Figure("demo: clouds a second", workload.batch_size / median(seconds["alone"]))
    yield Figure("demo: speed kept beside a busy process, %", percent("busy", "alone"))
    kept = percent("spinning busy", "spinning alone")
    yield Figure("demo: the same with OpenMP's default spinning, %", kept)
    quiet = percent("alone", "spinning alone")
    yield Figure("demo: speed alone, % of that with default spinning", quiet)


def _beside_a_busy_process(fit: PacedFit) -> float:
    # It also ends when this process does, however that ends.
    loop = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"
    with subprocess.Popen([sys.executable, "-c", loop], stdout=subprocess.PIPE) as neighbour:
        assert neighbour.stdout is not None
        neighbour.stdout.readline()
        try:
            return fit()
        finally:
            neighbour.kill()
