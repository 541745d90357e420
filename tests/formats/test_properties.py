"""Every form reads back what was written, and damage yields only our own error."""

import json
import re
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from point2vec import formats
from point2vec.formats import SUFFIXES, read_cloud, read_points
from point2vec.formats.base import Geometry
from point2vec.utils.errors import Point2VecWarning, UserError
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
OPEN_ENDED |= {"plain.asc", "plain.neu", "plain.pwn", "plain.xyzi", "plain.xyzn", "plain.xyzrgb"}
# Another form has the same bytes and the same reader.
TWINS = {
    "plain.txt",
    "plain.pwn",
    "plain.asc",
    "plain.neu",
    "plain.xyzi",
    "plain.xyzn",
    "plain.hdf5",
}
ROUNDS = 40
SEEDS = st.integers(0, 2**32)


def test_every_suffix_has_a_form():
    assert {name[name.index(".") :] for name in ALL_FORMS} == SUFFIXES


@pytest.mark.filterwarnings("error::point2vec.Point2VecWarning")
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
def test_a_truncated_file_is_refused(tmp_path, name):
    path = write_example(tmp_path, name)
    data = path.read_bytes()
    for share in range(0, 96, 5):
        path.write_bytes(data[: min(len(data) * share // 100, len(data) - 12)])
        refusal(path)


@pytest.mark.parametrize("name", [name for name in ALL_FORMS if name not in TWINS])
def test_damage_yields_valid_points_or_our_error(tmp_path, name):
    path = write_example(tmp_path, name)
    data = path.read_bytes()
    for seed in range(ROUNDS):
        path.write_bytes(damage(data, np.random.default_rng(seed)))
        assert_valid_or_refused(path)


@pytest.mark.parametrize("name", ["ascii.ply", "binary_big_endian.ply", "ascii.pcd", "plain.off"])
@pytest.mark.parametrize("wrong", [b"", b"0", b"-1", b"x", b"9" * 20, b"float", b"list"])
def test_any_word_of_a_header_may_be_wrong(tmp_path, name, wrong):
    path = write_example(tmp_path, name)
    data = path.read_bytes()
    for word in re.finditer(rb"\S+", data[:300]):
        path.write_bytes(data[: word.start()] + wrong + data[word.end() :])
        assert_valid_or_refused(path)


@pytest.mark.parametrize("wrong", [None, 0, 1, -1, 2**70, 1.5, "SCALAR", [], [[]], {}])
def test_any_value_of_a_gltf_description_may_be_wrong(tmp_path, wrong):
    path = write_example(tmp_path, "embedded.gltf")
    for description in with_one_replaced(json.loads(path.read_text()), wrong):
        path.write_text(json.dumps(description))
        assert_valid_or_refused(path)


def test_a_crash_of_our_own_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    def crash(*_, **__):
        raise IndexError("a bug")

    monkeypatch.setattr(Geometry, "__init__", crash)  # which every reader calls
    for name in ALL_FORMS:
        with pytest.raises(IndexError, match="a bug"):
            read_cloud(write_example(tmp_path, name))


def assert_valid_or_refused(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            points = read_cloud(path).points
        except UserError as error:
            assert_no_crash_of_ours_caused(error)
        else:
            assert points.shape[1:] == (3,)
            assert np.isfinite(points).all()
    assert {warning.category for warning in caught} <= {Point2VecWarning}


def assert_no_crash_of_ours_caused(error):
    """Only a library's exception may become a refusal. Those in C leave no frame of their own."""
    while isinstance(error, UserError):
        error = error.__cause__
    if error is not None:
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        if Path(innermost.filename).is_relative_to(Path(formats.__file__).parent):
            compiled = ("_read_compressed", "_open_image", "_read_fields", "_has_more_points")
            assert innermost.name in compiled or isinstance(error, OSError | MemoryError), error


def with_one_replaced(value, wrong):
    yield wrong
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in with_one_replaced(value[key], wrong):
                changed = value.copy()
                changed[key] = part
                yield changed


def damage(data, generator):
    """Overwrite, insert or delete a few bytes, or cut off the end."""
    start, length = generator.integers(len(data)), generator.integers(1, 5)
    noise = generator.bytes(length)
    if generator.random() < 0.5:
        noise = bytes(generator.choice(list(b'0129-.,;e" \t\n#\xff\x00'), length).tolist())
    rest = data[start + length :]
    return data[:start] + [noise + rest, noise + data[start:], rest, b""][generator.integers(4)]
