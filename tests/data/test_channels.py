"""Colour, normals, intensity and named fields, from a file to the encoder."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import point2vec
from point2vec import Cloud, Point2VecWarning, UserError
from point2vec.cloud import STANDARD, Channel, channel_values
from point2vec.data.augmentation import Augmentation, AugmentConfig, augment
from point2vec.data.config import DataConfig
from point2vec.data.preprocessing import with_channels
from point2vec.nn.encoder import PointNet
from tests.support import folders
from tests.support.folders import corpus_of
from tests.support.runs import TINY, Run, cli, fit, refused, tiny
from tests.support.scripts import stock_trainer

NORMAL = [STANDARD["normal"]]


def write_painted(root, count=6):
    """Two classes of one shape, which differ in their colour and their heat alone."""
    for label, name in enumerate(["blue", "red"]):
        for index in range(count):
            points = folders.cloud(1, index)
            color = np.tile([200 * label, 30, 200 - 200 * label], (len(points), 1))
            rows = np.c_[points, color, 300 + 50 * label + points[:, 0]]
            header = "x,y,z,red,green,blue,Heat"
            folders.write_cloud(
                root / name / f"{index}.csv", rows, delimiter=",", header=header, comments=""
            )
    return root


def test_a_channel_is_scaled_and_says_whether_it_is_there():
    heat = torch.tensor([[310.0], [torch.nan], [1e9]])
    channels = [Channel("heat", (300.0,), (20.0,)), STANDARD["returns"]]
    columns = with_channels(torch.zeros(3, 3), {"heat": heat}, channels)[:, 3:]
    assert columns.tolist() == [[0.5, 1, 0, 0, 0], [0, 0, 0, 0, 0], [4, 1, 0, 0, 0]]


def test_intensity_is_scaled_by_its_own_deciles_whatever_the_sensor():
    levels = np.arange(1.0, 102)
    wild = np.r_[levels[:-1], 1e6]
    results = [channel_values({"intensity": v}, ["intensity"], "") for v in (levels, 100 * wild)]
    for values in results:
        assert values["intensity"][[10, 50, 90], 0].tolist() == [-1, 0, 1]


def test_zeros_count_as_missing():
    with pytest.warns(Point2VecWarning, match="a.las: has no color or intensity, or only zeros"):
        assert channel_values({"color": np.zeros((5, 3))}, ["color", "intensity"], "a.las") == {}


@pytest.mark.parametrize("scale_last", [False, True])
def test_normals_stay_perpendicular_and_outward(scale_last):
    corners = torch.randn(20, 3, 3)
    normal = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    triangle_and_tip = torch.cat([corners, corners[:, :1] + normal[:, None]], dim=1)
    points = with_channels(
        triangle_and_tip, {"normal": normal[:, None].expand(-1, 4, -1) / 9}, NORMAL
    )
    settings = AugmentConfig(
        scale=(0.5, 2), scale_last=scale_last, rotate=True, mirror=True, slope=0.5, channel_drop=0
    )
    moved = augment(points, settings, True, NORMAL)
    along = ((moved[:, 1:, :3] - moved[:, :1, :3]) * moved[:, :1, 3:6]).sum(-1)
    assert_close(along[:, :2], torch.zeros(20, 2), atol=1e-5, rtol=0)
    assert (along[:, 2] > 0).all()
    assert_close(moved[..., 3:6].norm(dim=-1), torch.ones(20, 4))
    assert set(torch.linalg.det(moved[:, 1:, :3] - moved[:, :1, :3]).sign().tolist()) == {-1, 1}


def test_an_own_augmentation_must_say_how_normals_follow():
    class Flip(Augmentation):
        def apply(self, points):
            return -points

    points = with_channels(torch.rand(2, 5, 3), {"normal": torch.ones(2, 5, 3)}, NORMAL)
    with pytest.raises(UserError, match="apply_with_normals"):
        Flip(AugmentConfig())(points, True, NORMAL)
    Flip.apply_with_normals = lambda self, points, normals: (-points, -normals)
    assert (Flip(AugmentConfig(channel_drop=0))(points, True, NORMAL)[..., 3:6] < 0).all()


def test_each_channel_of_each_cloud_is_dropped_by_its_own_draw():
    channels = [STANDARD["intensity"], STANDARD["returns"]]
    values = {"intensity": torch.ones(2000, 4, 1), "returns": torch.full((2000, 4, 2), 2.5)}
    columns = augment(
        with_channels(torch.rand(2000, 4, 3), values, channels), AugmentConfig(), True, channels
    )
    kept, counts = columns[..., 3:].flatten(1).unique(dim=0, return_counts=True)
    assert kept[:, :5].tolist() == [[0] * 5, [0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [1] * 5]
    assert (counts / 2000).tolist() == pytest.approx([0.04, 0.16, 0.16, 0.64], abs=0.03)


def test_the_fast_pointnet_takes_channels():
    net = PointNet((8, 8, 16), 12).double()
    net.linear1 = torch.nn.Linear(7, 8, bias=False).double()
    offsets = torch.randn(2, 5, 6, 7, dtype=torch.float64)
    offsets[..., -1] = 1
    fast, plain = net(offsets), net.plain(offsets)
    assert_close(fast, plain)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), net.linear1.weight) for y in (fast, plain))
    )


def test_the_cache_marks_files_without_the_channel(workdir):
    write_painted(workdir / "data/train")
    for seed, name in enumerate(["blue/0", "blue/3", "red/5"]):
        np.savetxt(f"data/train/{name}.csv", folders.cloud(1, seed, 500))
    write_painted(workdir / "data/test", 1)
    with pytest.warns(Point2VecWarning, match="0.csv: has no color or heat"):
        corpus = corpus_of(DataConfig("data", channels=("colour", "Heat")))
    reds = [corpus.train.cloud(index).attributes["color"][:, 0].mean() for index in range(12)]
    expected = [np.nan, 0, 0, np.nan, 0, 0, *[200 / 255] * 5, np.nan]
    np.testing.assert_allclose(reds, expected, rtol=1e-5)
    assert corpus.preprocessing.channels[1].centre == pytest.approx([325], abs=1)


@pytest.mark.parametrize("layout", [folders.modelnet_resampled, folders.shapenetpart])
def test_a_benchmarks_normals(tmp_path, layout):
    root = layout(tmp_path)
    for path in root.glob("*/*.txt"):
        rows = np.loadtxt(path.read_text().replace(",", " ").splitlines())
        rows[:, 3:6] = 0, 0.6, 0.8
        np.savetxt(path, rows)
    normals = (
        corpus_of(DataConfig(str(root), channels=("normal",))).train.cloud(0).attributes["normal"]
    )
    np.testing.assert_allclose(normals.mean(0), [0, 0.6, 0.8], atol=1e-5)


@pytest.mark.parametrize("channel", ["color", "heat"])
@pytest.mark.slow
def test_an_xyz_checkpoint_learns_classes_from_a_channel(workdir, pretrained, channel, capsys):
    flags = "--data.data_dir", write_painted(workdir / "data"), "--data.channels", f"[{channel}]"
    flags += "--model.pretrained_ckpt_path", pretrained, "--model.optimizer.lr", 0.01
    flags += "--trainer.max_epochs", 40, "--trainer.check_val_every_n_epoch", 40
    run = fit(workdir / "runs", "finetune", *flags)
    assert run.results["last"]["val_acc"] == 1
    cli("export", run.last, "-o", "a.safetensors")
    cli("predict", "a.safetensors", "data", "-o", "a.csv")
    rows = [line.split(",") for line in (workdir / "a.csv").read_text().splitlines()[1:]]
    assert [row[1] for row in rows] == ["blue"] * 6 + ["red"] * 6
    cli("probe", "a.safetensors", "data")
    assert "100.0%" in capsys.readouterr().out
    with pytest.warns(Point2VecWarning, match=f"has no {channel}"):
        assert np.isfinite(point2vec.load(run.last).logits(folders.cloud(1, 0))).all()
    flags = "--model.pretrained_ckpt_path", run.last, "--data.channels", "[]"
    assert f"lacks {channel}" in refused(capsys, *tiny("again", "finetune", *flags))


def test_added_channels_leave_the_outputs_as_they_were(pretrained):
    overrides = {"model.pretrained_ckpt_path": pretrained, "data.channels": ["color", "normal"]}
    wider = point2vec.Classify.from_config("finetune", overrides=overrides, classes=2).to_model()
    points = folders.cloud(0, 0)
    cloud = Cloud(points, attributes={"color": np.abs(points), "normal": points})
    np.testing.assert_allclose(
        wider.embed(cloud), point2vec.load(pretrained).embed(points), atol=1e-5
    )


def test_normals_turn_with_the_up_axis(workdir):
    task = point2vec.Pretrain.from_config(
        "pretrain", TINY, overrides={"data.channels": ["normal"], "data.up_axis": "z"}
    )
    points = folders.cloud(0, 0)
    cloud = Cloud(points, attributes={"normal": np.tile([0.0, 0, 1], (len(points), 1))})
    assert task.to_model().preprocess(cloud)[0, 0, 3:].tolist() == [0, 1, 0, 1]
    with pytest.warns(Point2VecWarning, match="item 1 of a batch: has no normal"):
        columns = task.collate([cloud, replace(cloud, attributes={})]).inputs(task.preprocessing)
    assert columns[:, 0, 3:].tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize("objective", ["point2vec", "data2vec", "point_mae", "byol", "maskfeat"])
def test_every_objective_learns_from_channels(workdir, objective):
    clouds = [Cloud(p, attributes={"depth": 40 * p[:, :2]}) for p in folders.clouds(8)[0]]
    data = point2vec.DataModule(clouds, channels=["depth"], batch_size=4)
    task = point2vec.Pretrain.from_config("pretrain", TINY, objective=objective, data=data)
    stock_trainer(max_steps=3).fit(task, datamodule=data)
    assert task.encoder.pointnet.linear1.weight[:, 3:5].abs().min() > 0
    assert task.to_model().manifest.preprocessing.channels[0].width == 2


@pytest.mark.slow
def test_parts_export_and_few_shot_with_channels(workdir):
    flags = "--data.data_dir", folders.shapenetpart(workdir / "parts"), "--trainer.max_steps", 2
    flags += "--model.encoder.depth", 1, "--model.head.layers", "[0]"  # exporting takes seconds
    with pytest.warns(Point2VecWarning, match="has no color"):
        fit(workdir / "runs", "segment_shapenetpart", *flags, "--data.channels", "[color, normal]")
    last = Run.only("runs").last
    cli("export", last, "-o", "a.onnx")  # which compares the graph with PyTorch
    data = write_painted(workdir / "data")
    with pytest.warns(Point2VecWarning, match="has no color|has no normal"):
        cli(
            "fewshot",
            last,
            data,
            "--frozen",
            "--way",
            2,
            "--shot",
            2,
            "--folds",
            1,
            "--json",
            "a.json",
        )
    assert '"frozen"' in (workdir / "a.json").read_text()


def test_a_users_own_colours_may_be_bytes_but_not_large_floats():
    colors = np.array([[0, 51, 255]] * 3, np.uint8)
    np.testing.assert_allclose(
        channel_values({"color": colors}, ["color"], "c")["color"][0], [0, 0.2, 1]
    )
    with pytest.raises(UserError, match="from 0 to 1"):
        channel_values({"color": colors.astype(float)}, ["color"], "c")


def test_a_label_column_that_is_given_by_its_index_is_no_channel(workdir):
    (workdir / "a.txt").write_text("x y z label\n0 0 0 1\n1 0 0 2\n0 1 0 2\n")
    assert point2vec.read_cloud("a.txt", label_column=-1).attributes == {}
