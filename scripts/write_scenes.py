"""Write simulated airborne scans as train/, val/ and test/ LAZ tiles. It needs the `las` extra."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from point2vec import Cloud
from point2vec.scenes.simulator import simulate

_ORIGIN = np.array([650_000.0, 6_860_000.0, 100.0])


def generate(seed: int, side: float = 60.0, density: float = 12.0) -> Cloud:
    return simulate(seed, side, density, "suburb")


def as_las(cloud: Cloud, point_format: int = 6) -> Any:
    import laspy  # here, since check_gpu.sh generates scans without the extra

    header = laspy.LasHeader(point_format=point_format)
    header.offsets, header.scales = _ORIGIN, np.full(3, 0.001)
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = (cloud.points + _ORIGIN).T
    scan.classification = cloud.parts
    scan.intensity[:] = cloud.attributes.get("intensity", 0)
    scan.return_number, scan.number_of_returns = cloud.attributes["returns"].T
    return scan


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=float, default=60, help="in metres (default: 60)")
    options = parser.parse_args()
    for seed, split in enumerate(["train"] * 4 + ["val", "test"]):
        (options.folder / split).mkdir(parents=True, exist_ok=True)
        as_las(generate(seed, options.side)).write(options.folder / split / f"tile_{seed}.laz")
