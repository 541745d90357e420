"""E57 and Leica's PTX, in which terrestrial scanners keep several scans, each with its pose.

E57 is read through pye57's binding of libE57Format. Its own `read_scan` drops rows and fields.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.attributes import to_unit_range
from point2vec.formats.base import Fields, Geometry, ReadOptions
from point2vec.formats.decoding import open_text
from point2vec.utils.errors import import_extra, require

_BLOCK_POINTS = 1 << 16
_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLORS = ("colorRed", "colorGreen", "colorBlue")
_LIMITS = {"intensity": "intensityLimits", **dict.fromkeys(_COLORS, "colorLimits")}
_NORMALS = ("nor:normalX", "nor:normalY", "nor:normalZ")
_PTX_FIELDS = ("intensity", "red", "green", "blue", "nx", "ny", "nz")


class _StoredScan(NamedTuple):
    """What libE57Format says about a scan."""

    size: int
    types: dict[str, np.dtype]  # of the numeric fields
    limits: dict[str, list[float]]  # the range of intensity and of each colour, where it is stated
    quaternion: list[float]  # this and the position are empty if the scan has none
    position: list[float]
    points: Any


def read_e57(path: Path, options: ReadOptions) -> Geometry:
    libe57 = import_extra("pye57", "e57", "reading E57").libe57
    with path.open("rb") as file:
        require(file.read(8) == b"ASTM-E57", 'is not E57: it does not start with "ASTM-E57"')
    with ExitStack() as stack:
        with base.parsing("E57"):
            image = stack.enter_context(closing(libe57.ImageFile(str(path), "r")))
            listed = image.root()["data3D"]
            nodes = [listed[i] for i in range(len(listed))]
            scans = [_describe(libe57, node) for node in nodes if node["points"].childCount()]
        base.require_points(scans)
        base.check_count(count := sum(scan.size for scan in scans))
        base.check_unpacked_size(count * base.POINT_BYTES, path)
        return base.join([_read_e57_scan(libe57, image, scan, options) for scan in scans])


def _describe(libe57: ModuleType, scan: Any) -> _StoredScan:
    def numbers(group: str, names: Iterable[str]) -> list[float]:
        nodes = [scan[f"{group}/{name}"] for name in names] if scan.isDefined(group) else []
        return [n.scaledValue() if hasattr(n, "scaledValue") else n.value() for n in nodes]

    points = scan["points"]
    types = _field_types(libe57, libe57.StructureNode(points.prototype()))
    limits = {
        name: numbers(group, (f"{name}Minimum", f"{name}Maximum"))
        for name, group in _LIMITS.items()
        if name in types and scan.isDefined(group)
    }
    pose = numbers("pose/rotation", "xyzw"), numbers("pose/translation", "xyz")
    return _StoredScan(points.childCount(), types, limits, *pose, points)


def _read_e57_scan(
    libe57: ModuleType, image: Any, scan: _StoredScan, options: ReadOptions
) -> Geometry:
    axes = _CARTESIAN if set(_CARTESIAN) <= set(scan.types) else _SPHERICAL
    require(set(axes) <= set(scan.types), "has a scan without Cartesian or spherical coordinates")
    state = "cartesianInvalidState" if axes is _CARTESIAN else "sphericalInvalidState"
    wanted = [name for name in scan.types if options.attributes or name in (*axes, state)]
    fields = _read_fields(libe57, image, scan, wanted)

    points = np.stack([fields.pop(name) for name in axes], axis=1, dtype=np.float64)
    if axes is _SPHERICAL:
        distance, azimuth, elevation = points.T
        across = distance * np.cos(elevation)
        points = np.column_stack(
            [across * np.cos(azimuth), across * np.sin(azimuth), distance * np.sin(elevation)]
        )
    is_invalid = fields.pop(state, np.zeros(len(points))) != 0
    points[is_invalid] = np.nan
    rotation = np.eye(3)
    if scan.quaternion not in ([], [0, 0, 0, 1]):  # most scans spare us the import of SciPy
        rotation = base.rotation_matrix(scan.quaternion)
        points = points @ rotation.T
    points += scan.position or 0
    fields = _attributes(fields, scan, rotation)
    return Geometry(points, fields=fields, placeholders=int(is_invalid.sum()))


def _field_types(libe57: ModuleType, prototype: Any) -> dict[str, np.dtype]:
    """The narrowest type that holds each numeric field."""
    types = {}
    for node in (prototype[i] for i in range(prototype.childCount())):
        if isinstance(node, libe57.IntegerNode):
            bounds = (np.min_scalar_type(node.minimum()), np.min_scalar_type(node.maximum()))
            types[node.elementName()] = np.promote_types(*bounds)
        elif isinstance(node, libe57.FloatNode | libe57.ScaledIntegerNode):
            types[node.elementName()] = np.dtype(np.float64)
    return types


def _read_fields(libe57: ModuleType, image: Any, scan: _StoredScan, names: list[str]) -> Fields:
    fields = {name: np.empty(scan.size, scan.types[name]) for name in names}
    blocks = {name: np.empty(min(scan.size, _BLOCK_POINTS)) for name in names}
    buffers, start = libe57.VectorSourceDestBuffer(), 0
    with base.parsing("E57"):
        for name, block in blocks.items():
            buffers.append(libe57.SourceDestBuffer(image, name, block, len(block), True, True))
        with closing(scan.points.reader(buffers)) as reader:
            while start < scan.size and (size := reader.read()):
                for name, block in blocks.items():
                    fields[name][start : start + size] = block[:size]
                start += size
    require(start == scan.size, f"is truncated: a scan ends after {start} of {scan.size} points")
    return fields


def _attributes(fields: Fields, scan: _StoredScan, rotation: np.ndarray) -> Fields:
    """Scans may differ in range and pose, so both are settled before they are joined."""
    for name, (low, high) in scan.limits.items():
        if name in fields and high > low and (low < 0 or high > 1):
            fields[name] = to_unit_range(fields[name], (low, high))
    if set(_NORMALS) <= set(fields):
        fields["normal"] = np.column_stack([fields.pop(name) for name in _NORMALS]) @ rotation.T
    if "returnIndex" in fields and "returnCount" in fields:  # the first return is 0
        returns = [fields.pop("returnIndex") + 1, fields.pop("returnCount")]
        fields["returns"] = np.column_stack(returns)
    return {name.rpartition(":")[2]: values for name, values in fields.items()}


def read_ptx(path: Path, options: ReadOptions) -> Geometry:
    scans: list[Geometry] = []
    total = 0
    with open_text(path) as file:
        lines = records.content_lines(file)
        for first in lines:
            (header,) = records.take(chain([first], lines), 10, "lines of a scan's header")
            columns, rows = (records.parse_count(line, "points") for line in header[:2])
            base.check_count(total := total + columns * rows)
            matrix = records.TextRows(header[6:]).table()
            require(
                matrix.shape == (4, 4) and np.allclose(matrix[:, 3], [0, 0, 0, 1], atol=1e-4),
                "is damaged: lines 7 to 10 of a scan are not a matrix that ends in a position",
            )
            scans += _read_ptx_scan(lines, columns * rows, matrix, options)
    base.require_points(scans)
    filled = [scan for scan in scans if scan.placeholders < len(scan.vertices)]
    for scan in scans:  # a block of empty cells must not cost the others their fields
        if filled and scan.placeholders == len(scan.vertices):
            scan.fields.update({name: np.zeros(scan.placeholders) for name in filled[0].fields})
    return base.join(scans)


def _read_ptx_scan(
    lines: Iterator[str], count: int, matrix: np.ndarray, options: ReadOptions
) -> Iterator[Geometry]:
    """One part for each block of lines."""
    rotation, position = matrix[:3, :3], matrix[3, :3]
    for block in records.take(lines, count, "points"):
        rows = records.TextRows(block)
        local = np.column_stack([rows.next_values() for _ in range(3)])
        is_empty = ~local.any(axis=1)  # the beam did not return
        widths = np.unique(rows.left[~is_empty])  # some programs write less for an empty cell
        require(len(widths) <= 1, "is truncated or damaged: its points differ in length")
        names = _PTX_FIELDS[: widths.max(initial=0)] if options.attributes else ()
        fields = {name: rows.next_values(may_lack=True) for name in names}
        if "nz" in fields:
            normals = np.column_stack([fields[name] for name in _PTX_FIELDS[4:]]) @ rotation
            fields.update(zip(_PTX_FIELDS[4:], normals.T, strict=True))
        local[is_empty] = np.nan
        yield Geometry(local @ rotation + position, fields=fields, placeholders=int(is_empty.sum()))
