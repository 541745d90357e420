import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import point2vec
from point2vec import UserError
from tests.support import folders
from tests.support.runs import assert_same_weights, cli, fit


@pytest.mark.parametrize("count", [20, 64, 500, 40_000])
def test_embeddings_ignore_position_scale_order_and_batch(pretrained, count):
    model, cloud = point2vec.load(pretrained), folders.cloud(0, 0, count).astype(np.float64)
    expected, other = model.embed(cloud), folders.cloud(1, 1, 700)
    assert (expected.shape, expected.dtype, model.training) == ((1, 32), np.float32, False)
    moved = np.random.default_rng(0).permutation(cloud) * 250 + 5e6
    found = model.embed([other, moved, torch.from_numpy(cloud)], batch_size=2)
    assert_allclose(found[1:], expected.repeat(2, 0), atol=1e-4)
    assert abs(found[0] - expected).max() > 0.01


def test_point_features_and_parts_follow_the_input_order(segmenter):
    model, cloud = point2vec.load(segmenter), folders.cloud(1, 0, 20_000)
    features, parts = model.embed_points(cloud), model.segment(cloud, "Chair")
    assert (features.shape, parts.shape, parts.dtype) == ((20_000, 16), (20_000,), np.int64)
    assert set(parts) <= set(model.manifest.parts[model.class_names.index("chair")])
    assert_allclose(model.embed_points(cloud[::-1])[::-1], features, atol=1e-3)
    assert (model.segment(cloud[::-1], "chair")[::-1] == parts).mean() > 0.999
    patch_features, rows = model.embed_patches(cloud)
    assert_allclose(features[rows], patch_features, atol=1e-3)


@pytest.mark.slow
def test_the_up_axis_and_scale_are_stored_inherited_and_applied(tmp_path):
    data = "--data.data_dir", folders.own_folder(tmp_path / "data")
    first = fit(tmp_path / "a", "pretrain", *data, "--data.up_axis", "z", "--data.scale", 2).last
    path = fit(tmp_path / "b", "finetune", *data, "--model.pretrained_ckpt_path", first).last
    model, cloud = point2vec.load(path), folders.cloud(0, 0)
    upright = cloud[:, [0, 2, 1]] * [1, 1, -1]
    assert_allclose(
        model.logits(cloud), point2vec.load(path, up_axis="y").logits(upright), atol=1e-5
    )
    flags = "--model.pretrained_ckpt_path", first, "--data.scale", "null"
    assert point2vec.load(
        fit(tmp_path / "c", "finetune", *data, *flags).last
    ).manifest.preprocessing.unit_sphere
    assert abs(model.embed(cloud) - model.embed(upright)).max() > 0.01
    assert_allclose(model.preprocess(3 * cloud), 3 * model.preprocess(cloud), atol=1e-5)


@pytest.mark.parametrize(
    ("clouds", "cause"),
    [
        (np.zeros((3, 100)), "shape"),
        (np.zeros((0, 3)), "shape"),
        (np.ones((9, 3)), "are the same"),
        (np.full((9, 3), np.nan), "NaN"),
        (np.eye(3) * 1j, "real numbers"),
        ([], "No clouds"),
        ("absent.ply", "absent.ply"),
    ],
)
def test_bad_clouds_are_refused(pretrained, clouds, cause):
    with pytest.raises(UserError, match=cause):
        point2vec.load(pretrained).embed(clouds)


def test_wrong_requests_are_refused(pretrained, segmenter):
    with pytest.raises(UserError, match="task is pretrain"):
        point2vec.load(pretrained).logits(np.eye(3))
    with pytest.raises(UserError, match=r"needs a category\. Choose one of: airplane"):
        point2vec.load(segmenter).segment(np.eye(3))
    with pytest.raises(UserError, match="device cuda:99"):
        point2vec.load(pretrained, device="cuda:99")


@pytest.mark.parametrize("name", ["pretrained", "classifier", "segmenter"])
def test_safetensors_round_trip(tmp_path, request, name):
    cli("export", request.getfixturevalue(name), "-o", tmp_path / "model.safetensors")
    before = point2vec.load(request.getfixturevalue(name))
    after = point2vec.load(tmp_path / "model.safetensors")
    assert after.manifest == before.manifest
    assert_same_weights(after.state_dict(), before.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ("finetune", "--model.encoder.radius", 0.3, "--model.head.pooling", "token"),
        ("segment_shapenetpart", "--model.head.layers", "[0]"),
    ],
    ids=["ball query classifier", "segmenter"],
)
def test_onnx_matches_at_any_batch_size(tmp_path, settings):
    path = fit(tmp_path, *settings, "--model.encoder.depth", 1, "--trainer.max_steps", 2).last
    cli("export", path, "-o", tmp_path / "model.onnx")
    model, session = point2vec.load(path), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in (1, 5):
        inputs = {"points": model.preprocess(folders.clouds(batch)[0])}
        if model.task == "segment":
            inputs["categories"] = np.arange(batch)
        expected = model(*map(torch.from_numpy, inputs.values())).detach()
        assert_allclose(session.run(None, inputs)[0], expected, atol=1e-4)


@pytest.mark.parametrize("hardened", ["base", "robust"])
def test_a_hardened_model_knows_a_tilted_shape_on_a_floor(hardened):
    random = np.random.default_rng(0)
    whole = np.stack([folders.cloud(seed % 3, seed, 800) for seed in range(24)])
    floors = random.uniform(-1, 1, (24, 250, 3))
    floors[..., 1] = whole[..., 1].min(1, keepdims=True)
    tilt = np.array([[0.94, -0.34, 0], [0.34, 0.94, 0], [0, 0, 1]])
    damaged = np.concatenate([whole @ tilt, floors], axis=1)
    moves = {}
    for name in ("small", hardened):
        before, after = map(point2vec.load(f"point2vec-{name}").embed, (whole, damaged))
        moves[name] = ((after - before) ** 2).sum() / ((before - before.mean(0)) ** 2).sum()
    assert moves[hardened] < 0.6 * moves["small"]
