"""Scans that lie on their side or upside down, and upright ones that merely look odd."""

from dataclasses import replace

import numpy as np
import pytest

import point2vec
from point2vec import UserError
from point2vec.scenes import orientation
from point2vec.scenes.orientation import require_not_on_its_side, require_not_upside_down
from point2vec.scenes.simulator import simulate
from tests.support import scenes
from tests.support.runs import refused

pytestmark = pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")


def check(points):
    require_not_on_its_side(points, "z", "scan")
    require_not_upside_down(points, "z", "scan")


def terrain(height, side=100):
    x, y = np.random.default_rng(0).uniform(-side / 2, side / 2, (2, 20_000))
    return np.c_[x, y, height(x, y)]


def box(*sides):
    random = np.random.default_rng(0)
    points = random.random((30_000, 3))
    points[np.arange(len(points)), random.integers(3, size=len(points))] = 0
    points[::2] = 1 - points[::2]
    return points * sides


UPRIGHT = {
    "slope of 55 degrees": terrain(lambda x, y: 1.43 * x),
    "gorge": terrain(lambda x, y: -40.0 * (abs(x) < 10)),
    "quarry": terrain(lambda x, y: -20.0 * (np.hypot(x, y) < 25)),
    "dam": terrain(lambda x, y: 12.0 * (abs(x) < 30)),
    "maize": terrain(lambda x, y: 2.8 * (np.arange(len(x)) % 6 > 0)),
    "hall": box(40, 30, 8),
    "corridor": box(2, 40, 3),
    "cliff on a map": terrain(lambda x, y: 6 * x) + np.array([650_000, 6_860_000, 900]),
}


@pytest.mark.parametrize("name", UPRIGHT)
def test_odd_upright_scans_pass(name):
    assert check(UPRIGHT[name]) is None


@pytest.mark.parametrize("side", [40, 90])
def test_each_wrong_pose_is_named(side):
    points = scenes.scene(side, side, density=3).points
    check(points)
    for axis, order in (("y", [1, 2, 0]), ("x", [2, 0, 1])):
        with pytest.raises(UserError, match=f"Give --up_axis {axis}"):
            check(points[:, order])
    with pytest.raises(UserError, match="upside down"):
        check(points * [1, -1, -1])


def test_houses_alone_show_which_way_is_up():
    village = terrain(lambda x, y: 7.0 * ((x % 30 < 10) & (y % 30 < 12)))
    check(village)
    with pytest.raises(UserError, match="upside down"):
        check(village * [1, -1, -1])


@pytest.mark.slow
def test_a_model_checks_unless_its_own_axis_is_stated(scene_model):
    upright = scenes.scene(side=40).points
    y_up = upright[:, [1, 2, 0]]
    model = point2vec.load(scene_model)
    for use in (model.segment, model.embed_points):
        with pytest.raises(UserError, match="Give --up_axis y"):
            use(y_up)
    y_model = point2vec.load(scene_model, up_axis="y")
    assert np.array_equal(y_model.segment(y_up), model.segment(upright))
    with pytest.raises(UserError, match="Give --up_axis z"):
        y_model.segment(upright)
    with pytest.raises(UserError, match="y points down"):
        y_model.segment(-y_up)
    assert len(point2vec.load(scene_model, up_axis="z").segment(y_up)) == len(y_up)


def test_commands_refuse_a_scan_that_is_upside_down(scene_model, workdir, capsys):
    cloud = scenes.scene(side=40)
    scenes.write(workdir / "d/a.laz", replace(cloud, points=cloud.points * [1, -1, -1]))
    for command in (
        ["predict", scene_model, "d", "-o", "out"],
        ["visualize", scene_model, "d", "-o", "a.png"],
        ["test", "--ckpt_path", scene_model, "--data.data_dir", "d"],
    ):
        assert "a.laz: is upside down" in refused(capsys, *command)


def test_returns_show_which_way_is_up_in_a_closed_forest():
    random = np.random.default_rng(0)
    points = random.random((20_000, 3)) * [50, 50, 25]
    goes_on = 25 * random.random(len(points)) < points[:, 2] - 5
    returns = np.c_[np.ones(len(points)), 1 + goes_on]
    require_not_upside_down(points, "z", "scan", returns)
    require_not_upside_down(-points, "z", "scan")
    with pytest.raises(UserError, match="upside down"):
        require_not_upside_down(-points, "z", "scan", returns)


@pytest.mark.parametrize("seed", [4, 11])
def test_a_small_tile_whose_roofs_are_more_even_than_its_ground_is_upright(seed):
    points = simulate(seed, 30, 12, "suburb").points
    assert not orientation._is_upside_down(points, None)


def test_false_echoes_below_the_ground_are_no_hanging_trees():
    random = np.random.default_rng(0)
    ground = random.uniform([0, 0, 0], [60, 60, 0.03], (40_000, 3))
    static = random.uniform([0, 0, -60], [60, 60, -1], (800, 3))
    require_not_upside_down(np.r_[ground, static], "z", "scan")
    reflection = random.uniform([20, 20, -9], [23, 23, -4], (200, 3))
    require_not_upside_down(np.r_[ground[(ground < 25).all(1)], reflection], "z", "scan")
    crowns = random.uniform([20, 20, -9], [35, 35, -4], (4000, 3))
    with pytest.raises(UserError, match="upside down"):
        require_not_upside_down(np.r_[ground, static, crowns], "z", "scan")
