"""Every form reads back what was written, and damage yields only our own error."""

import contextlib
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from point2vec.errors import Point2VecWarning, UserError
from point2vec.formats import SUFFIXES, read_cloud, read_points
from tests.formats.forms import (
    MESH_FORMS,
    POINT_FORMS,
    random_points,
    refusal,
    seeded,
    write_example,
)

ALL_FORMS = [*POINT_FORMS, *MESH_FORMS]
# These do not say how long they are, so a cut between two lines leaves a valid file.
OPEN_ENDED = {"plain.xyz", "plain.txt", "plain.tsv", "header.csv", "plain.obj"}
OPEN_ENDED |= {"plain.asc", "plain.neu", "plain.xyzi", "plain.xyzn", "plain.xyzrgb"}
SEEDS = st.integers(0, 2**32)


def test_every_suffix_has_a_form():
    assert {name[name.index(".") :] for name in ALL_FORMS} == SUFFIXES


@pytest.mark.filterwarnings("error::point2vec.errors.Point2VecWarning")
@pytest.mark.parametrize("name", POINT_FORMS)
@seeded(max_examples=10)
@given(count=st.integers(2, 200), seed=SEEDS)
def test_points_read_back_exactly(tmp_path, name, count, seed):
    points = random_points(count, seed)
    POINT_FORMS[name](tmp_path / name, points)
    cloud = read_cloud(tmp_path / name)
    np.testing.assert_array_equal(cloud.points, points, strict=True)
    assert (cloud.kind, cloud.parts, cloud.finite) == ("points", None, None)
    assert cloud.points.flags.c_contiguous
    assert cloud.points.flags.writeable


@pytest.mark.parametrize("name", MESH_FORMS)
@seeded(max_examples=5)
@given(count=st.integers(1, 20), seed=SEEDS)
def test_a_mesh_gives_the_same_samples_in_every_form(tmp_path, name, count, seed):
    vertices = random_points(3 * count, seed)
    faces = np.random.default_rng(seed).permutation(3 * count).reshape(-1, 3).tolist()
    MESH_FORMS[name](tmp_path / name, vertices, faces)
    MESH_FORMS["plain.off"](tmp_path / "reference.off", vertices, faces)
    cloud = read_cloud(tmp_path / name)
    assert cloud.kind == "mesh"
    np.testing.assert_array_equal(cloud.points, read_points(tmp_path / "reference.off"))


@pytest.mark.parametrize("name", [name for name in POINT_FORMS if name != "counted.bin"])
def test_survey_coordinates_keep_their_detail(tmp_path, name):
    origin = (665_000, 5_648_000, 200)
    points = random_points() / 8 + origin
    options = {"offsets": origin} if name.endswith((".las", ".laz")) else {}
    POINT_FORMS[name](tmp_path / name, points, **options)
    np.testing.assert_array_equal(read_points(tmp_path / name), points)


@pytest.mark.parametrize("name", [name for name in ALL_FORMS if name not in OPEN_ENDED])
@seeded(max_examples=15)
@given(share=st.integers(0, 95))
def test_a_truncated_file_is_refused(tmp_path, name, share):
    path = write_example(tmp_path, name)
    data = path.read_bytes()
    path.write_bytes(data[: min(len(data) * share // 100, len(data) - 12)])
    refusal(path)


@pytest.mark.parametrize("name", ALL_FORMS)
@seeded(max_examples=25)
@given(seed=SEEDS)
def test_damage_yields_valid_points_or_our_error(tmp_path, name, seed):
    path = write_example(tmp_path, name)
    path.write_bytes(damage(path.read_bytes(), np.random.default_rng(seed)))
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(UserError):
        warnings.simplefilter("always")
        points = read_points(path)
        assert points.shape[1:] == (3,)
        assert np.isfinite(points).all()
    assert {warning.category for warning in caught} <= {Point2VecWarning}


def damage(data, generator):
    """Overwrite, insert or delete a few bytes, or cut off the end."""
    start, length = generator.integers(len(data)), generator.integers(1, 5)
    noise = generator.bytes(length)
    if generator.random() < 0.5:
        noise = bytes(generator.choice(list(b'0129-.,;e" \t\n#\xff\x00'), length).tolist())
    rest = data[start + length :]
    return data[:start] + [noise + rest, noise + data[start:], rest, b""][generator.integers(4)]
