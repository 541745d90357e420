"""The shipped model, `probe -o`, `similar`, and models on the hub."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import point2vec
from point2vec.model.loading import locate, shipped_models
from point2vec.model.model import Model
from tests.support import folders
from tests.support.runs import Run, cli, refused

BASE = "point2vec-base"
SMALL = "point2vec-small"


@pytest.fixture
def shapes(workdir):
    for label, name in enumerate(folders.CLASSES):
        for index in range(5):
            split = "train" if index else "test"
            path = workdir / "shapes" / split / name / f"{index}.npy"
            folders.write_cloud(path, folders.cloud(label, index, 600))
    return Path("shapes")


def results():
    return json.loads(Path("out.json").read_text())


def test_the_shipped_model_is_small_and_its_name_works_in_fit(workdir):
    assert shipped_models()[SMALL].stat().st_size <= 4_000_000
    flags = (
        "--data.data_dir",
        "generated:2",
        "--trainer.max_steps",
        1,
        "--trainer.limit_val_batches",
        0,
    )
    cli(
        "fit",
        "-c",
        "finetune",
        "--model.pretrained_ckpt_path",
        SMALL,
        *flags,
        "--model.optimizer.lr",
        0,
    )
    name = "transformer.blocks.0.attn.qkv.weight"
    shipped = point2vec.load(SMALL).encoder.state_dict()[name]
    assert Run.only("runs").weights[f"encoder.{name}"].equal(shipped)


def test_the_leading_model_is_under_16_mb_and_embeds_the_layers_that_were_hardened():
    assert shipped_models()[BASE].stat().st_size < 16_000_000
    assert point2vec.load(BASE).embed([folders.cloud(0, 0, 600)]).shape == (1, 5 * 2 * 192)


def test_a_misspelt_name_gets_a_hint():
    with pytest.raises(point2vec.UserError, match=f"Did you mean {SMALL}"):
        point2vec.load("point2vec_small")


@pytest.mark.parametrize("classes", [3, 2])
def test_a_probe_makes_a_classifier_like_any_other(shapes, classes):
    for name in folders.CLASSES[classes:]:
        for split in ("train", "test"):
            shutil.rmtree(shapes / split / name)
    cli("probe", SMALL, shapes, "-o", "c.safetensors")
    cli("predict", "c.safetensors", shapes / "test", "--json", "out.json")
    assert [record["class"] for record in results()] == folders.CLASSES[:classes]
    cli("test", "--ckpt_path", "c.safetensors", "--data.data_dir", shapes)
    assert Run.only("runs").results["test_acc"] == 1


def test_the_classifier_remembers_the_up_axis(shapes):
    cli("probe", SMALL, shapes, "--up_axis", "z", "--fit_on_all", "-o", "c.safetensors")
    assert point2vec.load("c.safetensors").manifest.preprocessing.up_axis == "z"


def test_similar_finds_the_querys_class_and_embeds_each_file_once(shapes, monkeypatch):
    query = folders.write_cloud(Path("query.xyz"), folders.cloud(2, 99, 500))
    command = "similar", SMALL, shapes, "--to", query, "--top", 3, "--json", "out.json"
    cli(*command, "-o", "nearest.png")
    assert [Path(found["path"]).parent.name for found in results()[0]["nearest"]] == ["mug"] * 3
    assert Path("nearest.png").stat().st_size > 10_000

    embedded, embed = [], Model.embed
    monkeypatch.setattr(Model, "embed", lambda *a: embedded.append(len(a[1])) or embed(*a))
    changed = folders.write_cloud(shapes / "train/chair/1.npy", np.loadtxt(query))
    cli(*command)
    assert embedded == [1, 1]  # the query, and the file that has changed
    assert results()[0]["nearest"][0] == {
        "path": str(changed),
        "distance": pytest.approx(0, abs=1e-3),
    }


def test_similar_finds_a_leak_and_the_odd_one_out(shapes):
    leak = shapes / "test/chair/leak.npy"
    folders.write_cloud(leak, 25.4 * np.load(shapes / "train/chair/2.npy")[::-1][:590] + 100)
    turns = np.linspace(0, 20, 600)
    odd = folders.write_cloud(
        shapes / "train/mug/spring.npy", np.c_[np.cos(turns), np.sin(turns), turns]
    )
    cli("similar", SMALL, shapes, "--json", "out.json")
    (pair,) = [pair for pair in results()["duplicates"] if pair["across_splits"]]
    assert pair["paths"] == [str(leak), str(shapes / "train/chair/2.npy")]
    assert results()["oddest"][0]["path"] == str(odd)


ON_THE_HUB = {  # an address, and the path at which the Hub serves it
    "owner/repo/models/small": "owner/repo/resolve/main/models/small",
    "owner/repo@v1/a": "owner/repo/resolve/v1/a",
    "owner/repo@refs/pr/1/b": "owner/repo/resolve/refs%2Fpr%2F1/b",
    "owner/repo@my%2Fbranch/c": "owner/repo/resolve/my%2Fbranch/c",
    "datasets/owner/repo/d": "datasets/owner/repo/resolve/main/d",
    "datasets/owner/repo@refs/pr/2/e": "datasets/owner/repo/resolve/refs%2Fpr%2F2/e",
    "models/owner/repo/f": "owner/repo/resolve/main/f",
}


class Hub(BaseHTTPRequestHandler):
    """Stands in for the Hugging Face Hub, with one file in several places."""

    def do_HEAD(self):
        is_there = self.path[1:].removesuffix(".safetensors") in ON_THE_HUB.values()
        self.body = shipped_models()[SMALL].read_bytes() if is_there else b""
        self.send_response(200 if is_there else 404)
        headers = {"ETag": '"1"', "X-Repo-Commit": "0" * 40, "Content-Length": len(self.body)}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


def test_a_model_loads_from_the_hub(workdir, monkeypatch, capsys):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_ENDPOINT": address, "HF_HOME": workdir, "HF_HUB_DISABLE_TELEMETRY": 1}
        for name, value in {**settings, "HF_HUB_OFFLINE": 0, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        from huggingface_hub import constants  # it reads those once

        assert address == constants.ENDPOINT
        try:
            model, cloud = (
                point2vec.load("hf://owner/repo/models/small.safetensors"),
                folders.cloud(0, 0),
            )
            assert np.array_equal(model.embed(cloud), point2vec.load(SMALL).embed(cloud))
            cli("inspect", "hf://owner/repo/models/small.safetensors")
            message = refused(capsys, "export", "hf://owner/repo/x.ckpt", "-o", "x.safetensors")
            assert "hf://owner/repo/x.ckpt: cannot be downloaded" in message
            for name in ON_THE_HUB:
                for kind in (str, Path):
                    found = locate(kind(f"hf://{name}.safetensors"))
                    assert found.read_bytes() == shipped_models()[SMALL].read_bytes()
            for name in ("owner", "owner/repo", "datasets/owner/repo", "buckets/owner/b/x"):
                message = refused(capsys, "export", f"hf://{name}", "-o", "x.onnx")
                assert "hf://OWNER/REPO/FILE" in message
        finally:
            server.shutdown()


def test_fit_on_all_takes_every_split(shapes, capsys):
    for label, name in enumerate(folders.CLASSES):
        folders.write_cloud(shapes / "val" / name / "9.npy", folders.cloud(label, 9, 600))
    cli("probe", SMALL, shapes, "--fit_on_all", "-o", "c.safetensors")
    assert f"fitted on {len(list(shapes.rglob('*.npy')))} clouds" in capsys.readouterr().out


def test_shapes_in_any_pose_are_drawn_side_by_side(shapes, capsys):
    cli("similar", SMALL, shapes / "test", "--up_axis", "any", "-o", "odd.ply")
    assert "with no split folders" in capsys.readouterr().out
    assert len(point2vec.read_points("odd.ply")) > 100
