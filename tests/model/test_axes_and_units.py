"""A cloud on its side or in another unit is read rightly, or refused."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import point2vec
from point2vec import Cloud, Point2VecWarning, UserError
from tests.support import folders, scenes
from tests.support.runs import cli, fit, refused

pytestmark = pytest.mark.usefixtures("workdir")
FORMAT_1 = Path(__file__).parents[1] / "promises" / "format_1"
CHAIR = folders.cloud(1, 0, 600).astype(float).round(3)


def z_up(points):
    return points[:, [0, 2, 1]] * [1, -1, 1]


def write(name, seeds, turn=np.asarray):
    for label, kind in enumerate(folders.CLASSES):
        for seed in seeds:
            folders.write_cloud(
                Path(name, kind, f"{seed}.npy"), turn(folders.cloud(label, seed, 512))
            )
    return name


@pytest.mark.slow
def test_files_with_another_up_axis_than_the_training_files_are_refused(capsys):
    cli("probe", "point2vec-small", write("data", range(12)), "-o", "y.safetensors")
    upright, turned = write("upright", range(20, 24)), write("turned", range(20, 24), z_up)
    with warnings.catch_warnings(action="error", category=Point2VecWarning):
        cli("predict", "y.safetensors", upright)
        cli("predict", "y.safetensors", turned, "--up_axis", "z")
        cli("predict", "y.safetensors", turned, "--up_axis", "y")  # the user insists
    assert "Use --up_axis z" in refused(capsys, "predict", "y.safetensors", turned)
    assert "Use --up_axis y" in refused(
        capsys, "predict", "y.safetensors", upright, "--up_axis", "z"
    )
    scoring = "test", "--ckpt_path", "y.safetensors", "--data.data_dir", turned
    assert "--data.up_axis" in refused(capsys, *scoring)
    cli(*scoring, "--data.up_axis", "z")

    model, files = point2vec.load("y.safetensors"), sorted(Path(turned).rglob("*.npy"))
    with pytest.raises(UserError, match="more like the training clouds with z up"):
        model.logits(files)
    silent_and_wrong = 0
    for file in files:
        with warnings.catch_warnings(record=True, action="always") as said:
            found = model.class_names[model.logits(file).argmax()]
        silent_and_wrong += not said and found != file.parent.name
    assert silent_and_wrong <= 1


def test_a_fine_tuned_classifier_and_its_export_keep_embeddings(classifier):
    cli("export", classifier, "-o", "a.safetensors")
    kept = [point2vec.load(path).seen.embeddings for path in (classifier, "a.safetensors")]
    assert kept[0].shape[1] == 32
    np.testing.assert_array_equal(*kept)


def test_las_is_z_up_unless_told_otherwise():
    las = scenes.write(Path("a.las"), scenes.scene(0, 6))
    points = point2vec.read_points(las)
    usual, y, z = (point2vec.load("point2vec-small", up_axis=axis) for axis in (None, "y", "z"))
    np.testing.assert_array_equal(usual.embed(las), z.embed(points))
    np.testing.assert_array_equal(y.embed(las), usual.embed(points))
    old = point2vec.load(FORMAT_1 / "classify.safetensors")  # it may have learnt LAS on its side
    np.testing.assert_array_equal(old.logits(las), old.logits(points))


def test_a_model_that_sees_size_converts_a_files_unit():
    model = point2vec.load(fit("runs", "pretrain", "--data.scale", 2).last)
    np.savetxt("a.csv", 1000 * CHAIR, delimiter=",", header="x (mm),y (mm),z (mm)", comments="")
    in_feet = Cloud(CHAIR / [0.3048, 0.3048, 1], metres=(0.3048, 1.0))
    for cloud in ("a.csv", in_feet):
        np.testing.assert_allclose(model.embed(cloud), model.embed(CHAIR), atol=1e-4)
    with pytest.raises(UserError, match="their units differ"):
        model.embed(1000 * CHAIR)


def test_an_object_in_degrees_is_refused(pretrained):
    np.savetxt("a.xyz", z_up(CHAIR) * [1e-5, 1e-5, 3] + [8.5, 47.3, 400], fmt="%.10f")
    with pytest.raises(UserError, match=r"a\.xyz: has x and y in degrees"):
        point2vec.load(pretrained).embed("a.xyz")


def test_a_loaded_model_is_a_backbone_in_training_mode(pretrained):
    model = point2vec.load(pretrained)
    expected = model.preprocess([CHAIR, CHAIR[:99]])
    points = model.train().preprocess([CHAIR, CHAIR[:99]])
    np.testing.assert_array_equal(points, expected)
    model.encoder(model.encoder.group(torch.from_numpy(points))).final.square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
