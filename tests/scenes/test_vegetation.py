"""The codes 3, 4 and 5."""

from dataclasses import replace

import numpy as np
import pytest

import point2vec
from point2vec import Cloud, UserError
from point2vec.scenes import tile as tiles
from point2vec.scenes.vegetation import split_vegetation
from tests.support import scenes
from tests.support.runs import cli, refused


@pytest.fixture(scope="module")
def scan():
    labelled = scenes.scene()
    return replace(labelled, parts=0 * labelled.parts)


@pytest.mark.parametrize("ground_count", [6000, 300])
def test_heights_are_above_a_steep_and_curved_ground(tmp_path, monkeypatch, ground_count):
    random = np.random.default_rng(0)
    xy = random.uniform(0, 40, (ground_count + 3000, 2))
    heights = np.r_[np.zeros(ground_count), random.choice([0.2, 1, 2, 15], 3000)]
    truth = np.select([heights == 0, heights < 0.5, heights < 1.5], [2, 3, 4], 5)
    z = 0.7 * xy[:, 0] + np.sin(xy[:, 1] / 6) + heights
    tile = scenes.tile_of(Cloud(np.c_[xy, z]), tmp_path / "tile")
    truth = truth[tile.array("rows")]
    codes = np.where(truth == 2, 2, 5)
    monkeypatch.setattr(tiles, "POINTS_AT_ONCE", 1000)
    split_vegetation(tile, codes, np.ones(len(codes), bool), (0.5, 1.5), closed=())
    assert (codes == truth)[truth != 2].mean() > 0.97


def test_the_heights_can_be_chosen_and_a_stored_model_keeps_its_one_code(
    scene_model, scan, workdir
):
    model = point2vec.load(scene_model)
    plain = model.segment(scan)
    split = model.segment(scan, vegetation_heights=(3, 6))
    assert set(plain).isdisjoint({3, 4})
    assert set(split[plain == 5]) == {3, 4, 5}
    assert np.array_equal(split[plain != 5], plain[plain != 5])
    assert 4 not in model.segment(scan, vegetation_heights=(3, 6), keep=[4])

    scenes.write(workdir / "a.laz", scan)
    cli("predict", scene_model, "a.laz", "-o", "a.txt", "--vegetation_heights", "3,6")
    assert (np.loadtxt("a.txt") == split).mean() > 0.99
    cli("predict", "point2vec-airborne", "a.laz", "-o", "b.txt", "--vegetation_heights", "none")
    assert set(np.loadtxt("b.txt")) & {3, 4, 5} == {5}


def test_heights_that_cannot_be_used_are_refused(scene_model, classifier, scan, workdir, capsys):
    scenes.write(workdir / "a.laz", scan)
    for model, heights, cause in [
        (scene_model, "2,1", "the lower one first"),
        (scene_model, "nan,1", "the lower one first"),
        (scene_model, "1", "neither two heights"),
        (classifier, "none", "is for models of scenes"),
    ]:
        assert cause in refused(capsys, "predict", model, "a.laz", "--vegetation_heights", heights)
    model = point2vec.load(scene_model)
    model.manifest = replace(model.manifest, parts=((1,), (2,), (5,), (6,)))
    with pytest.raises(UserError, match="cannot split vegetation"):
        model.segment(scan, vegetation_heights=(1, 2))
