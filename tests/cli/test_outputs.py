"""No command loses a file, or finds out after its work that it cannot write."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from point2vec import Point2VecWarning
from tests.support import folders
from tests.support.runs import cli, refused

FORMAT_1 = Path(__file__).parents[1] / "promises" / "format_1"
SEGMENT = "predict segment.safetensors --category mug"


@pytest.fixture(autouse=True)
def _files(workdir, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("POINT2VEC_CACHE", str(tmp_path_factory.mktemp("cache")))
    folders.own_folder(workdir / "data", count=2)
    for name in ("classify.ckpt", "classify.safetensors", "segment.safetensors"):
        shutil.copy(FORMAT_1 / name, name)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write_users_file(path):
    points = folders.cloud(0, 0).astype(np.float32)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, points=points)
    elif path.suffix == ".safetensors":
        save_file({"weight": torch.ones(2)}, path)
    elif path.suffix in (".json", ".gltf"):
        path.write_text(json.dumps({"asset": {}}, indent=1))
    elif path.suffix == ".ply":
        header = "ply\nformat ascii 1.0\nelement vertex 96\n"
        header += "".join(f"property float {axis}\n" for axis in "xyz") + "end_header"
        np.savetxt(path, points, header=header, comments="")
    elif path.name == "labels.csv":
        path.write_text("path,class\na.xyz,chair\n")
    elif path.suffix in (".png", ".html"):
        path.write_text("mine")
    elif not path.exists():
        folders.write_cloud(path, points)


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("predict classify.ckpt --json a.xyz data", "a.xyz"),
        ("predict classify.ckpt data --json a.gltf", "a.gltf"),
        ("predict classify.ckpt data --json data/mug/0.xyz", "data/mug/0.xyz"),
        ("predict classify.ckpt data --json classify.ckpt", "classify.ckpt"),
        ("predict classify.safetensors data --json classify.ckpt", "classify.ckpt"),
        ("predict classify.ckpt data -o a.csv", "a.csv"),
        ("predict classify.ckpt data -o labels.csv", "labels.csv"),
        (f"{SEGMENT} data/mug -o out", "out/1.xyz.labels.txt"),
        (f"{SEGMENT} data/mug -o out", "out/1.xyz.parts.ply"),
        ("embed classify.ckpt a.npz -o a.npz", "a.npz"),
        ("embed classify.ckpt . -o a.npy", "a.npy"),
        ("embed classify.ckpt data -o a.npz", "a.npz"),
        ("embed classify.ckpt data -o a.npy", "a.npy"),
        ("embed classify.ckpt data -o a.npy", "a.paths.csv"),
        ("embed classify.ckpt data -o a.csv", "a.csv"),
        ("visualize classify.ckpt data -o a.ply", "a.ply"),
        ("export classify.ckpt -o a.safetensors", "a.safetensors"),
        ("visualize classify.ckpt data -o photo.png", "photo.png"),
        ("similar classify.ckpt data -o photo.png", "photo.png"),
        ("similar classify.ckpt data --json package.json", "package.json"),
        ("predict classify.ckpt data --json package.json", "package.json"),
        ("probe classify.ckpt data --json package.json", "package.json"),
        ("probe classify.ckpt data -o segment.safetensors", "segment.safetensors"),
        ("export classify.ckpt -o a.onnx", "a.onnx"),
        ("probe classify.ckpt data --json data/mug/0.xyz", "data/mug/0.xyz"),
        ("fewshot classify.ckpt data --json data/mug/0.xyz", "data/mug/0.xyz"),
        ("fewshot classify.ckpt data --json classify.ckpt", "classify.ckpt"),
        ("probe classify.ckpt data --json data/list.json", "data/list.json"),
        ("probe classify.ckpt data --labels labels.csv --json labels.csv", "labels.csv"),
    ],
)
def test_a_users_file_is_never_overwritten(capsys, command, victim):
    write_users_file(Path(victim))
    before = contents()
    message = refused(capsys, *command.split())
    assert f"{victim}: is " in message
    assert "would be overwritten" in message
    assert contents() == before
    if "is an input" in message:
        if not command.startswith("fewshot"):
            assert "is an input" in refused(capsys, *command.split(), "--overwrite")
        assert contents() == before
    else:
        assert "--overwrite" in message
        cli(*command.split(), "--overwrite")
        assert Path(victim).read_bytes() != before[Path(victim)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("export classify.ckpt", "export segment.safetensors"),
        ("export classify.ckpt", "probe classify.ckpt data"),
        ("probe classify.ckpt data", "probe classify.safetensors data"),
        ("probe classify.ckpt data", "probe classify.ckpt other"),
    ],
)
def test_a_model_is_not_replaced_by_another(capsys, first, second):
    shutil.copytree("data", "other")
    for _ in range(2):
        cli(*first.split(), "-o", "out.safetensors")
    assert "--overwrite" in refused(capsys, *second.split(), "-o", "out.safetensors")


def test_another_model_under_the_same_name_is_another_model(capsys):
    command = "export", "classify.safetensors", "-o", "out.safetensors"
    cli(*command)
    shutil.copy("segment.safetensors", "classify.safetensors")
    assert "--overwrite" in refused(capsys, *command)


def test_an_edited_output_is_kept(capsys):
    command = "predict", "classify.ckpt", "data", "-o", "out.csv"
    cli(*command)
    with Path("out.csv").open("a") as file:
        file.write("checked\n")
    assert "--overwrite" in refused(capsys, *command)


def test_data_behind_a_link_is_an_input(capsys):
    Path("data/mug").rename("store")
    Path("data/mug").symlink_to("../store")
    command = "probe classify.ckpt data --json store/0.xyz --overwrite"
    assert "is an input" in refused(capsys, *command.split())


def test_a_run_that_fails_halfway_marks_what_it_wrote(capsys):
    Path("data/mug/2.xyz").write_text("")
    command = *SEGMENT.split(), "data/mug", "-o", "out"
    refused(capsys, *command)
    assert Path("out/0.xyz.parts.ply").exists()
    cli(*command, "--skip_bad_files")


@pytest.mark.parametrize(
    "command", ["embed classify.ckpt data -o data/out.npy", f"{SEGMENT} data -o data/out"]
)
def test_an_output_that_lost_its_mark_is_not_read(capsys, command):
    cli(*command.split())
    shutil.rmtree(os.environ["POINT2VEC_CACHE"])
    Path("data/mug/0.xyz").unlink()
    assert "--overwrite" in refused(capsys, *command.split())
    cli(*command.split(), "--overwrite")
    assert not list(Path("data").rglob("*.parts.ply.*"))
    for index in Path("data").glob("*.paths.csv"):
        assert "out.npy" not in index.read_text()


def test_an_unwritable_cache_costs_only_the_mark(capsys, monkeypatch):
    monkeypatch.setenv("POINT2VEC_CACHE", "classify.ckpt/cache")
    command = "embed", "classify.ckpt", "data", "-o", "out.npz"
    with pytest.warns(Point2VecWarning, match="POINT2VEC_CACHE"):
        cli(*command)
    assert "--overwrite" in refused(capsys, *command)


def test_an_input_is_known_under_another_name(capsys):
    Path("link.safetensors").symlink_to("classify.safetensors")
    message = refused(capsys, "export", "link.safetensors", "-o", "data/../classify.safetensors")
    assert "is an input" in message


@pytest.mark.parametrize(
    "command",
    [
        "embed classify.ckpt data -o data/out.npz",
        "embed classify.ckpt data -o data/out.npy --per patch",
        "embed classify.ckpt data -o data/out.csv --per point",
        "predict classify.ckpt data -o data/out.csv --json data/out.txt",
        f"{SEGMENT} data -o data --json out.json",
        f"{SEGMENT} data -o data/out.csv",
        "visualize classify.ckpt data -o data/out.ply",
        "similar classify.ckpt data -o data/out.ply --json data/out.txt",
        "export classify.ckpt -o out.safetensors",
        "probe classify.ckpt data --json data/out.json",
    ],
)
def test_running_again_replaces_the_output_and_does_not_read_it(command):
    before = contents()
    cli(*command.split())
    once = contents()
    cli(*command.split())
    assert contents() == once != before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("embed missing.ckpt data -o classify.ckpt/out.npz", "cannot be written"),
        (f"embed missing.ckpt data -o {'x' * 300}.npz", "cannot be written"),
        ("export missing.ckpt -o classify.ckpt/deeper/out.onnx", "cannot be written"),
        ("visualize missing.ckpt data -o classify.ckpt/out.png", "cannot be written"),
        ("probe missing.ckpt data --json data", "is a folder"),
        ("predict classify.ckpt data -o out.csv --json out.csv", "two outputs"),
        (f"{SEGMENT} data -o classify.ckpt", "cannot be written"),
    ],
    ids=lambda value: value[:40],
)
def test_outputs_are_checked_before_the_work(capsys, command, cause):
    before = contents()
    assert cause in refused(capsys, *command.split())
    assert contents() == before


@pytest.mark.parametrize("suffix", ["npz", "npy", "csv"])
def test_a_failed_run_leaves_the_earlier_output(capsys, suffix):
    command = "embed", "classify.ckpt", "data", "-o", f"out.{suffix}", "--batch_size", 2
    cli(*command)
    Path("data/mug/1.xyz").write_text("")
    before = contents()
    assert "mug/1.xyz" in refused(capsys, *command)
    assert contents() == before
