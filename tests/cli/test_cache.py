"""The cache follows the files, and does not grow for ever."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from point2vec.data.config import DataConfig
from point2vec.utils.files import cache_home, cached, sweep
from tests.support import folders
from tests.support.runs import PATIENCE, REPOSITORY, cli

MODEL = Path(__file__).parents[1] / "promises" / "format_1" / "classify.safetensors"
DAY = 24 * 3600
# Uses a tile as if it were some days ago, and ends when its input does.
USER = """
import sys, time
from point2vec.utils.files import cache_home, cached
now = time.time
time.time = lambda: now() - float(sys.argv[1])
print(cached(cache_home("tile", ["theirs"]), [], lambda folder: {})[0], flush=True)
time.time = now
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def root(workdir, monkeypatch):
    monkeypatch.setenv("POINT2VEC_CACHE", str(workdir / "cache"))
    return workdir / "cache"


def age(root, days):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - days * DAY,) * 2)


def tile(name):
    return cached(cache_home("tile", [name]), [], lambda folder: {})[0]


def user(days_ago=0):
    command = [sys.executable, "-c", USER, str(days_ago * DAY)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=REPOSITORY, text=True, **pipes)


def test_every_kind_expires_and_nothing_else_does(root):
    folders.own_folder(Path("data"))
    cli("similar", MODEL, "data", "--json", "out.json")
    folders.corpus_of(DataConfig("data"))
    tile("a")
    ours = {path for path in root.iterdir() if path.name != "point2vec-leases"}
    assert {"unsplit", "tile", "embeddings", "point2vec"} <= {p.name.split("-")[0] for p in ours}
    hexes = "0123456789abcdef"
    names = "notes.txt", f"ModelNet40/{hexes}", f"mine-{hexes}/{hexes}", f"val-{hexes}/a.xyz"
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    (root / f"test-{hexes}").symlink_to("ModelNet40")
    age(root, 13)
    before = set(root.rglob("*"))
    sweep(root)
    assert set(root.rglob("*")) >= before
    age(root, 15)
    sweep(root)
    assert not any(path.exists() for path in ours)
    assert all((root / name).exists() for name in names)


def test_a_process_sweeps_as_it_ends_and_using_a_cache_renews_it(root):
    unused, used = tile("a"), tile("b")
    age(root, 15)
    tile("b")
    user().communicate(timeout=PATIENCE)
    assert (unused.parent.exists(), used.exists()) == (False, True)


def test_a_long_run_keeps_its_cache_until_it_is_killed(root):
    with user(days_ago=20) as process:
        theirs = Path(process.stdout.readline().strip())
        age(root, 20)
        sweep(root)
        assert theirs.exists()
        process.kill()
    sweep(root)
    assert not theirs.exists()


def test_swapping_two_names_is_noticed_and_reading_is_not(capsys):
    folders.own_folder(Path("data"), "train/{name}/{index}.npy")
    a, b, spare = (Path(f"data/train/mug/{name}.npy") for name in "abc")
    for kind, path in enumerate((a, b)):
        os.utime(folders.write_cloud(path, folders.cloud(kind, 0, count=96)), (0, 0))
    assert a.stat().st_size == b.stat().st_size
    Path("query.npy").write_bytes(a.read_bytes())

    def nearest_and_work():
        cli("similar", MODEL, "data", "--to", "query.npy", "--json", "out.json")
        folders.corpus_of(DataConfig("data"))
        said = capsys.readouterr().err
        found = json.loads(Path("out.json").read_text())[0]["nearest"][0]["path"]
        return Path(found), "Embedding" in said, "Packing" in said

    assert nearest_and_work() == (a, True, True)
    a.read_bytes()
    assert nearest_and_work() == (a, False, False)
    for old, new in ((a, spare), (b, a), (spare, b)):
        old.rename(new)
    assert nearest_and_work() == (b, True, True)


def test_a_changed_buffer_of_a_gltf_file_is_noticed(root):
    def write(points):
        Path("data/a.bin").write_bytes(points.astype("<f4").tobytes())
        return folders.corpus_of(DataConfig("data")).train.cloud(0).points

    Path("data").mkdir()
    accessor = {"bufferView": 0, "componentType": 5126, "count": 96, "type": "VEC3"}
    scene = {"asset": {"version": "2.0"}, "accessors": [accessor], "nodes": [{"mesh": 0}]}
    scene["meshes"] = [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 0}]}]
    scene["buffers"] = [{"uri": "a.bin", "byteLength": 1152}]
    scene["bufferViews"] = [{"buffer": 0, "byteLength": 1152}]
    Path("data/a.gltf").write_text(json.dumps(scene))
    assert not np.array_equal(write(folders.cloud(0, 0)), write(folders.cloud(1, 0)))
