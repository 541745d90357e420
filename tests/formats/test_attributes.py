"""Attributes have one spelling and one range, whatever the format."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from point2vec.formats import read_cloud
from point2vec.utils.errors import Point2VecWarning
from tests.formats.attribute_forms import ATTRIBUTE_FORMS, random_cloud, save_gltf, stack
from tests.formats.forms import as_text, seeded

pytestmark = pytest.mark.filterwarnings("error::point2vec.Point2VecWarning")

TRIANGLE = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]], np.float32)


def assert_attributes(cloud, expected, names, rows=slice(None)):
    for name in names:
        found = cloud.attributes[name]
        np.testing.assert_allclose(
            found, expected[name][rows], atol=1e-6, strict=True, err_msg=name
        )
        assert found.flags.writeable
        assert found.flags.c_contiguous


@pytest.mark.parametrize("name", ATTRIBUTE_FORMS)
@seeded(max_examples=4)
@given(count=st.integers(30, 120), seed=st.integers(0, 2**32))
def test_attributes_read_back(tmp_path, name, count, seed):
    (write, names), (table, expected) = ATTRIBUTE_FORMS[name], random_cloud(count, seed)
    write(tmp_path / name, table)
    cloud, bare = read_cloud(tmp_path / name), read_cloud(tmp_path / name, attributes=False)
    np.testing.assert_array_equal(cloud.points, stack(table, "x y z"), strict=True)
    assert_attributes(cloud, expected, names)
    np.testing.assert_array_equal(bare.points, cloud.points)
    assert bare.attributes == {}


@pytest.mark.parametrize("name", [name for name in ATTRIBUTE_FORMS if ".la" not in name])
def test_attributes_lose_the_rows_that_the_points_lose(tmp_path, name):
    (write, names), (table, expected) = ATTRIBUTE_FORMS[name], random_cloud(40, 0)
    table["y"][[1, 39]] = np.nan
    write(tmp_path / name, table)
    with pytest.warns(Point2VecWarning, match="dropped 2 of 40 points"):
        cloud = read_cloud(tmp_path / name)
    assert np.flatnonzero(~cloud.finite).tolist() == [1, 39]
    assert_attributes(cloud, expected, names, cloud.finite)


def attributes_of(folder, header, rows):
    lines = [[i + 0.5, 0, 0, *row] for i, row in enumerate(rows)]
    (folder / "a.csv").write_text(f"x,y,z,{header}\n" + as_text(lines, ","))
    return read_cloud(folder / "a.csv").attributes


@pytest.mark.parametrize("values", [(0, 0.2), (0, 51), (0, 13107), (-2048, -1229)])
def test_the_usual_ranges_of_intensity(tmp_path, values):
    found = attributes_of(tmp_path, "scalar_Intensity", [[value] for value in values])
    np.testing.assert_allclose(found["intensity"], [0, 0.2], rtol=1e-6)


def test_a_splat_has_the_colour_of_its_first_harmonic(tmp_path):
    found = attributes_of(tmp_path, "f_dc_0,f_dc_1,f_dc_2", [[0, np.pi**0.5, -9]] * 2)
    np.testing.assert_allclose(found["color"], [[0.5, 1, 0]] * 2)


def test_other_fields_keep_their_values_under_plain_names(tmp_path):
    found = attributes_of(
        tmp_path, "GPS Time (s),a,A,Normal,note", [[1.5e9 + 0.001, 1, 2, 3, "ok"]] * 2
    )
    assert {name: values[0] for name, values in found.items()} == {
        "gps_time": 1.5e9 + 0.001,
        "a": 1,
        "a_2": 2,
        "raw_normal": 3,
    }


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        ('1.5;2;3;2,619\n4;5;6;"1,234.5"\n', [2619, 1234.5]),
        ("1,5;2;3;2.619\n4;5;6;0.5\n", [2619, 0.5]),
        ("1;2;3;2,619\n4;5;6;0,5\n", [2.619, 0.5]),
    ],
)
def test_a_field_has_the_decimal_mark_of_its_file(tmp_path, rows, values):
    (tmp_path / "a.csv").write_text("x;y;z;mass\n" + rows)
    assert read_cloud(tmp_path / "a.csv").attributes["mass"].tolist() == values


def test_a_word_among_a_fields_numbers_is_reported(tmp_path):
    with pytest.warns(Point2VecWarning, match="column mass has words such as 'heavy'"):
        found = attributes_of(tmp_path, "mass", [[1], ["heavy"], [3]])
    np.testing.assert_array_equal(found["mass"], [1, np.nan, 3])


def test_a_mesh_blends_its_colours_but_not_its_classes(tmp_path):
    classes = np.array([[2], [6], [6]], np.uint8)
    arrays = {"POSITION": TRIANGLE, "COLOR_0": TRIANGLE, "_CLASSIFICATION": classes}
    save_gltf(tmp_path / "a.glb", arrays, {})
    cloud = read_cloud(tmp_path / "a.glb")
    np.testing.assert_allclose(cloud.attributes["color"], cloud.points, atol=1e-6)
    x, y, _ = cloud.points.T
    nearest = np.where(1 - x - y > np.maximum(x, y), 2, 6)
    np.testing.assert_array_equal(cloud.attributes["classification"], nearest)
    assert (cloud.attributes["normal"] == [0, 0, 1]).all()


def test_samples_have_the_fields_of_their_face(tmp_path):
    (tmp_path / "a.ply").write_text(
        "ply\nformat ascii 1.0\nelement vertex 5\nproperty float x\nproperty float y\n"
        "property float z\nelement face 2\nproperty list uchar float texcoord\n"
        "property list uchar int vertex_indices\nproperty int part\nend_header\n"
        "0 0 0\n1 0 0\n1 1 0\n0 1 0\n0 0 1\n0 4 0 1 2 3 7\n2 0.5 0.5 3 0 1 4 9\n"
    )
    cloud = read_cloud(tmp_path / "a.ply")
    np.testing.assert_array_equal(cloud.attributes["part"], np.where(cloud.points[:, 2], 9, 7))
