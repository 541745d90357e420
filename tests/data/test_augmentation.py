"""The augmentations that imitate scans, unknown poses, and balanced sampling."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import point2vec
from point2vec.data.augmentation import AugmentConfig, augment, draw_rows
from point2vec.data.batches import TrainingSampler
from tests.support import folders
from tests.support.runs import fit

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
    kept = [own.unique() for own in rows]
    assert 30 < sum(len(own) == 200 for own in kept) < 70
    assert 40 <= min(map(len, kept)) < 60
    offsets = torch.stack([BALL[own].mean(0).norm() for own in kept if len(own) < 100])
    assert (offsets > 0.6).all() if kind == "crop" else (offsets < 0.6).all()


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
    shares = [
        TrainingSampler(120, 6, 10, 1, rank, 2, 0, lambda: (0, 0), labels=labels) for rank in (0, 1)
    ]
    drawn = np.concatenate([np.ravel(list(share)) for share in shares])
    assert np.bincount(labels[drawn]).tolist() == [40, 40, 40]
    assert len(set(drawn[labels[drawn] == 0])) == 40
