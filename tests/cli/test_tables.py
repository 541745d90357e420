"""Embeddings and predictions as .npy and .csv files."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import point2vec
from tests.support import folders
from tests.support.runs import cli

FORMAT_1 = Path(__file__).parents[1] / "promises" / "format_1"
CLASSIFIER, SEGMENTER = FORMAT_1 / "classify.safetensors", FORMAT_1 / "segment.safetensors"


@pytest.fixture
def files(workdir):
    names = "=1+1.xyz", "a, b.xyz"
    return [folders.write_cloud(Path(n), folders.cloud(i, 0, 40 + i)) for i, n in enumerate(names)]


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(("per", "keys"), [("cloud", ""), ("patch", "x y z"), ("point", "row")])
def test_every_format_holds_the_same_embeddings(files, per, keys):
    for suffix in ("npz", "npy", "csv"):
        cli("embed", CLASSIFIER, *files, "--per", per, "-o", f"out.{suffix}")
    archive, first = np.load("out.npz"), 1 + len(keys.split())
    np.testing.assert_array_equal(np.load("out.npy"), archive["embeddings"])
    one, two = ("40", "41") if per == "point" else ("1", "1")
    assert table("out.paths.csv")[1:] == [["'=1+1.xyz", "0", one], ["a, b.xyz", one, two]]

    header, *rows = table("out.csv")
    assert header[: first + 1] == ["path", *keys.split(), "e0"]
    assert (rows[0][0], rows[-1][0]) == ("'=1+1.xyz", "a, b.xyz")
    values = np.array([row[first:] for row in rows], np.float32)
    np.testing.assert_array_equal(values.ravel(), archive["embeddings"].ravel())
    if per == "patch":
        centres = np.array([row[1:4] for row in rows], float)
        np.testing.assert_array_equal(centres, archive["centres"].reshape(-1, 3))


def test_classes_as_a_table_in_which_formulas_stay_text(files):
    model = point2vec.load(CLASSIFIER)
    names = tuple(f"={name}" for name in model.class_names)
    model.manifest = replace(model.manifest, class_names=names)
    model.save(Path("model.safetensors"))
    cli("predict", "model.safetensors", *files, "-o", "out.csv", "--json", "out.json")
    header, *rows = table("out.csv")
    assert header == ["path", "class", "probability", *(f"p({name})" for name in names), "nearest"]
    assert [row[0] for row in rows] == ["'=1+1.xyz", "a, b.xyz"]
    for row, result in zip(rows, json.loads(Path("out.json").read_text()), strict=True):
        assert row[1] == row[-1] == "'" + result["class"]
        expected = [result["probabilities"][name] for name in (result["class"], *names)]
        assert list(map(float, row[2:-1])) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
@pytest.mark.parametrize("gap", ["nan,nan,nan", "1,inf,2", ",,", "1,,2", "1,2,1.#QNAN"])
def test_results_for_each_point_follow_the_files_rows(workdir, gap):
    points = folders.cloud(2, 0)
    lines = [",".join(map(str, point.tolist())) for point in points]
    Path("a.csv").write_text("\n".join(["x,y,z", gap, *lines[:5], gap, *lines[5:]]))
    expected = np.insert(point2vec.load(SEGMENTER).segment(points, "mug"), [0, 5], -1)
    for output in ("out", "out.csv"):
        cli("predict", SEGMENTER, "a.csv", "--category", "mug", "-o", output)
    np.testing.assert_array_equal(np.loadtxt("out/a.csv.labels.txt"), expected)
    rows = np.array([row[1:] for row in table("out.csv")[1:]], float)
    np.testing.assert_array_equal(rows[:, [0, 4]].T, [np.arange(98), expected])
    np.testing.assert_array_equal(rows[expected >= 0, 1:4], points)
    cli("embed", SEGMENTER, "a.csv", "--per", "point", "-o", "out.npy")
    np.testing.assert_array_equal(np.isnan(np.load("out.npy")).all(1), expected < 0)


def test_a_name_that_the_console_cannot_show_is_escaped(workdir, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", console)
    folders.write_cloud(Path("Tür.xyz"), folders.cloud(0, 0))
    cli("predict", CLASSIFIER, "Tür.xyz", "-o", "out.csv")
    assert console.buffer.getvalue().startswith(rb"T\xfcr.xyz: ")
    assert table("out.csv")[1][0] == "Tür.xyz"
