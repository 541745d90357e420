"""Bumps and pits in the ground that a model has found."""

from dataclasses import replace

import laspy
import numpy as np
import pytest

import point2vec
from point2vec import Cloud, UserError
from point2vec.scenes import tile as tiles
from point2vec.scenes.simulator import simulate
from point2vec.scenes.terrain import DoubtfulGround
from tests.support import scenes


def outliers_among(tmp_path, points, is_doubtful):
    """Masks of the bumps and of the pits."""
    tile = scenes.tile_of(Cloud(points), tmp_path / "tile")
    rows = tile.array("rows")
    doubtful = DoubtfulGround(tile)
    probabilities = np.where(is_doubtful[rows], 0.6, 0.99)
    doubtful.add(np.arange(len(rows)), probabilities, rows[:, None])
    outliers, runners_up, is_pit = doubtful.outliers(0.5)
    assert np.array_equal(rows[outliers], runners_up[:, 0])
    return [np.isin(np.arange(len(rows)), rows[outliers[kind]]) for kind in (~is_pit, is_pit)]


@pytest.mark.parametrize("slope", [0, 1])
def test_a_doubtful_bush_is_a_bump_but_not_a_slope_or_a_sure_rock(tmp_path, monkeypatch, slope):
    random = np.random.default_rng(0)
    xy = random.uniform(0, 40, (8000, 2))
    is_bush = np.hypot(*(xy - 10).T) < 1.5
    is_rock = np.hypot(*(xy - 30).T) < 1.5
    z = slope * xy[:, 0] + (1 + 3 * slope) * (is_bush | is_rock)
    is_doubtful = is_bush | ((random.random(len(xy)) < 0.1) & (np.hypot(*(xy - 30).T) > 3))
    monkeypatch.setattr(tiles, "POINTS_AT_ONCE", 1000)
    is_bump, is_pit = outliers_among(tmp_path, np.c_[xy, z], is_doubtful)
    assert np.array_equal(is_bump, is_bush)
    assert not is_pit.any()


def test_an_echo_from_under_a_river_is_a_pit_but_not_the_floor_of_a_gully(tmp_path):
    xy = np.random.default_rng(0).uniform(0, 60, (8000, 2))
    z = np.minimum(abs(xy[:, 0] - 30) - 12, 0)  # a gully, 12 m deep
    is_in_gully = z < 0
    is_echo = is_in_gully & (np.arange(len(z)) % 100 == 0)
    z[is_echo] = -30
    is_bump, is_pit = outliers_among(tmp_path, np.c_[xy, z], is_in_gully)
    assert np.array_equal(is_pit, is_echo)
    assert not is_bump.any()


def test_deep_artefacts_of_a_real_tile_are_not_ground(eval_data, workdir):
    scan = laspy.read(eval_data / "data/lidar_more/france_bridge.laz")
    truth = np.array(scan.classification)
    is_deep = scan.z < scan.xyz[truth == 2, 2].min() - 10
    scan.classification[:] = 1
    scan.write("unclassified.laz")
    codes = point2vec.load("point2vec-airborne").segment("unclassified.laz")
    assert is_deep.sum() > 100
    assert 2 not in codes[is_deep]


@pytest.mark.parametrize("sure_height", [-3, 100])
@pytest.mark.parametrize("sure_count", [0, 5])
def test_too_little_sure_ground_proves_nothing(tmp_path, sure_count, sure_height):
    points = np.random.default_rng(0).uniform(0, 20, (500, 3))
    points[:sure_count, 2] = sure_height
    assert not np.any(outliers_among(tmp_path, points, np.arange(500) >= sure_count))


def test_the_shipped_model_checks_its_ground_and_nothing_else():
    model = point2vec.load("point2vec-airborne")
    labelled = simulate(3, 80, 8, "village in woods")
    scan = replace(labelled, parts=None)
    checked = model.segment(scan, vegetation_heights=())
    model.head.config = replace(model.head.config, bump_height=None)
    unchecked = model.segment(scan, vegetation_heights=())
    is_changed = checked != unchecked
    assert set(unchecked[is_changed]) == {2}
    assert (labelled.parts[is_changed] != 2).mean() > 0.5
    with pytest.raises(UserError, match="bump_height must be a positive"):
        replace(model.head.config, bump_height=-1)
