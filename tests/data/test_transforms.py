import pytest
import torch
from torch.testing import assert_close

from point2vec.data.augmentation import AugmentConfig, augment, sample_for_training
from point2vec.data.preprocessing import Preprocessing

COPIES = torch.randn(1, 50, 3, generator=torch.Generator().manual_seed(0)).expand(4, -1, -1)


@pytest.mark.parametrize("settings", [{"scale": (0.5, 2)}, {"rotate": True}, {"shift": 0.2}])
def test_each_cloud_gets_its_own_draw(settings):
    assert len(augment(COPIES, AugmentConfig(**settings), True)[:, 0, 0].unique()) == 4


def test_augmented_clouds_fill_the_unit_sphere_and_turn_about_y():
    upright, turned = (augment(COPIES, AugmentConfig(rotate=r), True) for r in (False, True))
    assert_close(turned[:, :, 1], upright[:, :, 1])
    assert_close(turned.norm(dim=-1), upright.norm(dim=-1))
    scaled = augment(COPIES, AugmentConfig(scale=(0.5, 2)), True)
    assert_close(scaled.norm(dim=-1).amax(1), torch.ones(4))
    assert_close(scaled.mean(1), torch.zeros(4, 3))


def test_a_fixed_scale_keeps_the_size():
    assert_close(
        augment(3 * COPIES, AugmentConfig(), False), 3 * augment(COPIES, AugmentConfig(), False)
    )


@pytest.mark.parametrize("sampling", ["farthest", "random", "replacement"])
def test_sampling_leaves_padding_alone(sampling):
    points = COPIES.clone()
    points[:, 30:] = points[:, :1]
    index = sample_for_training(points, torch.full((4,), 30), 30, sampling)
    assert index.max() < 30
    assert (len(index[0].unique()) == 30) == (sampling != "replacement")
    assert index[0].tolist() != index[1].tolist()


def test_evaluation_ignores_the_order_and_votes_differ():
    first, _ = Preprocessing(20).sample(COPIES)
    assert_close(Preprocessing(20).sample(COPIES.flip(1))[0], first)
    assert_close(first[:, 0].norm(dim=-1), torch.ones(4))
    starts = [Preprocessing(50).sample(COPIES, vote)[0][0, 0] for vote in range(5)]
    assert len(torch.stack(starts).unique(dim=0)) == 5
