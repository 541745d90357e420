"""E57, in which terrestrial scanners keep several scans, each with its pose.

It is read through pye57's binding of libE57Format, since pye57's `read_scan` drops rows and fields.
"""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from point2vec.formats import base
from point2vec.formats.attributes import to_unit_range
from point2vec.formats.base import Fields, Geometry, ReadOptions
from point2vec.utils.errors import UserError, import_extra, require

_BLOCK_POINTS = 1 << 16
_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLORS = ("colorRed", "colorGreen", "colorBlue")
_LIMITS = {"intensity": "intensityLimits", **dict.fromkeys(_COLORS, "colorLimits")}
_NORMALS = ("nor:normalX", "nor:normalY", "nor:normalZ")
_NO_ROTATION = [0, 0, 0, 1]


class _StoredScan(NamedTuple):
    """What libE57Format says about a scan."""

    size: int
    types: dict[str, np.dtype]  # of the numeric fields
    limits: dict[str, list[float]]  # the range of intensity and of each colour, where it is stated
    quaternion: list[float]  # this and the position are empty if the scan has none
    position: list[float]
    points: Any


def read(path: Path, options: ReadOptions) -> Geometry:
    libe57 = import_extra("pye57", "e57", "reading E57").libe57
    with path.open("rb") as file:
        signature = file.read(8)
    require(signature == b"ASTM-E57", 'is not E57: it does not start with "ASTM-E57"')
    with ExitStack() as stack:
        with base.parsing("E57"):
            image, scans = _open_image(libe57, path, stack)
        base.require_points(scans)
        count = sum(scan.size for scan in scans)
        base.check_count(count)
        base.check_unpacked_size(count * base.POINT_BYTES, path)
        parts = [_read_scan(libe57, image, scan, options) for scan in scans]
        return base.join(parts)


def _open_image(libe57: ModuleType, path: Path, stack: ExitStack) -> tuple[Any, list[_StoredScan]]:
    """The open file, which `stack` will close, and those of its scans that have points."""
    image = libe57.ImageFile(str(path), "r")
    stack.enter_context(closing(image))
    nodes = image.root()["data3D"]
    scans = []
    for index in range(len(nodes)):
        node = nodes[index]
        if node["points"].childCount():
            scans.append(_describe(libe57, node))
    return image, scans


def _describe(libe57: ModuleType, scan: Any) -> _StoredScan:
    points = scan["points"]
    prototype = libe57.StructureNode(points.prototype())
    types = _field_types(libe57, prototype)
    limits = {}
    for name, group in _LIMITS.items():
        if name in types and scan.isDefined(group):
            limits[name] = _numbers(scan, group, [f"{name}Minimum", f"{name}Maximum"])
    quaternion = _numbers(scan, "pose/rotation", "xyzw")
    position = _numbers(scan, "pose/translation", "xyz")
    return _StoredScan(points.childCount(), types, limits, quaternion, position, points)


def _numbers(scan: Any, group: str, names: Iterable[str]) -> list[float]:
    """The named values in a group of a scan's description. Empty if the group is missing."""
    if not scan.isDefined(group):
        return []
    numbers = []
    for name in names:
        node = scan[f"{group}/{name}"]
        if hasattr(node, "scaledValue"):
            numbers.append(node.scaledValue())
        else:
            numbers.append(node.value())
    return numbers


def _read_scan(libe57: ModuleType, image: Any, scan: _StoredScan, options: ReadOptions) -> Geometry:
    stored_names = set(scan.types)
    if stored_names.issuperset(_CARTESIAN):
        axes = _CARTESIAN
        state = "cartesianInvalidState"
    elif stored_names.issuperset(_SPHERICAL):
        axes = _SPHERICAL
        state = "sphericalInvalidState"
    else:
        raise UserError("has a scan without Cartesian or spherical coordinates")
    wanted = list(scan.types)
    if not options.attributes:
        wanted = [name for name in wanted if name in axes or name == state]
    fields = _read_fields(libe57, image, scan, wanted)

    points = np.stack([fields.pop(name) for name in axes], axis=1, dtype=np.float64)
    if axes is _SPHERICAL:
        points = _to_cartesian(points)
    placeholders = 0
    if state in fields:
        is_invalid = fields.pop(state) != 0
        points[is_invalid] = np.nan
        placeholders = int(is_invalid.sum())

    rotation = np.eye(3)
    if scan.quaternion and scan.quaternion != _NO_ROTATION:  # most scans need no import of SciPy
        rotation = base.rotation_matrix(scan.quaternion)
        points = points @ rotation.T
    points += scan.position or 0
    fields = _attributes(fields, scan, rotation)
    return Geometry(points, fields=fields, placeholders=placeholders)


def _to_cartesian(spherical: np.ndarray) -> np.ndarray:
    distance, azimuth, elevation = spherical.T
    horizontal_distance = distance * np.cos(elevation)
    x = horizontal_distance * np.cos(azimuth)
    y = horizontal_distance * np.sin(azimuth)
    z = distance * np.sin(elevation)
    return np.column_stack([x, y, z])


def _field_types(libe57: ModuleType, prototype: Any) -> dict[str, np.dtype]:
    """The narrowest type that holds each numeric field."""
    types = {}
    for index in range(prototype.childCount()):
        node = prototype[index]
        if isinstance(node, libe57.IntegerNode):
            minimum_type = np.min_scalar_type(node.minimum())
            maximum_type = np.min_scalar_type(node.maximum())
            types[node.elementName()] = np.promote_types(minimum_type, maximum_type)
        elif isinstance(node, libe57.FloatNode | libe57.ScaledIntegerNode):
            types[node.elementName()] = np.dtype(np.float64)
    return types


def _read_fields(libe57: ModuleType, image: Any, scan: _StoredScan, names: list[str]) -> Fields:
    """The library fills a block for each field again and again, and we copy the blocks out."""
    block_size = min(scan.size, _BLOCK_POINTS)
    fields = {}
    blocks = {}
    for name in names:
        fields[name] = np.empty(scan.size, scan.types[name])
        blocks[name] = np.empty(block_size)
    buffers = libe57.VectorSourceDestBuffer()
    start = 0
    with base.parsing("E57"):
        for name, block in blocks.items():
            # The two flags ask for conversion to float64, and for scaled values.
            buffer = libe57.SourceDestBuffer(image, name, block, block_size, True, True)
            buffers.append(buffer)
        with closing(scan.points.reader(buffers)) as reader:
            while start < scan.size:
                size = reader.read()
                if not size:
                    break
                end = start + size
                for name, block in blocks.items():
                    fields[name][start:end] = block[:size]
                start = end
    if start != scan.size:
        raise UserError(f"is truncated: a scan ends after {start} of {scan.size} points")
    return fields


def _attributes(fields: Fields, scan: _StoredScan, rotation: np.ndarray) -> Fields:
    """Scans may differ in range and pose, so both are settled before they are joined."""
    for name, (low, high) in scan.limits.items():
        needs_scaling = low < 0 or high > 1
        if name in fields and high > low and needs_scaling:
            fields[name] = to_unit_range(fields[name], (low, high))
    if all(name in fields for name in _NORMALS):
        normals = np.column_stack([fields.pop(name) for name in _NORMALS])
        fields["normal"] = normals @ rotation.T
    if "returnIndex" in fields and "returnCount" in fields:
        return_number = fields.pop("returnIndex") + 1  # E57 counts from 0
        return_count = fields.pop("returnCount")
        fields["returns"] = np.column_stack([return_number, return_count])
    attributes = {}
    for name, values in fields.items():
        _, _, without_namespace = name.rpartition(":")
        attributes[without_namespace] = values
    return attributes
