"""The units of a LAS file's coordinate system, through pyproj."""

import math
from functools import lru_cache
from typing import Any

from point2vec.formats.base import DEGREES, FEET, METRES, Unit, Units
from point2vec.utils.errors import import_extra

# GeoTIFF's keys, and its codes for units.
_MODEL, _PROJECTED, _PROJECTED_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 3072, 3076, 4096, 4099
_GEOCENTRIC = Unit("geocentric metres", None)
_STRETCHED = Unit("a projection that stretches x", None)
_MODELS = {2: DEGREES, 3: _GEOCENTRIC}
_UNIT_CODES = {9001: METRES, 9002: FEET, 9003: FEET}
_LAST_EPSG_CODE = 32766
_OF_THE_WORLD = ("Popular Visualisation", "Mercator", "Equidistant Cylindrical")  # projections
_MOST_DISTORTION = 0.05


def stated_units(wkt: str | None, header: Any) -> Units:
    """From the well-known text, or else from the header's GeoTIFF keys."""
    found = [key for one in header.vlrs.get("GeoKeyDirectoryVlr") for key in one.geo_keys]
    keys = {key.id: key.value_offset for key in found if not key.tiff_tag_location}
    system = _system(wkt) if wkt else None
    across, up = _units(system)
    if across is None:
        system = _by_code(keys.get(_PROJECTED, 0))
        across = _MODELS.get(keys.get(_MODEL, 0)) or _UNIT_CODES.get(keys.get(_PROJECTED_UNIT, 0))
    up = up or _UNIT_CODES.get(keys.get(_VERTICAL_UNIT, 0))
    up = up or _units(_by_code(keys.get(_VERTICAL, 0)))[0]
    units = Units.stated(across or _units(system)[0], up)
    return units._replace(across=_on_the_ground(units.across, system, header))


def _by_code(code: int) -> Any:
    return _system(f"EPSG:{code}") if 0 < code <= _LAST_EPSG_CODE else None


@lru_cache(maxsize=64)  # the tiles of a survey share one system
def _system(text: str) -> Any:
    pyproj = import_extra("pyproj", "las", "reading the coordinate system of LAS and LAZ")
    try:
        return pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        return None  # many programs write a broken one, which says as much as none


def _units(system: Any) -> tuple[Unit | None, Unit | None]:
    """Those of the first axis and of any third."""
    if system is None:
        return None, None
    if system.is_geocentric:
        return _GEOCENTRIC, _GEOCENTRIC
    units = [*map(_of_axis, system.axis_info), None, None, None]
    return DEGREES if system.is_geographic else units[0], units[2]


def _of_axis(axis: Any) -> Unit:
    metres = axis.unit_conversion_factor
    for unit in (METRES, FEET):  # surveyors' feet differ by millionths
        if unit.metres and math.isclose(metres, unit.metres, rel_tol=0.01):
            return unit
    return Unit(axis.unit_name, metres)


def _on_the_ground(unit: Unit, system: Any, header: Any) -> Unit:
    """A map of the whole world is stretched: in Oslo, a metre of Web Mercator is half a metre."""
    while system is not None and (system.is_compound or system.is_bound):
        system = system.source_crs if system.is_bound else system.sub_crs_list[0]
    method = system and system.is_projected and system.coordinate_operation.method_name
    if not (method and method.startswith(_OF_THE_WORLD) and unit.metres):
        return unit
    import pyproj

    projection, middle = pyproj.Proj(system), (header.mins + header.maxs)[:2] / 2
    scales = projection.get_factors(*projection(middle[0], middle[1], inverse=True))
    if not abs(scales.parallel_scale / scales.meridional_scale - 1) < _MOST_DISTORTION:
        return _STRETCHED
    metres = unit.metres / scales.parallel_scale
    return Unit(f"{metres:.3f} m", metres)
