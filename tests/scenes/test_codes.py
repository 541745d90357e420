"""What a scan's own codes mean for a prediction, and as labels."""

import json
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest

import point2vec
from point2vec import Point2VecWarning
from point2vec.data.config import REST, DataConfig
from point2vec.data.preprocessing import Preprocessing
from point2vec.scenes.codes import Keeping
from point2vec.scenes.folder import open_scenes
from tests.support import scenes
from tests.support.runs import cli, refused

TWO = {"ground": 2, "building": 6}


@pytest.fixture
def coded(workdir):
    cloud = scenes.scene(9)
    cloud.parts[:60] = np.repeat([17, 9, 7, 18, 0, 4], 10)
    scenes.write(workdir / "a.laz", cloud)
    return cloud.parts


def predicted(model, *flags):
    cli("predict", model, "a.laz", "-o", "b.laz", "--overwrite", *flags)
    return np.array(laspy.read("b.laz").classification)


def test_codes_of_no_class_are_kept(scene_model, coded, capsys):
    found = predicted(scene_model, "--json", "a.json", "--confidence")
    assert np.array_equal(found[:40], coded[:40])
    assert set(found[40:]) <= {1, 2, 5, 6}
    assert set(laspy.read("b.laz").confidence[:40]) == {1}
    assert np.array_equal(point2vec.load(scene_model).segment("a.laz"), found)
    (record,) = json.loads(Path("a.json").read_text())
    assert record["kept"] == {"7": 10, "9": 10, "17": 10, "18": 10}
    assert sum(change["points"] for change in record["changes"]) == len(found) - 40
    for change in record["changes"]:
        assert change["points"] == ((coded == change["from"]) & (found == change["to"])).sum()
    assert ["17", *"0" * len(set(found[40:])), "10"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )


def test_keep_and_reclassify(scene_model, coded, capsys):
    found = predicted(scene_model, "--keep", "4, 1")
    assert np.array_equal(found[coded == 1], coded[coded == 1])
    assert set(found[50:60]) == {4}
    assert set(predicted(scene_model, "--reclassify")) <= {1, 2, 5, 6}
    assert "not both" in refused(
        capsys, "predict", scene_model, "a.laz", "--keep=2", "--reclassify"
    )


def test_seven_is_noise_unless_a_class_says_otherwise():
    assert Keeping({"floor": (1,), "table": (7,)}).hidden == (18,)
    assert Keeping({"ground": (2,), "Low noise": (7,)}).hidden == (7, 18)


@pytest.mark.parametrize("mark", ["withheld", 7, 18])
def test_marked_points_affect_nothing(scene_model, workdir, mark):
    cloud, model = scenes.scene(9), point2vec.load(scene_model)
    count = len(cloud.points)
    both = cloud.take(np.r_[:count, :800])
    both.points[count:, 2] -= 2  # as a surface, which no filter would take for noise
    scan = scenes.as_las(both)
    scan["withheld" if mark == "withheld" else "classification"][count:] = (
        mark == "withheld" or mark
    )
    (workdir / "tiles").mkdir()
    scan.write(marked := "tiles/a.laz")
    clean = scenes.write(workdir / "clean.laz", cloud)
    assert np.array_equal(
        model.segment(marked), np.r_[model.segment(clean), scan.classification[count:]]
    )
    features = model.embed_points(marked)
    assert np.array_equal(features[:count], model.embed_points(clean))
    assert np.isnan(features[count:]).all()
    assert sum(labels({"other": 1, "tree": 5, **TWO}).values()) == count


def labels(classes, **settings):
    config = DataConfig("tiles", voxel_size=0.5, classes=classes, **settings)
    corpus = open_scenes(config, Preprocessing(up_axis="z"), is_new=True)
    corpus.train.check_for_training(corpus.class_names)
    return dict(zip(corpus.class_names, corpus.train.class_counts().sum(0), strict=True))


def relabelled(workdir, change):
    cloud = scenes.scene(side=48, density=3)
    codes = change(cloud.parts, (cloud.points[:, :2] % 16 < 5).all(1))
    scenes.write(workdir / "tiles/a.laz", replace(cloud, parts=codes))
    return np.bincount(codes, minlength=7)


def test_what_the_classes_leave_out_is_taught_as_code_1(workdir):
    of = relabelled(workdir, lambda codes, _: codes)
    assert labels(TWO) == {"ground": of[2], "building": of[6], REST: of[1] + of[5]}
    assert labels({"other": 1, **TWO})["other"] == of[1] + of[5]


@pytest.mark.slow
def test_trees_of_no_class_come_out_as_1(tiles, workdir, capsys):
    flags = "--data.classes", TWO, "--trainer.max_steps", 60, "--model.optimizer.lr", 0.02
    run = scenes.fit(workdir / "runs", "segment_scenes", tiles, *flags)
    assert "(labels: ground " in capsys.readouterr().out
    cloud = scenes.scene(9)
    assert (point2vec.load(run.last).segment(cloud)[cloud.parts == 5] == 1).mean() > 0.8
    cli("test", "--ckpt_path", run.last, "--data.classes", TWO)
    assert REST in capsys.readouterr().out


@pytest.mark.parametrize("background", [0, 1])
def test_the_background_of_patches_is_no_label(workdir, background):
    of = relabelled(workdir, lambda x, in_patch: np.where(in_patch & (x != 1), x, background))
    assert labels({"tree": 5, **TWO}) == {"tree": of[5], "ground": of[2], "building": of[6]}


def test_a_class_of_the_backgrounds_code_is_refused(workdir):
    of = relabelled(workdir, lambda codes, in_patch: np.where(in_patch, codes, 1))
    classes = {"other": 1, "tree": 5, **TWO}
    with pytest.raises(point2vec.UserError, match=r"labelled in places only.*another code"):
        labels(classes)
    assert labels(classes, fully_labelled=True)["other"] == of[1]
    scenes.write(workdir / "tiles/b.laz", finished := scenes.scene(1))
    assert labels(classes)["other"] == (finished.parts == 1).sum()


def test_ground_against_the_rest_trains(workdir):
    of = relabelled(workdir, lambda codes, _: np.where(codes == 2, 2, 1))
    assert labels({"other": 1, "ground": 2}) == {"other": of[1], "ground": of[2]}


def test_codes_of_another_scheme_mean_what_the_user_says(workdir):
    of = relabelled(workdir, lambda codes, _: np.array([0, 3, 1, 0, 0, 2, 4])[codes])
    assert labels({"floor": 1, "plant": 2}) == {"floor": of[1], "plant": of[2]}


def test_the_example_writes_trees_as_high_vegetation(workdir):
    relabelled(workdir, lambda codes, _: codes)
    with pytest.raises(point2vec.UserError, match=r"vegetation: \[5, 3, 4\]"):
        labels({"a": 30, "b": 31})


@pytest.mark.parametrize("returns", [(1, 4), (1, 1), (3, 2)])
def test_returns_that_cannot_be_true_count_as_missing(scene_model, returns):
    cloud, model = scenes.scene(9), point2vec.load(scene_model)
    false = np.broadcast_to(returns, (len(cloud.points), 2))
    with pytest.warns(Point2VecWarning, match="returns"):
        found = [
            model.segment(replace(cloud, attributes=cloud.attributes | {"returns": values}))
            for values in (false, 0 * false)
        ]
    assert np.array_equal(*found)


def test_no_point_enters_a_kept_code(scene_model, workdir, capsys):
    cloud = scenes.scene(9)
    cloud.parts[::2] = 1
    scenes.write(workdir / "a.laz", cloud)
    assert (predicted(scene_model)[::2] == 2).any()
    assert np.array_equal(predicted(scene_model, "--keep", 2) == 2, cloud.parts == 2)
    assert "none left" in refused(capsys, "predict", scene_model, "a.laz", "--keep", "1,2,5,6")
    cloud.parts[:] = 1
    with pytest.warns(point2vec.Point2VecWarning, match="no point with the kept code 2"):
        point2vec.load(scene_model).segment(scenes.write(workdir / "a.laz", cloud), keep=[2])


@pytest.mark.parametrize("flag", ["--no-drop_strays", "--keep 300", "--keep 9"])
def test_a_flag_without_an_effect_says_so(scene_model, coded, flag):
    with pytest.warns(point2vec.Point2VecWarning, match=f"{flag} has no effect"):
        cli("predict", scene_model, "a.laz", *flag.split())
