import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from point2vec.data import primitives
from point2vec.data.generated import PARTS, generate
from point2vec.data.primitives import sample_surface
from point2vec.utils.errors import UserError


def objects(name, number, count=512):
    random = np.random.default_rng(list(PARTS).index(name))
    return [generate(name, count, random) for _ in range(number)]


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("count", [1, 300])
def test_arrays_have_the_promised_form(name, count):
    for points, parts in objects(name, 10, count):
        assert (points.shape, points.dtype) == ((count, 3), np.float32)
        assert (parts.shape, parts.dtype) == ((count,), np.int64)
        assert np.abs(points).max() < 1.25


@pytest.mark.parametrize("name", PARTS)
def test_every_part_occurs_and_every_object_has_several(name):
    present = [set(parts.tolist()) for _, parts in objects(name, 30)]
    assert set.union(*present) == set(range(len(PARTS[name])))
    assert min(map(len, present)) >= 2


@pytest.mark.parametrize("name", PARTS)
def test_the_generator_alone_decides_the_object(name):
    first, second = objects(name, 2)
    np.testing.assert_equal(objects(name, 2), [first, second])
    assert not np.allclose(first[0], second[0])


@pytest.mark.parametrize(
    ("name", "lower", "upper"),
    [
        ("car", "wheels", "cabin"),
        ("chair", "legs", "back"),
        ("lamp", "base", "shade"),
        ("rocket", "fins", "nose"),
        ("teapot", "body", "lid"),
    ],
)
def test_y_is_up_and_parts_match_their_names(name, lower, upper):
    for points, parts in objects(name, 10):
        low, high = (points[parts == PARTS[name].index(part), 1] for part in (lower, upper))
        assert low.mean() < high.mean()


def test_points_are_not_ordered_by_part():
    [(_, parts)] = objects("chair", 1)
    assert np.count_nonzero(np.diff(parts)) > 200


def test_chairs_face_all_four_ways():
    backs = [points[parts == 1].mean(axis=0) for points, parts in objects("chair", 30)]
    assert {round(np.arctan2(x, z) / (np.pi / 2)) % 4 for x, _, z in backs} == {0, 1, 2, 3}


def test_sampling_is_even_by_area():
    box = primitives.box((0, 0, 0), (1, 2, 3))
    points, _ = sample_surface(box, 20_000, np.random.default_rng(0))
    reach = np.abs(points) / [0.5, 1, 1.5]
    np.testing.assert_allclose(reach.max(axis=1), 1)
    on_face = np.isclose(reach, 1)
    np.testing.assert_allclose(on_face.mean(axis=0), np.array([6, 3, 2]) / 11, atol=0.01)
    np.testing.assert_allclose(reach[~on_face].mean(), 0.5, atol=0.01)


def test_a_rod_keeps_its_distance_from_its_axis():
    corners = primitives.rod((1, 1, 1), (1, 4, 5), 0.5, taper=0.2).reshape(-1, 3) - 1
    along = corners @ [0, 0.6, 0.8]
    across = np.linalg.norm(np.cross(corners, [0, 0.6, 0.8]), axis=1)
    np.testing.assert_allclose(across, np.where(np.isclose(along, 5), 0.1, 0.5))


def test_the_bounding_box_does_not_give_the_class_away():
    sides = [np.ptp(points, axis=0) for name in PARTS for points, _ in objects(name, 40)]
    classes = np.repeat(list(PARTS), 40)
    assert cross_val_score(KNeighborsClassifier(), sides, classes).mean() < 0.35


def test_an_unknown_class_lists_the_known_ones():
    with pytest.raises(UserError, match=r"'sofa'.*airplane"):
        generate("sofa", 8, np.random.default_rng(0))
