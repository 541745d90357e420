"""Bumps in the ground that a model has found."""

from dataclasses import replace

import numpy as np
import pytest

import point2vec
from point2vec import Cloud, UserError
from point2vec.scenes import tile as tiles
from point2vec.scenes.simulator import simulate
from point2vec.scenes.terrain import DoubtfulGround
from tests.support import scenes


def bumps_among(tmp_path, points, is_doubtful):
    tile = scenes.tile_of(Cloud(points), tmp_path / "tile")
    rows = tile.array("rows")
    doubtful = DoubtfulGround(tile)
    probabilities = np.where(is_doubtful[rows], 0.6, 0.99)
    doubtful.add(np.arange(len(rows)), probabilities, rows[:, None])
    bumps, runners_up = doubtful.bumps(0.5)
    assert np.array_equal(rows[bumps], runners_up[:, 0])
    return np.isin(np.arange(len(rows)), rows[bumps])


@pytest.mark.parametrize("slope", [0, 1])
def test_a_doubtful_bush_is_a_bump_but_not_a_slope_or_a_sure_rock(tmp_path, monkeypatch, slope):
    random = np.random.default_rng(0)
    xy = random.uniform(0, 40, (8000, 2))
    is_bush = np.hypot(*(xy - 10).T) < 1.5
    is_rock = np.hypot(*(xy - 30).T) < 1.5
    z = slope * xy[:, 0] + (1 + 3 * slope) * (is_bush | is_rock)
    is_doubtful = is_bush | ((random.random(len(xy)) < 0.1) & (np.hypot(*(xy - 30).T) > 3))
    monkeypatch.setattr(tiles, "POINTS_AT_ONCE", 1000)
    assert np.array_equal(bumps_among(tmp_path, np.c_[xy, z], is_doubtful), is_bush)


@pytest.mark.parametrize("sure_count", [0, 5])
def test_too_little_sure_ground_proves_no_bump(tmp_path, sure_count):
    points = np.random.default_rng(0).uniform(0, 20, (500, 3))
    points[:sure_count, 2] = -3
    assert not bumps_among(tmp_path, points, np.arange(500) >= sure_count).any()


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
