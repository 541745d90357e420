"""`point2vec predict` on large tiles, from file to file. The weights do not bear on the speed."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import point2vec
from measuring.figures import Figure
from measuring.workload import CHECKOUT, Workload

SIZES = 2_000_000, 20_000_000
CLASSES = {"other": 1, "ground": 2, "vegetation": 5, "building": 6}


def measure(workload: Workload) -> Iterator[Figure]:
    model, tile = workload.folder / "scenes.safetensors", workload.folder / "large.laz"
    task = point2vec.SegmentScenes.from_config(
        "segment_scenes", overrides={"data.classes": CLASSES}
    )
    task.to_model().save(model)
    seconds = []
    for size in SIZES:
        write_repeated(workload.tile, tile, size)
        output = workload.folder / f"classified_{size}.laz"
        command = ["-m", "point2vec", "predict", model, tile, "-o", output]
        command += ["--device", str(workload.device)]
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, command)], cwd=CHECKOUT, stdout=sys.stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds.append(time.perf_counter() - began)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        name = f"predict, {size // 10**6} million points"
        yield Figure(f"{name}: points a second", size / seconds[-1])
        yield Figure(f"{name}: peak GB", usage.ru_maxrss * 1024 / 1e9)
    yield Figure("predict: time for ten times the points", seconds[1] / seconds[0])


def write_repeated(source: Path | None, target: Path, size: int) -> None:
    """Copies of a tile side by side in a square, cut off at `size` points."""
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
            writer.write_points(points)
