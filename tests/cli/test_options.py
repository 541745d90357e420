"""Options that every command which reads files, or loads a model, must honour."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from point2vec.data.config import DataConfig
from tests.support import folders
from tests.support.folders import corpus_of
from tests.support.runs import cli, fit, refused
from tests.support.scripts import tiny_task

FORMAT_1 = Path(__file__).parents[1] / "promises" / "format_1"
CLASSIFIER, SEGMENTER = FORMAT_1 / "classify.safetensors", FORMAT_1 / "segment.safetensors"
DGCNN = "examples.dgcnn.Dgcnn"


@pytest.fixture(autouse=True)
def _same_clouds_in_other_columns(workdir):
    for path in folders.own_folder(Path("plain/data"), count=4).rglob("*.xyz"):
        points = np.loadtxt(path)
        rows = np.c_[np.arange(len(points)), points[:, ::-1]]
        folders.write_cloud("odd" / path.relative_to("plain"), rows)


@pytest.mark.parametrize("columns", ["id,z,y,x", "3,2,1"])
@pytest.mark.parametrize(
    "command",
    [
        ("embed", CLASSIFIER, "data", "-o", "out.csv"),
        ("predict", CLASSIFIER, "data", "-o", "out.csv"),
        ("predict", SEGMENTER, "data", "--category", "mug", "-o", "out.csv"),
        ("visualize", CLASSIFIER, "data", "-o", "out.ply"),
        ("probe", CLASSIFIER, "data", "--json", "out.json"),
    ],
    ids=lambda command: command[0],
)
def test_columns_give_the_result_of_plain_files(workdir, command, columns):
    for folder, flags in {"plain": [], "odd": ["--columns", columns]}.items():
        os.chdir(workdir / folder)
        cli(*command, *flags)
    plain, odd = (workdir / folder / command[-1] for folder in ("plain", "odd"))
    if command[0] == "probe":  # its results name their folder
        plain_results, odd_results = (json.loads(path.read_text()) for path in (plain, odd))
        assert plain_results | {"data_dir": None} == odd_results | {"data_dir": None}
    else:
        assert plain.read_bytes() == odd.read_bytes()


@pytest.mark.parametrize("columns", ["3,2,1", "[3, 2, 1]", "[id, z, y, x]"])
@pytest.mark.slow
def test_columns_reach_training(columns):
    def losses(folder, *flags):
        flags = "--data.data_dir", f"{folder}/data", "--trainer.max_steps", 1, *flags
        return fit(f"{folder}/runs", "pretrain", *flags).column("train_loss")

    assert losses("odd", "--data.columns", columns) == losses("plain") != []


def test_other_columns_are_packed_anew():
    def first(folder, columns):
        return corpus_of(DataConfig(f"{folder}/data", columns=columns)).train.cloud(0).points

    np.testing.assert_allclose(first("odd", "1,2,3"), first("plain", None)[:, ::-1], atol=1e-6)
    np.testing.assert_array_equal(first("odd", "3,2,1"), first("plain", None))


@pytest.mark.parametrize("command", [("inspect",), ("embed", "-o", "out.npz", CLASSIFIER)])
def test_a_slip_in_the_columns_is_reported_once(capsys, command):
    assert refused(capsys, *command, "odd/data", "--columns", "1,2").count("does not give") == 1


def test_inspect_lists_attributes(capsys):
    rows = np.c_[folders.cloud(0, 0), np.full((96, 3), 255), np.arange(96)]
    for name, width in (("a", 6), ("b", 7)):
        header = ",".join(["x", "y", "z", "R", "G", "B", "Age"][:width])
        path = Path(f"coloured/{name}.csv")
        folders.write_cloud(path, rows[:, :width], delimiter=",", header=header, comments="")
    cli("inspect", "coloured")
    assert "attributes of 2 sampled files: color, age (in 1)\n" in capsys.readouterr().out
    cli("inspect", "coloured/b.csv")
    shown = " ".join(capsys.readouterr().out.split())
    assert "attributes color, age color 3 x float32, all 1 age" in shown
    assert shown.endswith("0 to 95")


@pytest.mark.parametrize(
    "command",
    [
        "embed own.safetensors plain/data -o out.npz",
        "predict own.safetensors plain/data -o out.csv",
        "visualize own.safetensors plain/data -o out.ply",
        "probe own.safetensors plain/data --json out.json",
        "export own.safetensors -o out.safetensors",
        "fewshot own.safetensors generated:3 --way 2 --shot 2 --folds 1 --frozen --json out.json",
        "inspect own.safetensors",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_users_encoder_is_loaded_only_when_it_is_named(capsys, command):
    tiny_task("Classify", encoder=DGCNN, classes=3).to_model().save("own.safetensors")
    assert f"--encoder {DGCNN}" in refused(capsys, *command.split())
    assert not list(Path().glob("out.*"))
    cli(*command.split(), "--encoder", DGCNN)
    if command.startswith("inspect"):
        assert DGCNN in capsys.readouterr().out
    else:
        assert Path(command.split()[-1]).stat().st_size > 0


def test_an_encoder_is_no_option_for_data(capsys):
    assert "does not apply" in refused(capsys, "inspect", "plain/data", "--encoder", DGCNN)
