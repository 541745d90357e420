from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from point2vec.data.preprocessing import Preprocessing
from point2vec.data.procedural import SHAPES_AN_EPOCH, ProceduralSet
from point2vec.data.shapes.composition import Part
from point2vec.data.shapes.sampling import sample_parts
from point2vec.data.shapes.templates import templates
from tests.support.runs import assert_same_weights, cli, fit, refused, tiny

SHAPES = ProceduralSet(Preprocessing(256))


def test_a_shape_follows_from_its_seed_and_number():
    first = SHAPES.cloud(7).points
    assert np.array_equal(first, SHAPES.cloud(7).points)
    held_out = ProceduralSet(Preprocessing(256), is_held_out=True)
    others = SHAPES.cloud(7 + SHAPES_AN_EPOCH), replace(SHAPES, seed=1).cloud(7), held_out.cloud(7)
    assert not any(np.array_equal(first, other.points) for other in others)


def test_shapes_are_varied_and_often_symmetric():
    clouds = [SHAPES.cloud(number).points for number in range(200)]
    np.testing.assert_allclose([np.linalg.norm(c, axis=1).max() for c in clouds], 1, atol=1e-5)
    thinness = [np.ptp(c, axis=0).min() / np.ptp(c, axis=0).max() for c in clouds]
    assert min(thinness) < 0.1
    assert max(thinness) > 0.9

    def asymmetry(cloud):
        tree = KDTree(cloud)
        gap = min(tree.query(cloud * signs)[0].mean() for signs in ([-1, 1, 1], [1, 1, -1]))
        return gap / tree.query(cloud, 2)[0][:, 1].mean()

    assert 0.4 < np.mean([asymmetry(cloud) < 1.3 for cloud in clouds]) < 1


def test_points_are_uniform_by_area():
    box = Part(templates().kinds["box"][0], [1, 2, 3], [0, 0, 0])
    points = sample_parts([box], 20_000, np.random.default_rng(0))
    fractions = np.isclose(np.abs(points), [1, 2, 3]).mean(0)
    np.testing.assert_allclose(fractions, np.array([6, 3, 2]) / 11, atol=0.015)


@pytest.mark.slow
def test_the_main_command_needs_no_data_and_repeats(tmp_path):
    flags = "--data.data_dir", "procedural", "--trainer.max_steps", 3
    runs = [fit(tmp_path / str(n), "pretrain", *flags, "--data.num_workers", n) for n in (0, 1)]
    assert_same_weights(runs[0].weights, runs[1].weights)
    cli("validate", "--ckpt_path", runs[0].last, "--trainer.default_root_dir", tmp_path / "v")


def test_they_have_no_labels(tmp_path, capsys):
    flags = "--data.data_dir", "procedural"
    assert "classes" in refused(capsys, *tiny(tmp_path, "finetune", *flags))
