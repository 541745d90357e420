"""The wide view, the shipped model, and adapting and fine-tuning it."""

import re
from dataclasses import replace

import laspy
import numpy as np
import pytest
import torch
from average import average

import point2vec
from point2vec import Cloud, Point2VecWarning
from point2vec.model.loading import shipped_models
from point2vec.nn.scene_head import squash
from point2vec.scenes.covering import cover
from point2vec.scenes.crops import SQUARE, cut
from point2vec.scenes.ground import ground_of
from point2vec.scenes.simulator import CODES, simulate
from tests.scenes.test_tiles import flat
from tests.support import scenes
from tests.support.runs import Run, cli, on_ranks, refused, spy
from tests.support.scenes import with_few_crops

SMALL = "--model.num_points", 512, "--data.global_batch_size", 2, "--trainer.accelerator", "cpu"


@pytest.fixture(scope="module")
def airborne():
    return point2vec.load("point2vec-airborne")


@pytest.fixture(scope="module")
def village():
    return simulate([7, 7], 60, 6, "suburb")


def fit(root, config, *flags):
    cli("fit", "-c", config, *SMALL, "--trainer.default_root_dir", root, *flags)
    return Run.only(root)


def test_blocks_answer_once_for_each_point_and_are_mostly_full(tmp_path):
    tile = scenes.tile_of(simulate(3, 80, 8, "village in woods"), tmp_path / "tile")
    spots = cover(tile, 2048, in_blocks=True)
    rows = np.concatenate([spot.cut(tile, 2048).queries().rows for spot in spots])
    assert np.array_equal(np.sort(rows), np.arange(tile.point_count))
    assert len(spots) * 2048 < 1.6 * tile.voxel_count


@pytest.mark.parametrize("turn", range(8))
def test_the_ground_follows_a_ridge_and_not_a_hall(tmp_path, turn):
    points = flat(160, 1.0)
    points[:, 2] = (12 - 0.3 * abs(points[:, 0] - 40)).clip(0)
    points[(np.abs(points[:, :2] - [120, 80]) < 25).all(1), 2] = 6
    tile = scenes.tile_of(Cloud(points), tmp_path / "tile")
    ridge, hall = (
        10 * ground_of(tile, cut(tile, np.array([x, 80]), 100, shape=SQUARE), "wide", turn).heights
        for x in (40.0, 120.0)
    )
    assert ridge[:, 3].min() > 3  # the widest opening cuts it off
    assert ridge[:, 4].abs().max() < 0.7
    assert 4.5 < hall[:, 4].min() <= hall[:, 4].max() < 7


def test_the_far_view_finds_the_ground_beside_a_wider_hall_and_tells_a_roof_from_leaves(tmp_path):
    points = flat(150, 0.5)
    is_roof = (np.abs(points[:, :2] - 75) < 45).all(1)  # 180 voxels across
    points[is_roof, 2] = 6
    leaves = np.random.default_rng(0).uniform([10, 10, 2], [13, 13, 4], (2000, 3))
    tile = scenes.tile_of(Cloud(np.r_[points, leaves]), tmp_path / "tile")
    hall, bush = (
        20 * ground_of(tile, cut(tile, np.array([x, x]), 100, shape=SQUARE), "far").heights
        for x in (75.0, 11.5)
    )
    wide_estimate, far_estimate, thickness = 4, 10, 13
    assert hall[:, wide_estimate].abs().max() < 0.1
    assert 10 < hall[:, far_estimate].min() <= hall[:, far_estimate].max() < 12
    assert hall[:, thickness].max() == 0
    assert bush[:, thickness].median() > 0.3


def test_squashing_has_the_gradient_of_its_formula():
    voxels = torch.tensor([-30, -0.2, 0.1, 4, 1e4], requires_grad=True)
    squash(voxels).sum().backward()
    slopes = 5 / (10 * voxels.detach().abs() + 1)
    torch.testing.assert_close(voxels.grad, slopes * (voxels < 1e3))


def test_the_shipped_model_is_small_and_is_that_of_its_recipe(airborne):
    assert shipped_models()["point2vec-airborne"].stat().st_size < 8e6
    recipe = point2vec.SegmentScenes.from_config("pretrain_airborne").manifest
    assert (airborne.manifest.encoder, airborne.manifest.head) == (recipe.encoder, recipe.head)
    assert sorted(airborne.codes.values()) == list(CODES)


def test_the_recipes_last_step_averages_models_of_one_kind(airborne, workdir):
    tripled = point2vec.load("point2vec-airborne")
    tripled.head.from_point.weight.data *= 3
    tripled.save("tripled.safetensors")
    mean = average(["point2vec-airborne", "tripled.safetensors"])
    torch.testing.assert_close(mean.head.from_point.weight, 2 * airborne.head.from_point.weight)
    with pytest.raises(SystemExit, match="different models"):
        average(["point2vec-airborne", "point2vec-airborne-0.3"])


def as_simulated(codes):
    """The simulator has one code for all vegetation."""
    return np.where(np.isin(codes, [3, 4]), 5, codes)


def test_it_classifies_a_scan_with_or_without_returns(airborne, workdir):
    village = scenes.scene(side=60, density=6)  # which stays the same when the simulator grows
    scenes.write(workdir / "a.laz", replace(village, parts=0 * village.parts))
    cli("predict", "point2vec-airborne", "a.laz", "-o", "b.laz")
    codes = np.array(laspy.read("b.laz").classification)
    assert (as_simulated(codes) == village.parts).mean() > 0.9
    with pytest.warns(Point2VecWarning, match="has no returns"):
        assert (as_simulated(airborne.segment(village.points)) == village.parts).mean() > 0.9


def test_it_finds_noise_under_the_ground(airborne, village):
    count = len(village.points)
    noisy = village.take(np.r_[:count, np.flatnonzero(village.parts == 2)[::300]])
    noisy.points[count:, 2] -= np.linspace(3, 30, len(noisy.points) - count)
    found = airborne.segment(noisy)
    assert (found[count:] == 7).mean() > 0.9
    assert (found[:count] == airborne.segment(village)).mean() > 0.98


@pytest.mark.slow
def test_it_classifies_a_real_tile(airborne, eval_data):
    path = eval_data / "data/lidar_world/australia_fusa.laz"
    truth, found = np.array(laspy.read(path).classification), as_simulated(airborne.segment(path))
    for code in (2, 5, 6):
        assert (found[truth == code] == code).mean() > 0.9


@pytest.mark.usefixtures("small_scans")
@pytest.mark.slow
def test_training_on_simulated_scans_repeats(workdir, capsys):
    runs = [fit(name, "pretrain_airborne", "--trainer.max_steps", 3) for name in "ab"]
    assert runs[0].column("val_miou") == runs[1].column("val_miou")
    model = point2vec.load(runs[0].last)
    odds = dict(zip(model.class_names, model.head.shift.exp().tolist(), strict=True))
    assert odds == dict.fromkeys(odds, 1) | {
        "other": pytest.approx(0.4),
        "water": pytest.approx(0.06),
    }
    assert "endless train scans" in capsys.readouterr().out
    flags = "-c", "pretrain_airborne", "--data.channels", "[color]"
    assert "only channel" in refused(capsys, "fit", *flags)


@pytest.mark.usefixtures("small_scans")
@pytest.mark.slow
def test_adapting_reads_no_labels_and_shows_what_changed(airborne, village, workdir, capsys):
    models = []
    for name, codes in (("true", village.parts), ("blank", 0 * village.parts)):
        is_clean = village.parts != 7
        scenes.write(workdir / name / "a.laz", replace(village, parts=codes).take(is_clean))
        flags = "--data.data_dir", name, "--trainer.max_steps", 4, "--model.optimizer.lr", 0.02
        run = fit(f"run_{name}", "adapt_scenes", *flags)
        models.append(point2vec.load(run.last).state_dict())
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert models[0]["head.shift"].equal(airborne.head.shift)
    assert min(run.column("teacher_loss")) > 0
    assert re.search(r"[1-9][\d,]* \(.*%\) changed class", capsys.readouterr().out)

    weights = torch.load(run.last, weights_only=True)["state_dict"]
    name = "decide.1.weight"
    teacher, student = weights[f"adaptation.head.average.{name}"], weights[f"head.{name}"]
    start = airborne.head.state_dict()[name]
    assert 0 < (teacher - start).norm() < 0.8 * (student - start).norm()
    cli("test", "--ckpt_path", run.last, "--data.data_dir", "true")
    assert "On 1 test tile" in capsys.readouterr().out


@pytest.mark.usefixtures("small_scans")
@pytest.mark.slow
def test_adapting_resumes_exactly(village, workdir, capsys):
    scenes.write(workdir / "tiles/a.laz", village)
    flags = "--data.data_dir", "tiles", "--trainer.max_steps", 4
    whole = fit("whole", "adapt_scenes", *flags)
    told = re.search("Of 50,000.*", capsys.readouterr().out)[0]
    with pytest.raises(SystemExit, match="143"):
        fit("stopped", "adapt_scenes", *flags, *spy("Signal", step=2))
    capsys.readouterr()
    cli("fit", "--ckpt_path", Run.only("stopped").last, "--trainer.default_root_dir", "resumed")
    said = capsys.readouterr().out
    assert told in said
    assert "data.classes" not in said  # as a changed setting
    ends = (torch.load(run.last, weights_only=True) for run in (whole, Run.only("resumed")))
    torch.testing.assert_close(*(end["state_dict"] for end in ends), rtol=0, atol=0)


@pytest.mark.slow
def test_adapting_on_two_devices(village, workdir):
    scenes.write(workdir / "tiles/a.laz", village)
    flags = "--data.data_dir", "tiles", "--trainer.max_steps", 2
    command = "fit", "-c", "adapt_scenes", *SMALL, *flags, "--trainer.devices", 2
    printed = on_ranks(2, workdir / "log", with_few_crops, *command)
    assert printed.count("changed class") == 1
    assert "on 2 x cpu" in printed


def test_fine_tuning_starts_from_the_head(airborne, village):
    classes = {"roof": 6, "grass": 3, "earth": 2, "car": 64, "rest": 1}
    overrides = {"data.classes": classes, "data.channels": ["returns", "intensity"]}
    model = point2vec.SegmentScenes.from_config("finetune_scenes", overrides=overrides).to_model()
    lit = replace(village, attributes=village.attributes | {"intensity": village.points[:, 0]})
    before, after = as_simulated(airborne.segment(village)), model.segment(lit)
    for old, new in ((2, [2]), (5, [3]), (6, [6]), (1, [1, 64])):
        assert np.isin(after[before == old], new).mean() > 0.97


@pytest.mark.slow
def test_picking_labels_by_class_does_not_itself_change_the_answers(airborne, village, workdir):
    scenes.write(workdir / "tiles/a.laz", village)
    flags = "--data.data_dir", "tiles", "--data.classes", scenes.CLASSES, "--trainer.max_steps", 8
    frozen = "--model.optimizer.lr", 0, "--model.optimizer.min_lr", 0
    cli("fit", "-c", "finetune_scenes_few", "--data.labels_per_class", 50, *flags, *frozen)
    tuned = point2vec.load(Run.only("runs").last).head
    before, after = airborne.head.decide[-1].bias[:4], tuned.decide[-1].bias + tuned.shift
    assert np.ptp(tuned.shift.numpy()) > 2
    assert np.ptp((after - before).detach().numpy()) < 1


def test_noise_that_the_truth_does_not_mark_is_left_out_of_the_mean(village, workdir):
    scan = village.take(np.flatnonzero(np.isin(village.parts, [1, 2, 5, 6])))
    scan.points[np.flatnonzero(scan.parts == 2)[::2000], 2] -= 20
    scenes.write(workdir / "tiles/a.laz", scan)
    cli("test", "--ckpt_path", "point2vec-airborne", "--data.data_dir", "tiles")
    run = Run.only("runs")
    ious = np.loadtxt(run.folder / "per_class.csv", delimiter=",", skiprows=1, usecols=2)
    noise = 8
    assert (ious[noise], run.results["test_miou"]) == (0, pytest.approx(ious[:4].mean()))


@pytest.mark.usefixtures("small_scans")
def test_pretraining_takes_simulated_scans_too(workdir):
    flags = "--trainer.limit_val_batches", 1, "--data.channels", "[returns]"
    assert (
        len(scenes.fit(workdir, "pretrain_scenes", "simulated", *flags).column("train_loss")) == 3
    )


@pytest.mark.usefixtures("small_scans")
@pytest.mark.parametrize(("code", "cause"), [(40, "only the codes"), (15, "under other codes")])
def test_adapting_erases_no_class(airborne, village, workdir, capsys, monkeypatch, code, cause):
    """The model's buildings get a code that simulated scans lack, or one that they give towers."""
    monkeypatch.setattr(
        "point2vec.scenes.simulated.simulate", lambda seed, _: simulate(seed, 40, 2, "city")
    )
    monkeypatch.setattr("point2vec.scenes.callbacks._CROPS", 48)
    recoded = {(6,): (code,), (code,): (6,)}
    parts = tuple(recoded.get(codes, codes) for codes in airborne.manifest.parts)
    model = point2vec.load("point2vec-airborne")
    model.manifest = replace(model.manifest, parts=parts)
    model.save("recoded.safetensors")
    scenes.write(workdir / "tiles/a.laz", village)
    flags = "--data.data_dir", "tiles", "--model.pretrained_ckpt_path", "recoded.safetensors"
    flags += "--trainer.max_steps", 1
    message = refused(
        capsys, "fit", "-c", "adapt_scenes", *SMALL, *flags, "--seed_everything", code
    )
    assert f"erase the class(es) building [{code}]" in message
    assert cause in message
    assert not [*workdir.rglob("*.ckpt")]
