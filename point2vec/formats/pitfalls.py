"""What was read as the file has it, but would spoil a result unless the user knows."""

from collections.abc import Iterator

import numpy as np

from point2vec.cloud import Cloud
from point2vec.formats.geometry import Geometry

_PILE = 10  # points at 0 0 0; fewer may be real, and do no harm
_ONE_UNIT = "Convert it so that all three axes have one unit."


def find_pitfalls(geometry: Geometry, finite: np.ndarray | None, cloud: Cloud) -> Iterator[str]:
    """Warnings, each of which continues a sentence that starts with the file's path."""
    dropped = 0 if finite is None else len(finite) - np.count_nonzero(finite)
    if dropped > geometry.placeholders:
        what = "points" if cloud.kind == "points" else "vertices and their faces"
        total = len(geometry.vertices)
        yield f"dropped {dropped} of {total} {what} as non-finite (empty, NaN or infinite)"
    if (zeros := _count_at_origin(cloud.points)) >= _PILE:
        yield (
            f"has {zeros} of its {len(cloud.points)} points at 0 0 0, which is how many sensors "
            "mark an invalid pixel. They are kept, and distort the shape. Remove them, or set "
            "them to NaN."
        )
    if cloud.kind == "mesh" and (unused := _count_unused(geometry)) > len(geometry.vertices) / 2:
        yield (
            f"is read as a mesh, but {unused} of its {len(geometry.vertices)} vertices belong to "
            "no face and are left out. To read them as points, export it without faces."
        )
    if geometry.units.differ:
        across, up = (unit.name for unit in geometry.units)
        yield f"has x and y in {across} but z in {up}, which distorts the shape. {_ONE_UNIT}"
    elif looks_geographic(cloud.points):
        yield f"seems to have x and y in degrees, so that its shape is a line. {_ONE_UNIT}"


def _count_unused(mesh: Geometry) -> int:
    is_unused = np.ones(len(mesh.vertices), bool)
    is_unused[mesh.triangles] = False
    return int(np.count_nonzero(is_unused))


def _count_at_origin(points: np.ndarray) -> int:
    at_zero = points[:, 0] == 0
    if np.count_nonzero(at_zero) < _PILE:
        return 0
    return int(np.count_nonzero(at_zero & (points[:, 1] == 0) & (points[:, 2] == 0)))


def looks_geographic(points: np.ndarray) -> bool:
    """A degree is 111 km, so a scene in degrees and metres is far taller than it is wide."""
    if not len(points):
        return False
    sample = points[:: 1 + len(points) // 64]
    (x, y, _), (x_range, y_range, z_range) = sample[0].tolist(), np.ptp(sample, axis=0).tolist()
    return 0 < 1000 * max(x_range, y_range) < z_range and 1 < max(abs(x), abs(y)) <= 360
