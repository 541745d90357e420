"""`point2vec score`."""

import json
from dataclasses import replace
from pathlib import Path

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
