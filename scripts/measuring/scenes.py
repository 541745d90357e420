"""`predict` and `embed` on large tiles, from file to file."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from measuring.figures import Figure
from measuring.workload import CHECKOUT, Workload

SCANS = (2_000_000, None), (20_000_000, None), (20_000_000, 20)  # points, and metres a side


def measure(workload: Workload) -> Iterator[Figure]:
    model, tile = "point2vec-airborne", workload.folder / "large.laz"
    for size, side in SCANS:
        write_repeated(workload.tile, tile, size, side)
        commands = {"predict": ["-o", workload.folder / "classified.laz"]}
        if size == 20_000_000:
            commands["embed"] = ["--per", "point", "-o", workload.folder / "features.npy"]
        for name, flags in commands.items():
            seconds, peak = run(
                name, model, tile, *flags, "--overwrite", "--device", workload.device
            )
            what = f"{name}, {size // 10**6} million points" + (
                f" in {side} x {side} m" * bool(side)
            )
            yield Figure(f"{what}: points a second", size / seconds)
            yield Figure(f"{what}: peak GB", peak)


def run(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak gigabytes of a command of point2vec."""
    command, began = [sys.executable, "-m", "point2vec", *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, cwd=CHECKOUT, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def write_repeated(source: Path | None, target: Path, size: int, side: int | None) -> None:
    """Copies of a tile side by side in a square, cut off at `size` points. Or all within `side`."""
    import laspy  # an extra, which the other parts do without
    from write_scenes import as_las, generate

    scan = as_las(generate(0, side=120)) if source is None else laspy.read(source)
    steps, copies = (
        [int(axis.max() - axis.min()) for axis in (scan.X, scan.Y)],
        math.ceil(size / len(scan)),
    )
    columns = math.ceil(math.sqrt(copies * steps[1] / steps[0]))
    with laspy.open(target, "w", header=scan.header) as writer:
        for index in range(copies):
            points = scan.points[: size - index * len(scan)].copy()
            points.X += index % columns * steps[0]
            points.Y += index // columns * steps[1]
            if side is not None:  # a step apart, so that no two points are the same
                across, along = (round(side / scale) for scale in scan.header.scales[:2])
                points.X = scan.X.min() + (points.X - scan.X.min() + index) % across
                points.Y = scan.Y.min() + (points.Y - scan.Y.min()) % along
            writer.write_points(points)
