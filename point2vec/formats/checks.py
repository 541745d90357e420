"""Turns what a reader returns into a `Cloud`: drops invalid points, and settles the units."""

from dataclasses import replace

import numpy as np

from point2vec.cloud import NOT_PROJECTED, Cloud
from point2vec.formats import base
from point2vec.formats.attributes import standardize
from point2vec.formats.base import Geometry, ReadOptions, Units
from point2vec.formats.surfaces import sample_surface
from point2vec.utils.errors import UserError, require, warn

_MIN_INVALID_PIXELS = 10  # points at 0 0 0; fewer may be real, and do no harm


def checked_cloud(geometry: Geometry, path: object, options: ReadOptions) -> Cloud:
    """The valid points of a file, or samples of its surface if it is a mesh."""
    total = len(geometry.vertices)
    base.check_count(total)
    base.require_points(total)
    finite = _finite_rows(geometry.vertices)
    non_finite = 0
    if finite is not None:
        non_finite = total - int(np.count_nonzero(finite))

    if geometry.triangles is not None and len(geometry.triangles):
        _check_is_mesh(geometry, path)
        cloud = sample_surface(geometry, options.attributes)
        what = "vertices and their faces"
    else:
        is_valid = _without_invalid_pixels(geometry.vertices, finite, total - non_finite, path)
        cloud = _point_cloud(geometry, is_valid, options.verbatim)
        what = "points"
    if non_finite > geometry.placeholders:
        warn(
            f"{path}: dropped {non_finite} of {total} {what} as non-finite (empty, NaN or infinite)"
        )

    units = geometry.units
    across = units.across.metres
    if _looks_geographic(cloud.points):
        across = None
    metres = (across, units.up.metres)
    unit = _unit_name(units)
    return replace(cloud, name=str(path), metres=metres, unit=unit)


def _finite_rows(vertices: np.ndarray) -> np.ndarray | None:
    """Which rows are finite, or None if all are."""
    is_finite = np.isfinite(vertices)
    if is_finite.all():
        return None
    finite = is_finite.all(axis=1)
    if not finite.any():
        raise UserError(f"holds no finite points: all {len(finite)} are NaN or infinite")
    return finite


def _check_is_mesh(geometry: Geometry, path: object) -> None:
    """Refuse a file with faces whose vertices are mostly loose points."""
    if str(path).lower().endswith(".off"):  # this format is for meshes alone
        return
    total = len(geometry.vertices)
    is_unused = np.ones(total, bool)
    is_unused[geometry.triangles] = False
    unused = np.count_nonzero(is_unused)
    require(
        unused <= total / 2,
        f"is ambiguous: it has faces, but {unused} of its {total} vertices belong to no face. "
        "Export it without faces to read the points, or without those vertices for the mesh.",
    )


def _without_invalid_pixels(
    points: np.ndarray, finite: np.ndarray | None, finite_count: int, path: object
) -> np.ndarray | None:
    """The rows to keep, or None for all. Depth cameras write 0 0 0 where they saw nothing."""
    is_zero = points[:, 0] == 0
    if is_zero.any():  # most clouds spare us the other two columns
        is_zero &= points[:, 1] == 0
        is_zero &= points[:, 2] == 0
    zeros = np.count_nonzero(is_zero)
    if not _MIN_INVALID_PIXELS <= zeros < finite_count:
        return finite
    warn(f"{path}: dropped {zeros} of {len(points)} points at 0 0 0, which marks invalid pixels")
    if finite is None:
        return ~is_zero
    return finite & ~is_zero


def _point_cloud(geometry: Geometry, is_valid: np.ndarray | None, verbatim: bool) -> Cloud:
    rows = slice(None) if is_valid is None else is_valid
    points = np.ascontiguousarray(geometry.vertices[rows])
    first = points[0]
    ends_are_equal = (points[-1] == first).all()  # a quick test, which most clouds fail
    if ends_are_equal and (points == first).all():
        raise UserError("is degenerate: it has only one distinct point")
    labels = None
    if geometry.labels is not None:
        labels = whole_numbers(geometry.labels[rows])
    fields = {name: values[rows] for name, values in geometry.fields.items()}
    attributes = standardize(fields, verbatim)
    return Cloud(points, parts=labels, attributes=attributes, finite=is_valid)


def whole_numbers(values: np.ndarray) -> np.ndarray:
    labels = values.astype(np.int64)
    wrong = values[labels != values]
    if wrong.size:
        raise UserError(f"has the label {wrong[0]}, not a whole number. Is the label column right?")
    return labels


def to_metres(geometry: Geometry, unit_key: str | None) -> tuple[Geometry, str | None]:
    """The geometry in metres, and the name of its former unit if the file or the user gave one."""
    units = geometry.units
    if unit_key is not None:
        user_unit = base.UNITS[unit_key]
        require(
            units.across in (base.UNSTATED, user_unit),
            f"is in {units.across.name}, as it says itself, and not in {user_unit.name}. The unit "
            "that you give is for files that state none, or wrongly the metre for z.",
        )
        if units.up.name not in (base.UNSTATED.name, user_unit.name):
            # Programs write the metre when they are not told. Any other unit was chosen.
            require(
                units.up == base.METRES,
                f"says that z is in {units.up.name}, and not in {user_unit.name}. Leave the unit "
                "out for this file, or correct its header.",
            )
            warn(f"z is taken to be in {user_unit.name}, though a header says {units.up.name}.")
        units = Units(user_unit, user_unit)
    across = units.across.metres
    up = units.up.metres
    points = geometry.vertices
    if across is None or up is None or _looks_geographic(points):
        raise UserError(
            f"{NOT_PROJECTED}, and a scene is cut up by the metre. Project it first, as with "
            "`pdal translate` and its reprojection filter."
        )
    if across != 1 or up != 1:
        points = points * [across, across, up]
    converted = replace(geometry, vertices=points, units=Units())
    return converted, _unit_name(units)


def _unit_name(units: Units) -> str | None:
    across, up = units
    if across == base.UNSTATED:
        return None
    if across.name == up.name:
        return across.name
    return f"{across.name}, z in {up.name}"


def _looks_geographic(points: np.ndarray) -> bool:
    """A degree is 111 km, so a scene in degrees and metres is far taller than it is wide."""
    if not len(points):
        return False
    step = 1 + len(points) // 64
    sample = points[::step]
    x, y, _ = sample[0].tolist()
    x_range, y_range, z_range = np.ptp(sample, axis=0).tolist()
    is_tall = 0 < 1000 * max(x_range, y_range) < z_range
    magnitude = max(abs(x), abs(y))
    could_be_degrees = 1 < magnitude <= 360
    return is_tall and could_be_degrees
