"""The encoder for objects in any pose, and how a run comes to use it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import point2vec
from point2vec.data.generated import generate
from point2vec.nn.any_pose import AnyPoseEncoder, AnyPoseEncoderConfig, invariant_offsets
from tests.support.runs import cli, fit
from tests.support.settings import parsed

ANY = "--data.up_axis", "any"
TURN = Rotation.from_rotvec([0.4, -2, 1]).as_matrix()


def encoder_of(*arguments):
    return parsed("fit", [str(argument) for argument in arguments]).model_config.encoder


def test_the_depth_of_a_point_is_that_below_the_tangent_plane():
    x, y = torch.cartesian_prod(*[torch.linspace(-0.1, 0.1, 7)] * 2).T
    depths = x**2 + y**2
    for side in (1, -1):
        offsets = torch.stack([x, y, side * depths], dim=-1) @ torch.tensor(TURN).float()
        measures = invariant_offsets(offsets[None, None])[0, 0]
        torch.testing.assert_close(measures[:, 0], depths, atol=1e-4, rtol=0)
        torch.testing.assert_close(measures[:, 1], offsets.norm(dim=-1))


def test_no_rotation_changes_a_token_and_no_half_turn_a_feature():
    encoder = AnyPoseEncoder(AnyPoseEncoderConfig(dim=12, depth=1, pointnet_widths=(8, 8, 8)))
    encoder.double().eval()
    points = torch.randn(2, 200, 3, dtype=torch.float64)
    tokens = encoder.tokenize(encoder.group(points))
    torch.testing.assert_close(encoder.tokenize(encoder.group(points @ torch.tensor(TURN))), tokens)
    half_turned = points * torch.tensor([-1, 1, -1])
    torch.testing.assert_close(encoder.embed(half_turned), encoder.embed(points))


def test_a_patch_attends_more_to_near_ones():
    config = AnyPoseEncoderConfig(dim=12, depth=1, heads=1)
    tokens = torch.randn(1, 3, 12, requires_grad=True)
    centres = torch.tensor([[[0.0, 0, 0], [0.05, 0, 0], [1, 0, 0]]])
    features = AnyPoseEncoder(config).transform(tokens, centres).final
    features[0, 0, 0].backward()
    _, near, far = tokens.grad[0].norm(dim=-1)
    assert near > 1000 * far


def test_pretrain_cpu_takes_it_for_any_pose_unless_told_otherwise(workdir):
    assert encoder_of("-c", "pretrain_cpu").name == "transformer"
    assert encoder_of("-c", "pretrain_cpu", *ANY) == encoder_of(
        "-c", "pretrain_cpu", "-c", "any_pose"
    )
    (workdir / "mine.yaml").write_text("data: {up_axis: any}\nmodel: {encoder: {depth: 2}}")
    mine = encoder_of("-c", "pretrain_cpu", "-c", "mine.yaml")
    assert (mine.name, mine.depth) == ("any_pose", 2)
    for flags in (
        ["--model.encoder.name", "transformer"],
        ["--model.pretrained_ckpt_path", "point2vec-small"],
    ):
        assert encoder_of("-c", "pretrain_cpu", *ANY, *flags).name == "transformer"


@pytest.mark.slow
def test_it_resumes_fine_tunes_and_ignores_a_files_pose(workdir):
    pretrained = fit("a", "pretrain_cpu", *ANY).last
    fit("b", "pretrain_cpu", *ANY, "--ckpt_path", pretrained, "--trainer.max_epochs", 3)
    tuned = fit("c", "finetune", "--model.pretrained_ckpt_path", pretrained, *ANY).last
    cli("export", tuned, "-o", "tuned.safetensors")
    model = point2vec.load("tuned.safetensors")
    assert isinstance(model.encoder, AnyPoseEncoder)
    chair, _ = generate("chair", 500, np.random.default_rng(0))
    assert_allclose(model.embed(chair @ TURN + 5), model.embed(chair), atol=1e-3)
