"""What is special to E57 and PTX, and to the coordinate systems of LAS."""

import sys

import laspy
import numpy as np
import pye57
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

from point2vec.formats import e57, las_units, read_cloud, read_points
from point2vec.utils.errors import Point2VecWarning
from tests.formats.forms import E57_AXES, as_text, random_points, refusal, write_e57_scans

pytestmark = pytest.mark.filterwarnings("error")

POINTS = random_points()
ORIGIN = np.array([665_000.001, 5_648_000.002, 200])
TURNED = POINTS[:, [1, 0, 2]] * [-1, 1, 1]  # by a quarter, about z


def test_e57_scans_are_placed_and_keep_their_invalid_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(e57, "_BLOCK_POINTS", 7)
    states = np.zeros(30, np.uint8)
    states[[0, 9]] = 1, 2
    fields = {**dict(zip(E57_AXES, POINTS.T, strict=True)), "cartesianInvalidState": states}
    pose = {
        "rotation": {"z": 0.5**0.5, "y": 0, "x": 0, "w": 0.5**0.5},
        "translation": dict(zip("xyz", ORIGIN, strict=True)),
    }
    write_e57_scans(tmp_path / "a.e57", [(fields, {}), (fields, {"pose": pose})])
    cloud = read_cloud(tmp_path / "a.e57")
    assert np.flatnonzero(~cloud.finite).tolist() == [0, 9, 30, 39]
    expected = np.vstack([POINTS, TURNED + ORIGIN])[cloud.finite]
    np.testing.assert_allclose(cloud.points, expected, rtol=0, atol=1e-8)


def test_e57_in_spherical_coordinates(tmp_path):
    fields = {
        "sphericalRange": np.array([2.0, 3, 4]),
        "sphericalAzimuth": np.array([0, np.pi / 2, 0]),
        "sphericalElevation": np.array([0, 0, np.pi / 2]),
    }
    write_e57_scans(tmp_path / "a.e57", [(fields, {})])
    np.testing.assert_allclose(read_points(tmp_path / "a.e57"), np.diag([2, 3, 4]), atol=1e-12)


def test_e57_as_pye57_writes_and_reads_it(tmp_path):
    fields = dict(zip(E57_AXES, POINTS.T.copy(), strict=True))
    fields["intensity"] = np.linspace(0.25, 0.5, 30, dtype=np.float32)
    fields |= {f"color{name}": np.full(30, 51, np.uint8) for name in ("Red", "Green", "Blue")}
    with pye57.E57(str(tmp_path / "ä.e57"), "w") as file:
        file.write_scan_raw(fields, rotation=np.array([0.1, 0.7, -0.5, 0.5]), translation=ORIGIN)
    with pye57.E57(str(tmp_path / "ä.e57")) as file:
        scan = file.read_scan(0, ignore_missing_fields=True)
    cloud = read_cloud(tmp_path / "ä.e57")
    np.testing.assert_allclose(cloud.points.T, [scan[name] for name in E57_AXES], rtol=0, atol=1e-8)
    np.testing.assert_array_equal(cloud.attributes["intensity"], fields["intensity"])
    np.testing.assert_allclose(cloud.attributes["color"], 0.2)


def ptx_scan(matrix, lines):
    return as_text([[len(lines)], [1], matrix[3, :3], *matrix[:3, :3], *matrix, *lines])


def test_ptx_scans_are_placed_and_keep_their_empty_cells(tmp_path):
    matrix = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [*ORIGIN, 1]])
    lines = [[0, 0, 0, 0.5], *([*point, 0.25, 255, 51, 0] for point in POINTS)]
    sky = ptx_scan(matrix, lines[:1])
    (tmp_path / "a.ptx").write_text(sky + ptx_scan(np.eye(4), lines) + ptx_scan(matrix, lines))
    cloud = read_cloud(tmp_path / "a.ptx")
    assert np.flatnonzero(~cloud.finite).tolist() == [0, 1, 32]
    np.testing.assert_array_equal(cloud.points, np.vstack([POINTS, TURNED + ORIGIN]))
    np.testing.assert_allclose(cloud.attributes["color"], [[1, 0.2, 0]] * 60)

    (tmp_path / "a.ptx").write_text(ptx_scan(matrix.T, lines))
    assert "not a matrix that ends in a position" in refusal(tmp_path / "a.ptx")


def save_las(path, vlrs=(), evlrs=()):
    data = laspy.LasData(laspy.LasHeader(point_format=6))
    data.x, data.y, data.z = POINTS.T
    data.vlrs.extend(vlrs)
    data.evlrs = VLRList(evlrs)
    data.write(path)
    return path


def wkt(system):
    return WktCoordinateSystemVlr(pyproj.CRS(system).to_wkt())


def geo_keys(values):
    directory = GeoKeyDirectoryVlr()
    directory.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in values.items()]
    directory.geo_keys_header.number_of_keys = len(values)
    return directory


@pytest.mark.parametrize(
    ("records", "units"),
    [
        ({"vlrs": [wkt("EPSG:4326")]}, (None, 1)),
        ({"vlrs": [wkt("EPSG:2263+5703")]}, (0.3048, 1)),
        ({"evlrs": [wkt("EPSG:2263+5703")]}, (0.3048, 1)),
        ({"vlrs": [geo_keys({1024: 2, 2048: 4326})]}, (None, 1)),
        ({"vlrs": [geo_keys({1024: 1, 3072: 2263, 4099: 9001})]}, (0.3048, 1)),
        ({"vlrs": [geo_keys({3072: 32767, 3076: 9001, 4096: 6360})]}, (1, 0.3048)),
        ({"vlrs": [wkt("EPSG:2263")]}, (0.3048, 0.3048)),
    ],
)
@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.filterwarnings("error")
def test_las_states_its_units(tmp_path, name, records, units):
    assert read_cloud(save_las(tmp_path / name, **records)).metres == units


@pytest.mark.parametrize(
    "record",
    [
        wkt("EPSG:2263"),
        wkt("EPSG:2263+6360"),
        wkt("EPSG:4978"),
        geo_keys({1024: 1, 2048: 4326, 3072: 32632, 4099: 9001}),
        WktCoordinateSystemVlr("''"),
    ],
)
def test_las_with_one_unit_does_not_warn(tmp_path, record):
    np.testing.assert_allclose(
        read_points(save_las(tmp_path / "a.las", [record])), POINTS, atol=0.01
    )


def test_a_coordinate_system_needs_the_whole_extra(tmp_path, monkeypatch):
    path = save_las(tmp_path / "a.las", [wkt("EPSG:2263+5703")])
    monkeypatch.setattr(las_units, "_system", las_units._system.__wrapped__)
    monkeypatch.setitem(sys.modules, "pyproj", None)
    assert 'pip install ".[las]"' in refusal(path)


@pytest.mark.parametrize(
    ("header", "scale", "metres"),
    [
        ("lon,lat,alt", 1e-3, (None, 1)),
        ("lon,lat,h", 1e-3, (None, 1)),
        ("xc (cm),yc (cm),zc (cm)", 1, (1e-2, 1e-2)),
        ("x,y,z", 1e-7, (None, 1)),
        ("x,y,z", 1, (1, 1)),
        ("x (ft),y (ft),z (m)", 1, (0.3048, 1)),
        ("x (mm),y,z", 1, (1e-3, 1e-3)),
        ("x in mm,y in mm,z in mm", 1, (1e-3, 1e-3)),
        ("x [in],y [in],z [in]", 1, (0.0254, 0.0254)),
        ("x (µm),y (µm),z (nanometers)", 1, (1e-6, 1e-9)),
        ("x,y,z\n[cm],[cm],[mm]", 1, (1e-2, 1e-3)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_text_states_its_units(tmp_path, header, scale, metres):
    points = POINTS * [scale, scale, 0.01] + [8, 47, 0]
    (tmp_path / "a.csv").write_text(f"{header}\n" + as_text(points.tolist(), ","), "utf-8")
    cloud = read_cloud(tmp_path / "a.csv")
    assert cloud.metres == metres
    np.testing.assert_array_equal(cloud.points, points)


def test_bare_points_in_two_units_come_with_a_warning(tmp_path):
    with pytest.warns(Point2VecWarning, match="z has another unit than x and y"):
        read_points(save_las(tmp_path / "a.las", [wkt("EPSG:2263+5703")]))
