import errno
import os
import subprocess
import sys

import numpy as np
import pytest

from point2vec.formats import SUFFIXES, base, read_cloud, read_points
from point2vec.utils.errors import Point2VecWarning
from tests.formats.forms import (
    MESH_FORMS,
    POINT_FORMS,
    random_points,
    refusal,
    write_example,
    write_text,
)


def test_importing_loads_no_heavy_library():
    code = "import sys, point2vec.formats; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {
        "torch",
        "trimesh",
        "h5py",
        "laspy",
        "lzf",
        "pye57",
        "pyproj",
        "mapbox_earcut",
    } & set(loaded)


def test_a_suffix_may_have_any_case_and_a_path_may_be_a_string(tmp_path):
    write_text(tmp_path / "scan.XYZ", random_points())
    np.testing.assert_array_equal(read_points(str(tmp_path / "scan.XYZ")), random_points())


def test_paths_that_are_no_cloud(tmp_path):
    (tmp_path / "folder.ply").mkdir()
    (tmp_path / "scan.dwg").write_text("1 2 3")
    assert refusal(tmp_path / "missing.ply") == "does not exist"
    assert refusal(tmp_path / "folder.ply") == "is not a file"
    assert ".ply" in refusal(tmp_path / "scan.dwg")


@pytest.mark.parametrize("suffix", sorted(SUFFIXES))
@pytest.mark.parametrize("content", [b"", b"\n", b"<html>404 Not Found</html>\n" * 9, bytes(500)])
def test_empty_and_foreign_files_are_refused(tmp_path, suffix, content):
    path = tmp_path / f"scan{suffix}"
    path.write_bytes(content)
    assert refusal(path)


@pytest.mark.parametrize("name", [name for name in POINT_FORMS if ".la" not in name])
def test_non_finite_points_are_dropped_and_counted(tmp_path, name):
    points = random_points(6)
    points[0, 1], points[4] = np.nan, -np.inf
    POINT_FORMS[name](tmp_path / name, points)
    with pytest.warns(Point2VecWarning, match=f"{name}: dropped 2 of 6 points"):
        cloud = read_cloud(tmp_path / name)
    assert cloud.finite.tolist() == [False, True, True, True, False, True]
    np.testing.assert_array_equal(cloud.points, points[cloud.finite])


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (np.empty((0, 3)), "no points"),
        (np.full((5, 3), np.nan), "no finite points"),
        (np.ones((5, 3)), "degenerate"),
        (np.array([[1.0, 2, 3]]), "degenerate"),
    ],
)
@pytest.mark.parametrize("name", ["plain.npy", "ascii.ply", "header.csv"])
def test_degenerate_clouds_are_refused(tmp_path, name, points, cause):
    POINT_FORMS[name](tmp_path / name, points)
    assert cause in refusal(tmp_path / name)


@pytest.mark.parametrize("name", [*POINT_FORMS, *MESH_FORMS])
def test_every_form_keeps_the_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(base, "MAX_POINTS", 3)
    assert "the limit is 3" in refusal(write_example(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.ply", "ply\nformat binary_little_endian 1.0\nelement vertex {}\nend_header\n"),
        ("a.pcd", "FIELDS x y z\nPOINTS {}\nDATA binary\n"),
        ("a.off", "OFF\n{} 1 0\n"),
        ("a.pts", "{}\n1 2 3\n"),
        ("a.npy", "\x93NUMPY\1\0\x3c\0{{'descr':'<f4','fortran_order':False,'shape':({},3)}}\n"),
    ],
)
def test_a_header_alone_can_exceed_the_limit(tmp_path, name, header):
    (tmp_path / name).write_bytes(header.format(base.MAX_POINTS + 1).encode("latin-1"))
    assert "has 100,000,001 points" in refusal(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("plain.e57", "pye57", "e57"),
        ("plain.las", "laspy", "las"),
        ("plain.laz", "lazrs", "las"),
        ("binary_compressed.pcd", "lzf", "pcd"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    path = write_example(tmp_path, name)
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in refusal(path)


@pytest.mark.parametrize("name", POINT_FORMS)
def test_a_failing_disk_is_not_called_damage(tmp_path, monkeypatch, name):
    path = write_example(tmp_path, name)

    def fail(*arguments, **options):
        raise OSError(errno.EIO, "in the library's own words")

    for opener in ("io.open", "h5py.File"):
        monkeypatch.setattr(opener, fail)
    assert refusal(path) == f"cannot be read ({os.strerror(errno.EIO)})"


def test_invalid_pixels_at_the_origin_are_dropped(tmp_path):
    np.save(tmp_path / "a.npy", np.vstack([np.zeros((10, 3)), random_points()]))
    with pytest.warns(Point2VecWarning, match="dropped 10 of 40 points at 0 0 0"):
        cloud = read_cloud(tmp_path / "a.npy")
    np.testing.assert_array_equal(cloud.points, random_points())
    assert cloud.finite.tolist() == [False] * 10 + [True] * 30
