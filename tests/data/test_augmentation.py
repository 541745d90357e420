"""The augmentations that imitate scans, unknown poses, and balanced sampling."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import point2vec
from point2vec.data.augmentation import AugmentConfig, augment, draw_rows
from point2vec.data.loaders import TrainingSampler
from tests.support import folders
from tests.support.runs import fit, refused, tiny

BALL = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))


def moved(**settings):
    points = BALL.expand(100, -1, -1)
    return augment(points, AugmentConfig(**settings), True), augment(points, AugmentConfig(), True)


def test_jitter_reaches_half_of_the_clouds():
    spreads = torch.sub(*moved(jitter=0.05)).flatten(1).std(1)
    assert 30 < (spreads > 0).sum() < 70
    assert 0.04 < spreads.max() < 0.06


def test_a_tumble_is_a_rotation_in_any_direction():
    after, before = moved(tumble=1.0)
    maps = torch.linalg.lstsq(before, after).solution
    torch.testing.assert_close(maps @ maps.mT, torch.eye(3).expand_as(maps), atol=1e-4, rtol=0)
    assert (maps.det() > 0).all()
    assert maps.mean(0).abs().max() < 0.2


@pytest.mark.parametrize("kind", ["crop", "drop"])
def test_a_crop_takes_one_side_and_a_drop_any_points(kind):
    points = torch.cat([BALL, torch.full((50, 3), 99.0)]).expand(100, -1, -1)
    rows = draw_rows(points, torch.full((100,), 200), 200, AugmentConfig(**{kind: 0.8}))
    assert rows.max() < 200  # never the padding
    kept = [kept_rows.unique() for kept_rows in rows]
    assert 30 < sum(len(kept_rows) == 200 for kept_rows in kept) < 70
    assert 40 <= min(map(len, kept)) < 60
    offsets = torch.stack(
        [BALL[kept_rows].mean(0).norm() for kept_rows in kept if len(kept_rows) < 100]
    )
    assert (offsets > 0.6).all() if kind == "crop" else (offsets < 0.6).all()


@pytest.mark.parametrize("kind", ["jitter", "tilt", "stretch"])
def test_often_is_the_share_that_a_damage_reaches(kind):
    changes = torch.sub(*moved(often=0.15, **{kind: 1.5})).flatten(1).abs().amax(1)
    assert 5 < (changes > 1e-5).sum() < 28


def test_a_tilt_is_a_small_rotation():
    after, before = moved(tilt=20, often=1.0)
    maps = torch.linalg.lstsq(before, after).solution
    torch.testing.assert_close(maps @ maps.mT, torch.eye(3).expand_as(maps), atol=1e-4, rtol=0)
    assert 15 < np.abs(Rotation.from_matrix(maps.numpy()).as_rotvec(degrees=True)).max() < 21


def test_holes_are_whole_neighbourhoods():
    line = torch.cat([torch.arange(200.0)[:, None].expand(-1, 3), torch.zeros(50, 3)])
    settings = AugmentConfig(holes=0.6, often=1.0)
    rows = draw_rows(line.expand(100, -1, -1), torch.full((100,), 200), 200, settings)
    kept = [kept_rows.unique() for kept_rows in rows]
    assert rows.max() < 200
    assert 80 <= min(map(len, kept)) < 95
    assert 3 < max((kept_rows.diff() > 1).sum() for kept_rows in kept) <= 8


def test_clutter_takes_the_last_rows_and_includes_floors():
    points = BALL.expand(400, -1, -1)
    before, after = (augment(points, AugmentConfig(clutter=most), False) for most in (0, 0.5))
    moves = after - before
    has_moved = (moves - moves[:, :1]).norm(dim=-1) > 1e-4  # the whole is centred anew
    assert not has_moved[:, :100].any()
    assert has_moved[:, 105].any()
    assert 0.05 < 1 - has_moved.any(1).float().mean() < 0.3
    heights = after[..., 1]
    on_the_floor = (heights - heights.amin(1, keepdim=True) < 1e-4).sum(1)
    assert 15 < (on_the_floor > 15).sum() < 100


@pytest.mark.parametrize(
    ("configs", "flag", "cause"),
    [
        ("segment_shapenetpart", "augment.clutter=0.2", "no part"),
        ("pretrain byol", "augment.clutter=0.2", "cannot pair"),
        ("pretrain", "objective.name=restore", "pretrained_ckpt_path"),
    ],
)
def test_damage_that_a_task_cannot_learn_from_is_refused(tmp_path, capsys, configs, flag, cause):
    assert cause in refused(capsys, *tiny(tmp_path, configs, f"--model.{flag}"))


def test_crops_of_scenes_are_never_tilted():
    with pytest.raises(point2vec.UserError, match="whole and upright"):
        point2vec.SegmentScenes.from_config("segment_scenes", overrides={"model.augment.tilt": 5})


@pytest.mark.slow
def test_a_model_for_any_pose_ignores_the_pose(tmp_path, classifier):
    cloud = folders.cloud(1, 0, 300).astype(float)
    turned = Rotation.from_rotvec([0.4, 1.9, -1.1]).apply(cloud)
    trained = point2vec.load(fit(tmp_path, "finetune", "--data.up_axis", "any").last)
    for model in (trained, point2vec.load(classifier, up_axis="any")):
        np.testing.assert_allclose(model.logits(turned), model.logits(cloud), atol=1e-4)
        np.testing.assert_allclose(model.embed_points(turned), model.embed_points(cloud), atol=1e-3)
    upright = point2vec.load(classifier)
    assert not np.allclose(upright.embed(turned), upright.embed(cloud), atol=1e-2)


def test_balanced_sampling_draws_each_class_equally_often():
    labels = np.repeat([0, 1, 2], [100, 18, 2])
    rank_indices = [
        TrainingSampler(120, 6, 10, 1, rank, 2, 0, lambda: (0, 0), labels=labels) for rank in (0, 1)
    ]
    drawn = np.concatenate([np.ravel(list(indices)) for indices in rank_indices])
    assert np.bincount(labels[drawn]).tolist() == [40, 40, 40]
    assert len(set(drawn[labels[drawn] == 0])) == 40
