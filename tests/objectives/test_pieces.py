import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from point2vec import UserError
from point2vec.nn.encoder import (
    Encoder,
    EncoderConfig,
    TransformerEncoder,
    TransformerEncoderConfig,
)
from point2vec.nn.layout import Layout
from point2vec.nn.transformer import Layers
from point2vec.objectives.byol import PatchConsistency
from point2vec.objectives.contrastive import Bootstrap
from point2vec.objectives.damaged_view import DamagedViewConfig, damaged_view_loss
from point2vec.objectives.maskfeat import describe_patches
from point2vec.objectives.masking import Decoder, DecoderConfig, Mask, MaskConfig, draw_mask
from point2vec.objectives.point2vec import Point2Vec, Point2VecConfig
from point2vec.objectives.point_mae import chamfer
from point2vec.objectives.teacher import TargetConfig, Targets, Teacher, normalise

LINE = F.pad(torch.arange(64.0)[None, :, None], (0, 2)).expand(16, -1, -1)
SMALL = TransformerEncoderConfig(num_patches=8, patch_size=8, dim=16, depth=3, heads=2)


@pytest.mark.parametrize("kind", ["random", "block", "inverse_block"])
def test_masks_hide_41_of_64_and_differ_between_clouds(kind):
    mask = draw_mask(LINE, MaskConfig(kind=kind))
    assert mask.hidden.shape == (16, 41)
    assert torch.equal(mask.merge(mask.visible, mask.hidden), torch.arange(64).expand(16, -1))
    assert len(mask.hidden.sort().values.unique(dim=0)) > 4


@pytest.mark.parametrize(("kind", "side"), [("block", "hidden"), ("inverse_block", "visible")])
def test_blocks_are_connected(kind, side):
    block = getattr(draw_mask(LINE, MaskConfig(kind=kind, blocks=1)), side)
    assert (block.sort().values.diff() == 1).all()


@pytest.mark.parametrize("ratio", [0.01, 1.0])
def test_a_mask_must_hide_some_and_leave_some(ratio):
    with pytest.raises(UserError, match=r"mask\.ratio"):
        draw_mask(LINE, MaskConfig(ratio))


def test_target_norms_equal_torchs_own():
    x = 3 * torch.randn(4, 6, 5) + 1
    channels_first = x.transpose(1, 2)
    expected = {
        "instance": F.instance_norm(channels_first),
        "group": F.group_norm(channels_first, 1),
        "batch": F.batch_norm(channels_first, None, None, training=True),
        "none": channels_first,
    }
    for kind, values in expected.items():
        assert_close(normalise(x, kind), values.transpose(1, 2))


def test_target_options():
    outputs = [torch.full((1, 1, 1), float(value)) for value in range(8)]
    layers = Layers(outputs[0], outputs[:4], outputs[4:])
    layout = Layout(1, 1, [1] * 4, [1] * 4, merges=False)
    centres = torch.zeros(1, 1, 3)
    plain = {"layer_norm": "none", "norm": "none"}
    assert Targets(TargetConfig(**plain), layout)(layers, centres) == 2.5
    assert Targets(TargetConfig((0, 3), "mlp", **plain), layout)(layers, centres) == 5.5
    assert Targets(TargetConfig(loss="mse"), layout).loss(outputs[3], outputs[0]) == 9
    assert Targets(TargetConfig(), layout).loss(outputs[3], outputs[0]) == 2


def test_the_teacher_averages_and_keeps_dropout_off():
    student = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(0.9))
    nn.init.constant_(student[0].weight, 1)
    teacher = Teacher(student).train()
    nn.init.constant_(student[0].weight, 5)
    teacher.follow(student, decay=0.75)
    assert teacher(torch.ones(9, 1)).flatten().tolist() == [2] * 9


@pytest.mark.parametrize("cross_attention", [True, False])
def test_with_cross_attention_hidden_patches_do_not_see_each_other(cross_attention):
    sizes = TransformerEncoderConfig(dim=12, heads=2)
    decoder = Decoder(DecoderConfig(2, cross_attention), sizes, position_width=12)
    mask = Mask(torch.tensor([[0, 1]]), torch.tensor([[2, 3]]))
    encoded, positions = torch.randn(1, 2, 12), torch.randn(1, 4, 12)
    before = decoder(encoded, positions, mask)[0, 0]
    positions[0, 3] = torch.randn(12)
    assert torch.allclose(decoder(encoded, positions, mask)[0, 0], before) == cross_attention


def test_several_masks_equal_their_mean_and_share_one_teacher_pass():
    encoder, passes = TransformerEncoder(SMALL), []
    single = Point2Vec(Point2VecConfig(), encoder)
    several = Point2Vec(Point2VecConfig(masks_per_cloud=2), encoder)
    several.load_state_dict(single.state_dict())
    several.teacher.register_forward_hook(lambda _, x, __: passes.append(len(x[0])))
    patches = encoder.group(torch.randn(4, 64, 3))
    masks = [draw_mask(patches.centres, MaskConfig()) for _ in range(2)]
    both = Mask(*map(torch.cat, zip(*masks, strict=True)))
    expected = sum(single.forward_loss(encoder, patches, mask).loss for mask in masks) / 2
    assert_close(several.forward_loss(encoder, patches, both).loss, expected)
    assert passes == [4]


def test_chamfer_by_hand():
    first, second = torch.zeros(1, 1, 3), torch.tensor([[[1.0, 0, 0], [0, 3, 0]]])
    assert chamfer(first, second) == 1 + (1 + 9) / 2


def test_patch_consistency_by_hand():
    head = PatchConsistency(2)
    head.projector = head.teacher = head.transform = nn.Identity()
    student = torch.tensor([[[1.0, 0], [1, 1]]])  # cosine 0.707, so each adds half of the other
    teacher = torch.tensor([[[3.0, 1], [-1, 3]]])  # along and across the smoothed (1.5, 0.5)
    for pairs, expected in (([1, 0], 0.0), ([0, 1], 2.0), ([1, 1], 1.0), ([0, 0], 0.0)):
        loss = head(student, teacher, torch.tensor([[pairs, [0, 0]]]).bool())
        assert loss.item() == pytest.approx(expected, abs=1e-6)


def test_maskfeat_tells_a_roof_from_a_bush_wherever_they_face():
    x, z = torch.cartesian_prod(*[torch.arange(24) * 0.05] * 2).T
    y = 0.4 * (x > 0.9) + 0.1 * torch.rand(len(x)) * (x < 0.3)
    points = torch.stack([x, y, z], dim=1)[None] + 1e-3 * torch.randn(1, len(x), 3)
    patches = Encoder(EncoderConfig(num_patches=40, patch_size=12)).group(points)
    measures, across = describe_patches(points, patches)[0], patches.centres[0, :, 0]
    roughness, height = measures[:, 0], measures[:, -1]
    assert roughness[across < 0.2].min() > 2 * roughness[across > 1].max()
    assert height[across > 1].min() > height[across < 0.85].max()
    turned = points[..., [2, 1, 0]] * torch.tensor([-1, 1, 1])
    again = describe_patches(
        turned, Encoder(EncoderConfig(num_patches=40, patch_size=12)).group(turned)
    )
    torch.testing.assert_close(again[0], measures, atol=1e-3, rtol=0)


def test_a_temperature_gives_the_cross_entropy_of_finding_each_cloud():
    heads, student, teacher = Bootstrap(4, temperature=0.2), torch.randn(6, 8), torch.randn(3, 8)
    predictions, targets = heads.predictor(heads.projector(student)), heads.teacher(teacher)
    cosines = F.cosine_similarity(predictions[:, None], targets, dim=-1)
    expected = F.cross_entropy(cosines / 0.2, torch.tensor([0, 1, 2, 0, 1, 2]))
    assert_close(heads(student, teacher), 0.4 * expected)


def test_the_damaged_view_is_rewarded_for_matching_its_own_cloud():
    encoder, points = TransformerEncoder(SMALL).eval(), torch.randn(6, 64, 3)
    wholes, config = encoder.embed(points).detach(), DamagedViewConfig(weight=1)
    own, others = (
        damaged_view_loss(encoder, points, of, config) for of in (wholes, wholes.roll(1, 0))
    )
    assert own < 0.05 < 1 < others
    assert damaged_view_loss(encoder, points[:1], wholes[:1], config) == 0  # an epoch's last
