"""PDAL and LASzip read what we write, and PDAL runs the manual's recipes."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import laspy
import numpy as np
import pytest
from pyproj import CRS

from tests.scenes.test_las_output import assert_same_but_classes, random_scan
from tests.support import scenes
from tests.support.runs import cli, refused

pytestmark = pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
PDAL = os.environ.get("POINT2VEC_PDAL") or shutil.which("pdal")
needs_pdal = pytest.mark.skipif(not PDAL, reason="PDAL is not installed")
READERS = laspy.LazBackend.Lazrs, laspy.LazBackend.Laszip
MANUAL = (Path(__file__).parents[2] / "docs/deliveries.md").read_text()


def run(command):
    """It must not complain."""
    home = Path(PDAL).parent
    found = {"PROJ_DATA": str(home.parent / "share/proj")} if "POINT2VEC_PDAL" in os.environ else {}
    environment = os.environ | found | {"PATH": f"{home}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def assert_pdal_reads(path, codes):
    run(f"pdal translate {path} by_pdal.csv --writers.text.order=Classification")
    assert np.array_equal(np.loadtxt("by_pdal.csv", delimiter=",", skiprows=1, usecols=0), codes)


def scan_of(point_format):
    """Every bit is random, but for the positions."""
    scan = random_scan(point_format)
    scan.x, scan.y, scan.z = scenes.scene(side=12).points[: len(scan)].T
    return scan


@pytest.mark.parametrize("point_format", range(11))
@pytest.mark.parametrize("target", ["b.las", "b.laz"])
def test_both_readers_find_only_the_classes_changed(scene_model, workdir, point_format, target):
    scan_of(point_format).write("a.las")
    laspy.read("a.las").write("a.laz", laz_backend=laspy.LazBackend.Laszip)
    for source in ("a.las", "a.laz"):
        cli("predict", scene_model, source, "-o", target, "--reclassify", "--overwrite")
        before, codes = laspy.read(source), np.array(laspy.read(target).classification)
        assert set(codes[np.array(before.withheld) == 0]) <= {1, 2, 5, 6}
        for reader in READERS:
            assert_same_but_classes(before, laspy.read(target, laz_backend=reader), codes)


@pytest.mark.parametrize("point_format", [9, 10])
def test_waveforms_of_several_channels_are_written_as_las_only(
    scene_model, workdir, capsys, point_format
):
    scan = scan_of(point_format)
    scan.scanner_channel[:] = np.arange(len(scan)) % 3
    scenes.write(workdir / "tiles/a.laz", scenes.scene())
    scan.write("tiles/b.laz", laz_backend=laspy.LazBackend.Laszip)
    assert "Write a .las file" in refused(capsys, "predict", scene_model, "tiles", "-o", "out")
    assert not (workdir / "out").exists()
    cli("predict", scene_model, "tiles/b.laz", "-o", "b.las")
    before = laspy.read("tiles/b.laz", laz_backend=laspy.LazBackend.Laszip)
    assert_same_but_classes(before, after := laspy.read("b.las"), after.classification)


@needs_pdal
@pytest.mark.parametrize("point_format", [0, 1, 2, 3, 6, 7, 8])  # PDAL reads no waveforms
@pytest.mark.slow
def test_pdal_opens_a_copy(scene_model, workdir, point_format):
    scan = scenes.as_las(scenes.scene(side=12), point_format)
    scan.header.add_crs(CRS("EPSG:2154"))
    scan.write("a.las")
    for flags in (["b.las"], ["b.laz"], ["c.laz", "--confidence"]):
        cli("predict", scene_model, "a.las", "-o", *flags)
        assert_pdal_reads(flags[0], laspy.read(flags[0]).classification)


@needs_pdal
@pytest.mark.parametrize("header", ["x,y,z,a,b,c", "x,y,z,red,green,blue"])
@pytest.mark.parametrize("target", ["b.las", "b.laz"])
def test_pdal_opens_a_converted_scan(scene_model, workdir, header, target):
    points = scenes.scene(side=12).points
    np.savetxt("a.csv", np.c_[points, abs(points).round()], "%g", ",", header=header, comments="")
    cli("predict", scene_model, "a.csv", "-o", target, "--confidence")
    scan = laspy.read(target, laz_backend=laspy.LazBackend.Laszip)
    assert scan.header.global_encoding.wkt
    assert set(scan.return_number) == set(scan.number_of_returns) == {1}
    assert_pdal_reads(target, scan.classification)


@needs_pdal
def test_the_recipes_of_the_manual(scene_model, workdir):
    x, y = np.mgrid[0.25:20:0.5, 0.25:20:0.5].reshape(2, -1)
    above = np.resize([0, 0, 0, 0.3, 1, 4, 0], len(x))
    header = laspy.LasHeader(point_format=6)
    header.add_crs(CRS("EPSG:2154"))
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = x, y, 100 + 0.1 * x + above
    scan.classification = np.where(above, 5, 2)
    scan.return_number[:] = scan.number_of_returns[:] = 1
    scan.write("tile.laz")
    cli("predict", scene_model, "tile.laz", "-o", "classified.laz", "--keep", "2,5")
    square = {"type": "Polygon", "coordinates": [[[0, 0], [5, 0], [5, 5], [0, 5], [0, 0]]]}
    polygons = {
        "type": "FeatureCollection",
        "crs": {"type": "name", "properties": {"name": "EPSG:2154"}},
        "features": [{"type": "Feature", "properties": {"code": 6}, "geometry": square}],
    }
    Path("polygons.geojson").write_text(json.dumps(polygons))
    for recipe in re.findall(r"```console\n(pdal .*?)```", MANUAL, re.DOTALL):
        run(recipe)

    run("pdal translate terrain.tif terrain.csv --readers.gdal.header=Z")
    terrain = np.genfromtxt("terrain.csv", delimiter=",", skip_header=1)
    terrain = terrain[terrain[:, 2] > 0]
    assert len(terrain) > 300
    np.testing.assert_allclose(terrain[:, 2], 100 + 0.1 * terrain[:, 0], atol=0.07)
    np.testing.assert_allclose(laspy.read("heights.laz").HeightAboveGround, above, atol=0.07)
    labelled = np.array(laspy.read("labelled.laz").classification)
    assert np.array_equal(labelled == 6, (x < 5) & (y < 5))
