"""Stray points are found, thin structure is not, and models pass over what is found."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import point2vec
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


def test_scattered_points_seldom_pass_for_a_line_or_a_plane():
    missed = 0
    for scattered in np.random.default_rng(0).uniform(-1, 1, (100, 10, 3)):
        gaps = np.linalg.norm(scattered[:, None] - CHAIR, axis=2).min(1)
        missed += len(set(np.flatnonzero(gaps > 0.4)) - set(strays_of(scattered)))
    assert missed <= 6  # of 1,000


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


def test_an_old_model_warns_and_can_be_told_to_drop_them(workdir):
    path, dirty = FORMAT_1 / "classify.safetensors", np.r_[CHAIR, [[30, 0, 0]]]
    old = point2vec.load(path)
    with pytest.warns(point2vec.Point2VecWarning, match="1 stray point.*--drop_strays"):
        assert not np.allclose(old.logits(dirty), old.logits(CHAIR), atol=1e-3)
    cli("export", path, "--drop_strays", "-o", "robust.safetensors")
    for model in (point2vec.load(path, drop_strays=True), point2vec.load("robust.safetensors")):
        with warnings.catch_warnings(action="error"):
            np.testing.assert_allclose(model.logits(dirty), old.logits(CHAIR), atol=1e-5)


def test_a_segmenter_labels_the_stray_too():
    model = point2vec.load(FORMAT_1 / "segment.safetensors", drop_strays=True)
    labels = model.segment(np.r_[CHAIR, [[30, 0, 0]]], "chair")
    assert labels[:-1].tolist() == model.segment(CHAIR, "chair").tolist()
    assert labels[-1] in model.manifest.parts[model.class_names.index("chair")]
