"""Measure the figures of docs/results.md, beside whichever peers are installed."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from measuring import busy_machine, dearest_kernels, full_step, inference, kernels, probes, scenes
from measuring.figures import Figure, describe_hardware, table
from measuring.modes import describe_winner, speeds_of_modes
from measuring.workload import Workload

PARTS = {
    "step": full_step.measure,
    "scaling": full_step.measure_scaling,
    "processor": full_step.measure_processor_paths,
    "busy": busy_machine.measure,
    "inference": inference.measure,
    "kernels": kernels.measure,
    "scenes": scenes.measure,
    "profile": dearest_kernels.measure,
    "modes": full_step.measure_modes,
    "probes": probes.measure,
}
ON_REQUEST = ("scenes", "profile", "modes", "probes")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default, help="where to run")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PARTS,
        default=[part for part in PARTS if part not in ON_REQUEST],
        help=f"the parts to run (default: all but {', '.join(ON_REQUEST)})",
    )
    parser.add_argument("--clouds", type=Path, help="a folder to use in place of generated clouds")
    parser.add_argument("--tile", type=Path, help="a LAS or LAZ file to repeat for `scenes`")
    parser.add_argument("--batch_size", type=int, default=32, help="clouds a step (default: 32)")
    parser.add_argument("--rounds", type=int, default=5, help="of taking turns (default: 5)")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU.")
    if options.batch_size < 2 or options.rounds < 1:
        parser.error("--batch_size must be at least 2, and --rounds at least 1.")
    if options.tile and "scenes" not in options.only:
        parser.error("--tile is used by the part `scenes`: add --only scenes.")
    return options


def main() -> None:
    options = parse_options()
    figures: list[Figure] = []
    device = torch.device(options.device)
    with tempfile.TemporaryDirectory() as folder:
        sizes = options.batch_size, options.rounds
        workload = Workload(device, Path(folder), *sizes, options.clouds, options.tile)
        for name in (part for part in PARTS if part in options.only):
            print(f"Measuring: {name}", file=sys.stderr, flush=True)
            figures += PARTS[name](workload)

    hardware = describe_hardware(device)
    print(table(hardware, figures))
    speeds = speeds_of_modes(figures)
    if speeds:
        print(describe_winner(speeds))
    if options.json:
        report = {"hardware": hardware, "figures": [figure._asdict() for figure in figures]}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
