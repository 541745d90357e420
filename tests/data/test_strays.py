"""Stray points are found, thin structure is not, and models pass over what is found."""

from pathlib import Path

import numpy as np
import pytest

import point2vec
from point2vec.data.config import DataConfig
from point2vec.data.strays import find_strays
from tests.support import folders
from tests.support.runs import cli, fit

FORMAT_1 = Path(__file__).parents[1] / "promises" / "format_1"
CHAIR = folders.cloud(1, 0, 600).astype(float)


def strays_of(*extra):
    return sorted(find_strays(np.concatenate([CHAIR, *extra])) - len(CHAIR))


@pytest.mark.parametrize("distance", [2, 50, 1e6])
def test_one_point_is_found_at_any_distance(distance):
    assert strays_of([[distance, distance, 0]]) == [0]


def test_a_far_pair_and_scattered_points_are_found():
    assert strays_of([[9, 9, 9], [9, 9, 9.01]]) == [0, 1]
    assert strays_of([[3, 0, 0], [0, -4, 1], [-2, 2, 5], [1, 7, -3]]) == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [2, 3, 10])
def test_far_points_are_found_scattered_or_in_line(count):
    random, radius = np.random.default_rng(count), np.linalg.norm(CHAIR, axis=1).max()
    for farthest in (2.5, 5, 20) * 5:
        directions = random.normal(size=(count, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        distances = radius * random.uniform(2, farthest, (count, 1))
        assert strays_of(distances * directions) == [*range(count)]
        assert strays_of(distances * directions[0]) == [*range(count)]


@pytest.mark.parametrize("count", [9, 100, 5000])
def test_any_number_of_zeros_beside_an_object_on_a_map(count):
    stray_rows = find_strays(np.r_[2 * CHAIR + [4e5, 5e6, 90], np.zeros((count, 3))])
    assert stray_rows.tolist() == [*range(len(CHAIR), len(CHAIR) + count)]


def test_points_whose_height_marks_missing_data():
    assert strays_of(CHAIR[:60] * [1, 1, 0] - [0, 0, 9999]) == [*range(60)]


def test_points_that_are_scattered_near_by_are_found():
    missed = 0
    for scattered in np.random.default_rng(0).uniform(-1, 1, (100, 10, 3)):
        gaps = np.linalg.norm(scattered[:, None] - CHAIR, axis=2).min(1)
        missed += len(set(np.flatnonzero(gaps > 0.4)) - set(strays_of(scattered)))
    assert missed <= 10  # of 1,000


@pytest.mark.parametrize("count", [64, 200, 1024])
def test_clean_shapes_are_left_alone(count):
    assert sum(find_strays(folders.cloud(i, i, count)).size > 0 for i in range(30)) <= (count < 200)


def test_a_sparse_pole_wire_and_wall_survive():
    along = np.linspace(0, 1, 17)  # four or five times the chair's spacing
    pole = np.c_[0 * along, 1 + 4 * along, 0 * along]
    wire = np.c_[1 + 5 * along, 0.5 - 0.4 * np.sin(np.pi * along), 0 * along]
    wall = np.stack(np.meshgrid([2.0], 3 * along[::2], 3 * along[::2]), -1).reshape(-1, 3)
    assert strays_of(pole) == strays_of(wall) == []
    assert strays_of(wire) in ([], [0])  # its loose end is nearer to the chair than to the wire


def test_the_finding_ignores_position_and_unit():
    cloud = np.r_[CHAIR, [[0, 3, 3]]]
    assert find_strays(cloud * 1e-3 + 6e6).tolist() == [len(CHAIR)]


def test_a_tiny_cloud_has_none():
    assert find_strays(np.r_[CHAIR[:10], [[50, 0, 0]]]).size == 0


def test_a_new_model_passes_over_a_stray_and_still_gives_it_a_feature(tmp_path):
    model = point2vec.load(fit(tmp_path, "pretrain_cpu").last)
    dirty = np.r_[CHAIR[:100], [[30, 0, 0]], CHAIR[100:]]
    np.testing.assert_allclose(model.embed(dirty), model.embed(CHAIR), atol=1e-5)
    features = model.embed_points(dirty)
    assert np.isfinite(features[100]).all()
    np.testing.assert_allclose(np.delete(features, 100, 0), model.embed_points(CHAIR), atol=1e-4)


def test_the_papers_recipe_keeps_every_point(pretrained):
    assert not point2vec.load(pretrained).manifest.preprocessing.drop_strays


def test_a_model_that_was_trained_without_the_filter_has_it_unless_it_is_turned_off(
    workdir, classifier, pretrained
):
    dirty = np.r_[CHAIR, [[30, 0, 0]]]
    for number, path in enumerate([FORMAT_1 / "classify.safetensors", classifier, pretrained]):
        model = point2vec.load(path)
        np.testing.assert_allclose(model.embed(dirty), model.embed(CHAIR), atol=1e-5)
        cli("export", path, "--no-drop_strays", "-o", f"{number}.safetensors")
        for off in (
            point2vec.load(path, drop_strays=False),
            point2vec.load(f"{number}.safetensors"),
        ):
            assert not np.allclose(off.embed(dirty), model.embed(CHAIR), atol=1e-3)


def test_a_users_folder_is_filtered_and_a_benchmark_is_not(workdir):
    folders.shapenet55(Path("benchmark"))
    for file in ("benchmark/shapenet_pc/00000-000.npy", "own/train/a.npy", "own/test/a.npy"):
        folders.write_cloud(Path(file), np.r_[CHAIR, [[30, 0, 0]]])
    sets = [folders.corpus_of(DataConfig(name)).train for name in ("benchmark", "own")]
    assert [len(clouds.cloud(0).points) - len(CHAIR) for clouds in sets] == [1, 0]


def test_a_segmenter_labels_the_stray_too():
    model = point2vec.load(FORMAT_1 / "segment.safetensors", drop_strays=True)
    labels = model.segment(np.r_[CHAIR, [[30, 0, 0]]], "chair")
    assert labels[:-1].tolist() == model.segment(CHAIR, "chair").tolist()
    assert labels[-1] in model.manifest.parts[model.class_names.index("chair")]
