"""Check and measure point2vec on this machine's GPUs, offline and on generated data."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu_check.forking import start_server
from gpu_check.machine import Machine, examine
from gpu_check.running import Outcome, Session

SHARE_FOR_CHECKS = 0.62  # of the time; the rest is kept for the measurements


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/check_gpu.sh", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse every stage at a tiny size")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("runs/check_gpu"),
        help="the folder for report.json and the logs (default: runs/check_gpu)",
    )
    parser.add_argument(
        "--minutes", type=float, default=7.75, help="the time for all stages (default: 7.75)"
    )
    parser.add_argument(
        "--serial", action="store_true", help="one stage at a time, for a GPU in exclusive mode"
    )
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be positive.")
    return options


def run_stages(session: Session, seconds: float, serial: bool) -> list[Outcome]:
    """The checks run side by side. Then each measurement has the GPU to itself."""
    from gpu_check import stages  # it needs packages that `examine` must first look for

    began, lanes = time.monotonic(), stages.CHECKS
    if not session.machine.has_gpu:  # a rehearsal's timings mean nothing
        lanes = [stages.MEASUREMENTS, *lanes]
    deadline = began + seconds * (SHARE_FOR_CHECKS if session.machine.has_gpu else 1)
    with ThreadPoolExecutor(1 if serial else len(lanes)) as pool:
        try:
            by_lane = list(pool.map(lambda lane: session.run_lane(lane, deadline), lanes))
        except BaseException:  # such as Ctrl-C, which the stages' own process groups do not get
            session.cancelled.set()
            raise
    if session.machine.has_gpu:
        by_lane.append(session.run_lane(stages.MEASUREMENTS, began + seconds))
    outcomes = {outcome.stage: outcome for lane in by_lane for outcome in lane}
    return [outcomes[name] for lane in (*stages.CHECKS, stages.MEASUREMENTS) for name in lane]


def table(machine: Machine, outcomes: list[Outcome]) -> str:
    from measuring.figures import Figure

    from point2vec.utils.display import aligned

    rows: list[tuple[Any, ...]] = [("Stage", "Result", "Seconds", "Detail")]
    for outcome in outcomes:
        rows.append((outcome.stage, outcome.result, f"{outcome.seconds:.0f}", outcome.detail))
        for name, value in (Figure(**figure).row() for figure in outcome.figures):
            rows.append((f"  {name}", value, "", ""))
    title = "" if machine.has_gpu else "A rehearsal without a GPU, whose figures mean nothing: "
    return f"\n{title}{machine.hardware}\n{aligned(rows)}"


def winner(outcomes: list[Outcome]) -> str | None:
    """The flags of the fastest step, of those that have run."""
    from measuring.figures import Figure
    from measuring.modes import describe_winner, speeds_of_modes

    figures = []
    for outcome in outcomes:
        figures += [Figure(**figure) for figure in outcome.figures]
    speeds = speeds_of_modes(figures)
    return describe_winner(speeds) if speeds else None


def main() -> None:
    began, options = time.monotonic(), parse_options()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    machine = examine(rehearse=options.cpu)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"--output: {options.output} cannot be made ({error.strerror}).")
    if options.cpu:  # most of a rehearsal's time would go to imports
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        start_server("gpu_check.warm")
    with tempfile.TemporaryDirectory() as folder:
        session = Session(machine, Path(folder), options.output.resolve(), forks=options.cpu)
        seconds = 60 * options.minutes - (time.monotonic() - began)
        outcomes = run_stages(session, seconds, options.serial)

    passed = all(outcome.result != "FAILED" for outcome in outcomes)
    report = {
        "hardware": machine.hardware,
        "rehearsal": options.cpu,
        "passed": passed,
        "fastest": winner(outcomes),
        "seconds": time.monotonic() - began,
        "stages": [asdict(outcome) for outcome in outcomes],
    }
    file = options.output / "report.json"
    file.write_text(json.dumps(report, indent=1) + "\n")
    print(table(machine, outcomes))
    if report["fastest"]:
        print(f"\n{report['fastest']}")
    print(f"\n{'Passed' if passed else 'FAILED'} in {report['seconds']:.0f} s. See {file}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
