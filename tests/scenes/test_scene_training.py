"""Pretraining and fine-tuning on generated scenes."""

import csv
import shutil
from dataclasses import replace

import laspy
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import point2vec
from point2vec import Point2VecWarning
from point2vec.data.config import DataConfig
from point2vec.nn.fast.pointnet import neighbour_maximum
from point2vec.nn.scene_head import local_shape
from point2vec.scenes.batches import CropBatches
from point2vec.scenes.callbacks import prior_shift
from point2vec.scenes.task import soft_miou
from tests.support import scenes
from tests.support.folders import corpus_of
from tests.support.runs import (
    Run,
    assert_same_weights,
    cli,
    cli_on,
    refused,
    spy,
)
from tests.support.scripts import stock_trainer

CODES = {"other": (1,), "ground": (2,), "vegetation": (5, 3, 4), "building": (6,)}


def crop_batches(tiles, seed=0, **settings):
    corpus = corpus_of(DataConfig(str(tiles), voxel_size=0.5, classes=CODES, **settings))
    return CropBatches(corpus.train, 256, seed)


def test_the_neighbours_maximum_and_its_gradient():
    values = torch.randn(50, 7, dtype=torch.float64, requires_grad=True)
    neighbours, weights = torch.rand(50, 50).argsort(1)[:, :5], torch.randn(50, 7).double()
    fast, plain = neighbour_maximum(values, neighbours), values[neighbours].amax(1)
    assert fast.equal(plain)
    assert_close(*(torch.autograd.grad(peaks, values, weights) for peaks in (fast, plain)))


def test_the_plane_through_the_neighbours():
    x, z = torch.cartesian_prod(*[torch.tensor([0.0, -1, 1])] * 2).T
    positions = torch.stack([x, 0.5 * x - 0.25 * z, z], dim=1)
    positions[0, 1] += 0.9
    _, slopes, above = local_shape(positions, torch.arange(9).expand(9, 9))
    assert_close(slopes[0], torch.tensor([0.5, -0.25]), atol=0.02, rtol=0)
    assert_close(above[0], torch.tensor([0.8, 0.9 + 0.75]))


def test_the_soft_iou_counts_labelled_points_only():
    logits = 50 * torch.eye(2)[[0, 0, 1, 1, 1]]
    score = soft_miou(logits, torch.tensor([0, 0, 0, 1, -1]))
    assert score.item() == pytest.approx((3 / 4 + 2 / 3) / 2)


def test_crops_follow_from_the_seed_and_favour_rare_classes(tiles):
    batches = crop_batches(tiles)
    assert batches[[7, 8]].points[1].equal(crop_batches(tiles)[[8]].points[0])
    assert not batches[[8]].points.equal(crop_batches(tiles, seed=1)[[8]].points)
    counts = batches.scenes.class_counts().sum(0)
    random = np.random.default_rng(0)
    centres = [batches.place(0, random) for _ in range(400)]
    codes = [tile.array("codes")[row] for tile, row, _ in centres]
    assert counts[0] / counts.sum() < 0.04
    assert codes.count(1) / 400 == pytest.approx(0.2, abs=0.05)


def test_few_labels_are_all_that_training_sees(tiles):
    batches, other = (crop_batches(tiles, seed, labels_per_class=3) for seed in (0, 1))
    assert np.bincount(batches.labelled[:, 2]).tolist() == [3] * 4
    assert not np.array_equal(batches.labelled, other.labelled)
    for index, tile in enumerate(batches.scenes.tiles):
        labels = batches.labels(tile, np.arange(tile.point_count))
        _, rows, classes = batches.labelled[batches.labelled[:, 0] == index].T
        assert np.flatnonzero(labels >= 0).tolist() == rows.tolist()
        assert tile.array("codes")[rows].tolist() == np.array([1, 2, 5, 6])[classes].tolist()
    assert (batches[list(range(30))].queries.labels >= 0).any(1).all()


def test_the_true_shares_follow_from_the_predictions():
    """Two unit normals, 3 apart. The model was taught both equally, and one has a tenth."""
    x = torch.randn(20_000) + 3 * (torch.arange(20_000) < 2000)
    shift = prior_shift(torch.stack([0 * x, 3 * x - 4.5], dim=1), torch.tensor([50.0, 50]))
    assert (shift.exp() / 2).tolist() == pytest.approx([0.9, 0.1], abs=0.01)


@pytest.mark.slow
def test_shares_are_estimated_where_labels_are_sparse(workdir, tiles, scene_model):
    assert not point2vec.load(scene_model).head.shift.any()
    flags = "--data.labels_per_class", 20, "--trainer.max_steps", 40, "--model.optimizer.lr", 0.02
    configs = "segment_scenes few_labels"
    run = scenes.fit(workdir / "runs", configs, tiles, *flags, "--trainer.limit_val_batches", 0)
    other, ground, *_ = point2vec.load(run.last).head.shift
    assert other < 0 < ground


def test_a_tile_is_packed_once(tiles, tmp_path, capsys):
    shutil.copytree(tiles / "train", tmp_path / "flat")
    config = DataConfig(str(tmp_path / "flat"), voxel_size=0.5, val_fraction=0.3)
    corpus = corpus_of(config)
    assert (len(corpus.train.tiles), len(corpus.val.tiles)) == (2, 1)
    scenes.write(tmp_path / "flat/new.laz", scenes.scene())
    capsys.readouterr()
    corpus_of(config)
    assert capsys.readouterr().err.count("Packing") == 1


@pytest.mark.slow
def test_test_scores_every_point_as_predict_labels_it(workdir, tiles, scene_model, capsys):
    cli("test", "--ckpt_path", scene_model)
    assert "precision" in capsys.readouterr().out
    run, model = Run.only("runs"), point2vec.load(scene_model)
    paths, codes = sorted(tiles.glob("test/*")), np.array([1, 2, 5, 6])
    truth = np.concatenate([laspy.read(path).classification for path in paths])[:, None] == codes
    found = np.concatenate([model.segment(path) for path in paths])[:, None] == codes
    both = (truth & found).sum(0)
    ious = both / (truth | found).sum(0)
    assert run.results["test_miou"] == pytest.approx(ious.mean(), abs=1e-4)
    assert ious.mean() > 0.6
    with (run.folder / "per_class.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == list(CODES)
    for name, total in (("precision", found), ("recall", truth)):
        scores = np.nan_to_num([float(row[name]) for row in rows])  # of a class that is never found
        assert scores == pytest.approx(both / total.sum(0).clip(1), abs=1e-3)
    counts = np.loadtxt(
        run.folder / "confusion_matrix.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3, 4)
    )
    assert counts.sum(1).tolist() == truth.sum(0).tolist()


def test_awkward_tiles(workdir, scene_encoder):
    """An empty one, one smaller than a crop, one without intensity, and a class without points."""
    for seed, split in enumerate(("train", "val")):
        cloud = scenes.scene(seed)
        dark = replace(cloud, attributes=cloud.attributes | {"intensity": 0 * cloud.parts})
        scenes.write(workdir / "tiles" / split / "dark.laz", dark)
        scenes.write(workdir / "tiles" / split / "small.las", scenes.scene(seed, side=2))
        laspy.create(point_format=6).write(workdir / "tiles" / split / "empty.laz")
    (workdir / "tiles/train/unlabelled.xyz").write_text("0 0 0\n1 1 0\n9 1 4\n")
    flags = "--model.pretrained_ckpt_path", scene_encoder
    flags += "--data.classes", "{ground: 2, tree: [5], water: [9]}"
    with pytest.warns(Point2VecWarning) as caught:
        run = scenes.fit(workdir / "runs", "segment_scenes", "tiles", *flags)
    messages = "\n".join(str(warning.message) for warning in caught)
    assert "dark.laz: has no intensity" in messages
    assert "empty.laz: holds no points" in messages
    assert "water cannot be learnt" in messages
    assert np.isfinite(run.column("train_loss") + run.column("val_miou")).all()
    assert "water,0," in (run.folder / "per_class.csv").read_text()


@pytest.mark.slow
def test_fine_tuning_takes_the_pretrained_settings(workdir, tiles):
    flags = "--trainer.limit_val_batches", 0, "--trainer.max_steps", 1
    start = scenes.fit(workdir / "a", "pretrain_scenes scenes_gpu indoors", tiles, *flags).last
    data = "--data.data_dir", tiles, "--data.classes", scenes.CLASSES
    cli("fit", "-c", "segment_scenes", "--model.pretrained_ckpt_path", start, *data, *flags)
    before, after = (point2vec.load(path).manifest for path in (start, Run.only("runs").last))
    assert after.preprocessing == before.preprocessing
    assert (after.preprocessing.voxel_size, after.encoder.dim) == (0.08, 16)
    assert [channel.name for channel in after.preprocessing.channels] == ["intensity", "returns"]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("segment_scenes", ["--data.classes", "null"], "Say which codes"),
        ("segment_scenes", ["--data.classes", "{a: [1, 2], b: [2]}"], "the code 2 twice"),
        ("segment_scenes", ["--data.classes", "{a: [70], b: [80]}"], "codes and their points: 1 ("),
        ("segment_scenes", ["--data.channels", "[Classification]"], "learn to copy"),
        ("segment_scenes", ["--data.label_column", "truth"], "has no field truth"),
        ("segment_scenes", ["--data.scale", 3], "data.scale is for objects"),
        ("segment_scenes", ["--data.voxel_size", "null"], "data.classes is for scenes"),
        ("pretrain_scenes", ["--data.classes", scenes.CLASSES], "uses no labels"),
        ("pretrain_scenes", ["--data.labels_per_class", 5], "needs classes"),
        ("pretrain_scenes", ["--data.channels", "[intensty]"], "no training file has such"),
    ],
)
@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
def test_refusals(workdir, tiles, capsys, config, flags, message):
    assert message in refused(capsys, *scenes.arguments("runs", config, tiles, *flags))


def test_objects_and_scenes_do_not_share_checkpoints(
    workdir, tiles, pretrained, scene_encoder, capsys
):
    start = "--model.pretrained_ckpt_path"
    message = refused(capsys, *scenes.arguments("runs", "segment_scenes", tiles, start, pretrained))
    assert "is a model of single objects, and this run is for scenes" in message
    message = refused(capsys, "fit", "-c", "finetune", start, scene_encoder)
    assert "is a model of scenes, and this run is for single objects" in message


@pytest.mark.slow
def test_a_stock_trainer(workdir, tiles):
    data = point2vec.DataModule(tiles, classes={"ground": [2], "rest": [1, 5, 6]}, batch_size=2)
    overrides = {key: value for key, value in scenes.TINY.items() if key.startswith("model.")}
    task = point2vec.SegmentScenes.from_config("segment_scenes", overrides=overrides, data=data)
    trainer = stock_trainer(max_steps=2)
    trainer.fit(task, datamodule=data)
    trainer.save_checkpoint("a.ckpt")
    (scores,) = trainer.test(
        point2vec.SegmentScenes.load_from_checkpoint("a.ckpt"), datamodule=data
    )
    assert 0 < scores["test_miou"] <= 1
    task.to_model().save("a.safetensors")
    path = tiles / "val/3.laz"
    assert np.array_equal(
        *(point2vec.load(f"a.{s}").segment(path) for s in ("ckpt", "safetensors"))
    )


@pytest.mark.slow
@pytest.mark.parametrize("config", ["pretrain_scenes", "segment_scenes"])
def test_a_resumed_run_ends_with_the_same_bits(workdir, tiles, config):
    flags = ["--trainer.max_steps", 7, "--trainer.limit_train_batches", 3, "--data.num_workers", 1]
    flags += ["--data.labels_per_class", 20] * ("segment" in config)
    whole = scenes.fit(workdir / "whole", config, tiles, *flags)
    with pytest.raises(SystemExit):
        scenes.fit(workdir / "stopped", config, tiles, *flags, *spy("Signal", step=4))
    cli("fit", "--ckpt_path", Run.only("stopped").last)
    assert_same_weights(Run.resumed("stopped").weights, whole.weights)
    assert Run.resumed("stopped").results["last"] == whole.results["last"]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["pretrain_scenes", "segment_scenes"])
def test_two_processes_share_the_crops_of_one(workdir, tiles, config):
    flags = "--trainer.limit_train_batches", 2
    scenes.fit(workdir / "one", config, tiles, *flags, *spy("Witness", folder=workdir / "1"))
    flags += tuple(spy("Witness", folder=workdir / "2"))
    cli_on(2, workdir / "two", *scenes.arguments("two", config, tiles, *flags))
    alone, first, second = (torch.load(f"{name}.pt") for name in ("1/0", "2/0", "2/1"))
    assert_same_weights(first["weights"], second["weights"])
    assert [a + b for a, b in zip(first["clouds"], second["clouds"], strict=True)] == alone[
        "clouds"
    ]
    assert min(alone["clouds"][2]) > max(alone["clouds"][0])  # a new epoch has new crops
    assert first["collectives_in_setup"] == second["collectives_in_setup"] == []


@pytest.mark.slow
def test_two_processes_score_each_tile_once(workdir, scene_model):
    cli("test", "--ckpt_path", scene_model)
    cli_on(2, workdir / "two", "test", "--ckpt_path", scene_model)
    assert Run.only("two").results == Run.only("runs").results


@pytest.mark.slow
def test_a_site_with_test_tiles_only_is_scored_but_not_trained_on(
    workdir, tiles, scene_model, capsys
):
    shutil.copytree(tiles / "test", "site/test")
    for root, data in (("there", "site"), ("here", tiles)):
        cli(
            "test",
            "--ckpt_path",
            scene_model,
            "--data.data_dir",
            data,
            "--trainer.default_root_dir",
            root,
        )
    assert Run.only("there").results["test_miou"] == Run.only("here").results["test_miou"]
    assert "no tile with points to train on" in refused(
        capsys, *scenes.arguments("runs", "segment_scenes", "site")
    )


def test_rare_classes_of_a_classified_tile_are_not_sparse_labels(tiles):
    everything = crop_batches(tiles).scenes
    assert replace(everything, classes={"other": (1,), "building": (6,)}).labelled_fraction() == 1
