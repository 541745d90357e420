import pytest
import torch
from torch.testing import assert_close

from point2vec.nn.encoder import TransformerEncoder, TransformerEncoderConfig, interpolate
from point2vec.nn.heads import Classifier, ClassifierConfig

SMALL = {"num_patches": 4, "patch_size": 5, "dim": 12, "depth": 3, "heads": 2}


def test_the_default_encoder_has_the_papers_size():
    with torch.device("meta"):
        encoder = TransformerEncoder(TransformerEncoderConfig())
    assert sum(weight.numel() for weight in encoder.parameters()) == 21_838_208


def test_ball_query_offsets_are_divided_by_the_radius():
    points = torch.tensor([[[0.0, 0, 0], [0.25, 0, 0], [3, 0, 0]]])
    config = TransformerEncoderConfig(num_patches=2, patch_size=3, radius=0.5, dim=6, depth=1)
    patches = TransformerEncoder(config).group(points)
    assert patches.offsets[0, :, :, 0].tolist() == [[0, 0.5, 0], [0, 0, 0]]


def test_positions_can_be_added_once_only():
    transformer = TransformerEncoder(
        TransformerEncoderConfig(**SMALL, position_every_block=False)
    ).transformer
    x, positions = torch.randn(2, 1, 4, 12)
    assert_close(transformer(x, positions).final, transformer(x + positions, 0 * x).final)


def test_drop_path_rises_over_the_blocks_and_drops_whole_samples():
    blocks = TransformerEncoder(TransformerEncoderConfig(**SMALL, drop_path=0.5)).transformer.blocks
    assert [block.drop_path.rate for block in blocks] == [0, 0.25, 0.5]
    added = blocks[2].drop_path(torch.ones_like, torch.zeros(400, 2, 3)).flatten(1)
    assert set(map(tuple, added.tolist())) == {(0.0,) * 6, (2.0,) * 6}
    assert added.mean().item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("pooling", ["max+mean", "mean", "max", "token", "token+max+mean"])
def test_poolings_keep_the_class_token_apart(pooling):
    encoder = TransformerEncoder(TransformerEncoderConfig(**SMALL)).eval()
    head = Classifier(ClassifierConfig("linear", pooling), dim=12, classes=3)
    head.layers, seen = torch.nn.Identity(), []
    encoder.transformer.register_forward_hook(lambda _, __, output: seen.append(output.final))
    pooled, (features,) = head(encoder, torch.randn(2, 20, 3)), seen
    assert features.shape[1] == 4 + ("token" in pooling)
    parts = {
        "token": features[:, 0],
        "max": features[:, -4:].amax(1),
        "mean": features[:, -4:].mean(1),
    }
    assert_close(pooled, torch.cat([parts[name] for name in pooling.split("+")], dim=1))


def test_interpolation_weighs_three_centres_by_inverse_square():
    centres = torch.tensor([[[1.0, 0, 0], [0, 1, 0], [0, 0, 2], [9, 9, 9]]])
    found = interpolate(centres, torch.eye(4)[None], torch.zeros(1, 1, 3))
    assert_close(found, torch.tensor([[[4 / 9, 4 / 9, 1 / 9, 0]]]))


def test_patch_dropout_keeps_the_first_patches_and_only_in_training():
    encoder = TransformerEncoder(TransformerEncoderConfig(**SMALL, patch_dropout=0.5))
    points = torch.randn(2, 30, 3)
    some, whole = encoder.train().group(points), encoder.eval().group(points)
    assert whole.centres.shape[1] == 4
    assert some.offsets.equal(whole.offsets[:, :2])
