"""The units of a LAS file's coordinate system, through pyproj."""

import math
from collections import defaultdict
from functools import lru_cache
from typing import Any

from point2vec.formats.base import DEGREES, FEET, METRES, Unit, Units
from point2vec.utils.errors import import_extra

# GeoTIFF's keys.
_MODEL = 1024
_PROJECTED = 3072
_PROJECTED_UNIT = 3076
_VERTICAL = 4096
_VERTICAL_UNIT = 4099

_GEOCENTRIC = Unit("geocentric metres", None)
_STRETCHED = Unit("a projection that stretches x", None)
_MODELS = {2: DEGREES, 3: _GEOCENTRIC}
_UNIT_CODES = {9001: METRES, 9002: FEET, 9003: FEET}
_LAST_EPSG_CODE = 32766
_WORLD_PROJECTIONS = ("Popular Visualisation", "Mercator", "Equidistant Cylindrical")
_MAX_DISTORTION = 0.05


def stated_units(wkt: str | None, header: Any) -> Units:
    """The units from the well-known text, or else from the header's GeoTIFF keys."""
    keys = _geotiff_keys(header)
    system = _system(wkt) if wkt else None
    across, up = _units(system)
    if across is None:
        system = _by_code(keys[_PROJECTED])
        across = _MODELS.get(keys[_MODEL])
        if across is None:
            across = _UNIT_CODES.get(keys[_PROJECTED_UNIT])
    if across is None:
        across, _ = _units(system)
    if up is None:
        up = _UNIT_CODES.get(keys[_VERTICAL_UNIT])
    if up is None:
        vertical_system = _by_code(keys[_VERTICAL])
        up, _ = _units(vertical_system)  # its only axis is the vertical one
    units = Units.stated(across, up)
    across = _on_the_ground(units.across, system, header)
    return Units(across, units.up)


def _geotiff_keys(header: Any) -> dict[int, int]:
    """The keys whose values are codes. A key that is missing reads as 0."""
    keys = defaultdict(int)
    for directory in header.vlrs.get("GeoKeyDirectoryVlr"):
        for key in directory.geo_keys:
            if not key.tiff_tag_location:
                keys[key.id] = key.value_offset
    return keys


def _by_code(code: int) -> Any:
    if 0 < code <= _LAST_EPSG_CODE:
        return _system(f"EPSG:{code}")
    return None


@lru_cache(maxsize=64)  # the tiles of a survey share one system
def _system(text: str) -> Any:
    pyproj = import_extra("pyproj", "las", "reading the coordinate system of LAS and LAZ")
    try:
        return pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        return None  # many programs write a broken one, which says as much as none


def _units(system: Any) -> tuple[Unit | None, Unit | None]:
    """The units of a coordinate system's first axis, and of its third if it has one."""
    if system is None:
        return None, None
    if system.is_geocentric:
        return _GEOCENTRIC, _GEOCENTRIC
    axes = system.axis_info
    first = None
    third = None
    if system.is_geographic:
        first = DEGREES
    elif axes:
        first = _axis_unit(axes[0])
    if len(axes) >= 3:
        third = _axis_unit(axes[2])
    return first, third


def _axis_unit(axis: Any) -> Unit:
    metres = axis.unit_conversion_factor
    for unit in (METRES, FEET):  # surveyors' feet differ by millionths
        if unit.metres and math.isclose(metres, unit.metres, rel_tol=0.01):
            return unit
    return Unit(axis.unit_name, metres)


def _on_the_ground(unit: Unit, system: Any, header: Any) -> Unit:
    """A map of the whole world is stretched: in Oslo, a metre of Web Mercator is half a metre."""
    system = _horizontal_part(system)
    if not unit.metres or not _is_world_map(system):
        return unit
    import pyproj

    projection = pyproj.Proj(system)
    x, y, _ = (header.mins + header.maxs) / 2
    longitude, latitude = projection(x, y, inverse=True)
    scales = projection.get_factors(longitude, latitude)
    distortion = abs(scales.parallel_scale / scales.meridional_scale - 1)
    if not distortion < _MAX_DISTORTION:  # or is NaN
        return _STRETCHED
    metres = unit.metres / scales.parallel_scale
    return Unit(f"{metres:.3f} m", metres)


def _horizontal_part(system: Any) -> Any:
    while system is not None:
        if system.is_bound:
            system = system.source_crs
        elif system.is_compound:
            system = system.sub_crs_list[0]
        else:
            break
    return system


def _is_world_map(system: Any) -> bool:
    if system is None or not system.is_projected:
        return False
    method = system.coordinate_operation.method_name or ""
    return method.startswith(_WORLD_PROJECTIONS)
