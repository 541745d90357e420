"""`point2vec score`."""

import json
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, jaccard_score, precision_score, recall_score

from point2vec.formats import las
from tests.support import scenes
from tests.support.runs import cli, refused


@pytest.fixture
def truth(workdir):
    cloud = scenes.scene(side=36, density=2)
    scenes.write(workdir / "true/a.laz", cloud)
    return cloud


def guessed(cloud, codes=(1, 2, 4, 5, 6)):
    random = np.random.default_rng(0)
    wrong = random.choice(codes, len(cloud.parts))
    return replace(cloud, parts=np.where(random.random(len(wrong)) < 0.3, wrong, cloud.parts))


def scores(*arguments):
    cli("score", *arguments, "--json", "scores.json")
    return json.loads(Path("scores.json").read_text())


def test_it_agrees_with_scikit_learn(truth, workdir, monkeypatch, capsys):
    monkeypatch.setattr(las, "_BLOCK_BYTES", 9000)  # the two files' blocks end at other points
    result = guessed(truth)
    scenes.write(workdir / "b.las", result, point_format=3)
    found, both = scores("b.las", "true/a.laz"), (truth.parts, result.parts)
    assert [*found["classes"]] == ["1", "2", "4", "5", "6"]
    assert found["miou"] == pytest.approx(jaccard_score(*both, average="macro"))
    for name, score in (("precision", precision_score), ("recall", recall_score)):
        ours = [of[name] or 0 for of in found["classes"].values()]
        assert ours == pytest.approx(score(*both, average=None, zero_division=0))
    matrix = [[*row.values()] for row in found["confusion"].values()]
    assert matrix == confusion_matrix(*both).tolist()
    assert f"mIoU {100 * found['miou']:.1f}" in capsys.readouterr().out


def test_classes_group_codes_and_leave_the_others_out(truth, workdir):
    result = guessed(truth)
    scenes.write(workdir / "b.laz", result)
    found = scores("b.laz", "true/a.laz", "--classes", "{ground: 2, green: [4, 5]}")
    assert found["points"] == np.isin(truth.parts, [2, 5]).sum()
    answers = result.parts[truth.parts == 5]
    assert found["classes"]["green"]["recall"] == pytest.approx(np.isin(answers, [4, 5]).mean())
    assert found["confusion"]["green"]["no class"] == np.isin(answers, [1, 6]).sum()


def test_withheld_and_unlabelled_points_do_not_count(truth, workdir):
    scan = scenes.as_las(truth)
    scan.classification[:50], scan.classification[50:80], scan.withheld[50:80] = 0, 9, 1
    scan.write("b.laz")
    found = scores("true/a.laz", "b.laz")
    assert (found["points"], found["miou"]) == (len(scan) - 80, 1)


def test_code_0_counts_in_a_class_that_lists_it(truth, workdir):
    is_ground = truth.parts == 2
    scenes.write(workdir / "b.laz", replace(truth, parts=is_ground.astype(int)))
    scenes.write(workdir / "c.laz", replace(truth, parts=np.ones_like(truth.parts)))
    found = scores("c.laz", "b.laz", "--classes", "{other: 0, ground: 1}")
    assert found["confusion"]["other"] == {"other": 0, "ground": (~is_ground).sum()}
    assert found["accuracy"] == pytest.approx(is_ground.mean())


def test_folders_are_matched_by_name(truth, workdir, capsys):
    scenes.write(workdir / "true/east/b.laz", other := scenes.scene(1))
    scenes.write(workdir / "true/out/a.las", truth)
    assert "b.laz: has no result" in refused(capsys, "score", "true/out", "true")
    table = np.c_[scenes.as_las(other).xyz, other.parts]
    np.savetxt("true/out/b.csv", table, "%.3f", ";", header="X;Y;Z;Classification", comments="")
    found = scores("true/out", "true")
    assert (found["points"], found["miou"]) == (len(truth.parts) + len(other.parts), 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.take(slice(-1)), "has fewer points"),
        (lambda x: x.take(np.r_[: len(x.points), 0]), "has more points"),
        (lambda x: x.take(slice(None, None, -1)), "its point 1 is not"),
        (lambda x: replace(x, points=x.points + np.eye(len(x.points), 3, -9) / 100), "point 10 is"),
    ],
)
def test_other_points_are_refused(truth, workdir, capsys, change, cause):
    scenes.write(workdir / "b.laz", change(truth))
    assert cause in refused(capsys, "score", "b.laz", "true/a.laz")


def test_other_refusals(truth, capsys):
    np.savetxt("b.xyz", scenes.as_las(truth).xyz)
    assert "has no classification" in refused(capsys, "score", "b.xyz", "true/a.laz")
    assert "is both" in refused(capsys, "score", "true", "true")
    assert "two or more" in refused(capsys, "score", "b.xyz", "true", "--classes", "ground")


@pytest.mark.parametrize("lists_them", [True, False])
def test_codes_that_predict_copied_are_left_out(scene_model, truth, workdir, capsys, lists_them):
    truth.parts[:30] = np.repeat([9, 17, 65], 10)
    scenes.write(workdir / "true/a.laz", truth)
    cli("predict", scene_model, "true", "-o", "out", "--keep", 6)
    receipt_path = Path("out/.point2vec/a.laz.json")
    receipt = json.loads(receipt_path.read_text())
    assert receipt["record"].pop("copied") == [6, 9, 17, 65]
    if not lists_them:
        receipt_path.write_text(json.dumps(receipt))
    found = scores("out", "true")
    is_decided = ~np.isin(truth.parts, [6, 9, 17, 65])
    both = truth.parts[is_decided], np.array(laspy.read("out/a.laz").classification)[is_decided]
    assert found["points"] == is_decided.sum()
    assert found["miou"] == pytest.approx(jaccard_score(*both, average="macro"))
    assert found["left_out"]["copied"]["17"] == 10
    assert "6, 9, 17, 65, which `predict` copied" in capsys.readouterr().out
    Path("out/a.laz").rename("moved.laz")
    assert scores("moved.laz", "true/a.laz") == found


def test_noise_is_scored_only_in_a_class_that_lists_it(truth, workdir):
    scenes.write(workdir / "b.laz", truth)
    truth.parts[:20] = np.repeat([7, 18], 10)
    scenes.write(workdir / "noisy.laz", truth)
    found = scores("b.laz", "noisy.laz")
    assert (found["miou"], found["left_out"]) == (1, {"noise": {"7": 10, "18": 10}})
    found = scores("b.laz", "noisy.laz", "--classes", "{ground: 2, table: 7}")
    assert found["classes"]["table"]["points"] == 10
    found = scores("noisy.laz", "b.laz", "--classes", "{ground: 2, green: 5, noise: 7}")
    assert found["miou"] > 0.95


@pytest.mark.parametrize("flags", [[], ["--classes", scenes.CLASSES]])
def test_a_reference_that_is_labelled_in_places(truth, workdir, flags):
    x = truth.points[:, 0]
    is_labelled = (x < x.min() + 5) & (truth.parts > 1)
    for rest in (0, 1):
        codes = np.where(is_labelled, truth.parts, rest)
        scenes.write(workdir / "strip.laz", replace(truth, parts=codes))
        found = scores("true/a.laz", "strip.laz", *flags)
        assert (found["points"], found["miou"]) == (is_labelled.sum(), 1)
    assert scores("true/a.laz", "strip.laz", *flags, "--fully_labelled")["points"] == len(x)


def test_code_1_counts_in_a_tile_of_ground_and_the_rest(truth, workdir):
    scenes.write(workdir / "b.laz", replace(truth, parts=np.where(truth.parts == 2, 2, 1)))
    assert scores("true/a.laz", "b.laz")["points"] == len(truth.parts)
