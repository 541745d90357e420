"""E57, through pye57's binding of libE57Format. Its own `read_scan` drops rows and fields."""

from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from point2vec.errors import import_extra, require
from point2vec.formats.attributes import to_unit_range
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Fields, Geometry, Request, join
from point2vec.formats.limits import POINT_BYTES, check_count, check_unpacked_size, require_points
from point2vec.formats.rotations import from_quaternion

_BLOCK_POINTS = 1 << 16
_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLORS = ("colorRed", "colorGreen", "colorBlue")
_NORMALS = ("nor:normalX", "nor:normalY", "nor:normalZ")


def read(path: Path, request: Request) -> Geometry:
    libe57 = import_extra("pye57", "e57", "reading E57").libe57
    with path.open("rb") as file:
        require(file.read(8) == b"ASTM-E57", 'is not E57: it does not start with "ASTM-E57"')
    with parsing("E57"):
        image = libe57.ImageFile(str(path), "r")
        try:
            listed = image.root()["data3D"]
            scans = [listed[i] for i in range(len(listed))]
            scans = [scan for scan in scans if scan["points"].childCount()]
            require_points(scans)
            count = sum(scan["points"].childCount() for scan in scans)
            check_count(count)
            check_unpacked_size(count * POINT_BYTES, path)
            return join([_read_scan(libe57, image, scan, request) for scan in scans])
        finally:
            image.close()


def _read_scan(libe57: ModuleType, image: Any, scan: Any, request: Request) -> Geometry:
    prototype = libe57.StructureNode(scan["points"].prototype())
    types = _field_types(libe57, prototype)
    axes = _CARTESIAN if set(_CARTESIAN) <= set(types) else _SPHERICAL
    require(set(axes) <= set(types), "has a scan with neither Cartesian nor spherical coordinates")
    state = "cartesianInvalidState" if axes is _CARTESIAN else "sphericalInvalidState"
    wanted = {n: t for n, t in types.items() if request.attributes or n in (*axes, state)}
    fields = _read_fields(libe57, image, scan["points"], wanted)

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
    if scan.isDefined("pose") and scan["pose"].isDefined("rotation"):
        rotation = from_quaternion(*(_number(scan["pose"]["rotation"][part]) for part in "wxyz"))
        points = points @ rotation.T
    if scan.isDefined("pose") and scan["pose"].isDefined("translation"):
        points += [_number(scan["pose"]["translation"][axis]) for axis in "xyz"]
    return Geometry(
        points, fields=_attributes(fields, scan, rotation), placeholders=int(is_invalid.sum())
    )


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


def _read_fields(libe57: ModuleType, image: Any, points: Any, types: dict[str, np.dtype]) -> Fields:
    count = points.childCount()
    fields = {name: np.empty(count, dtype) for name, dtype in types.items()}
    blocks = {name: np.empty(min(count, _BLOCK_POINTS)) for name in types}
    buffers = libe57.VectorSourceDestBuffer()
    for name, block in blocks.items():
        buffers.append(libe57.SourceDestBuffer(image, name, block, len(block), True, True))
    reader, start = points.reader(buffers), 0
    try:
        while start < count and (size := reader.read()):
            for name, block in blocks.items():
                fields[name][start : start + size] = block[:size]
            start += size
    finally:
        reader.close()
    require(start == count, f"is truncated: a scan ends after {start} of {count} points")
    return fields


def _attributes(fields: Fields, scan: Any, rotation: np.ndarray) -> Fields:
    """Scans may differ in range and pose, so both are settled before they are joined."""
    for name in ("intensity", *_COLORS):
        group = "intensityLimits" if name == "intensity" else "colorLimits"
        if name in fields and scan.isDefined(group):
            low, high = (_number(scan[group][name + end]) for end in ("Minimum", "Maximum"))
            if high > low and (low < 0 or high > 1):
                fields[name] = to_unit_range(fields[name], (low, high))
    if set(_NORMALS) <= set(fields):
        fields["normal"] = np.column_stack([fields.pop(name) for name in _NORMALS]) @ rotation.T
    if "returnIndex" in fields and "returnCount" in fields:  # the first return is 0
        returns = [fields.pop("returnIndex") + 1, fields.pop("returnCount")]
        fields["returns"] = np.column_stack(returns)
    return {name.rpartition(":")[2]: values for name, values in fields.items()}


def _number(node: Any) -> float:
    return node.scaledValue() if hasattr(node, "scaledValue") else node.value()
