"""What classifying a scene holds on to: threads, a GPU's memory, and open files."""

import mmap
import shutil
import threading
import time
import weakref
from contextlib import nullcontext

import pytest
import torch

import point2vec
from point2vec.scenes.blending import Averages
from point2vec.scenes.predict import SceneRunner
from tests.support import scenes
from tests.support.runs import cli


@pytest.fixture(scope="module")
def model(scene_model):
    return point2vec.load(scene_model)


@pytest.fixture
def many_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("device", "expected"), [("cpu", 6), ("cuda", 2)])
@pytest.mark.usefixtures("many_cores")
def test_a_gpu_holds_two_batches_however_many_cores_there_are(
    model, tmp_path, monkeypatch, device, expected
):
    threads, everyone = set(), threading.Event()

    def compute(tile, crops):
        threads.add(threading.get_ident())
        if len(threads) >= expected:
            everyone.set()
        assert everyone.wait(60)
        time.sleep(0.01)  # a pool starts another thread only while all are busy
        return [(crop, lambda queries: torch.ones(len(queries.rows), 1)) for crop in crops]

    monkeypatch.setattr(SceneRunner, "_device", torch.device(device))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    tile = scenes.tile_of(scenes.scene(), tmp_path / "tile")
    with model.runner(1)._blend(tile, compute, tile.point_count, 1) as averages:
        assert (averages[:] == 1).all()
    assert (len(threads), torch.get_num_threads()) == (expected, 6)


@pytest.fixture
def left_open(monkeypatch):
    """How many files were mapped, and threads at work, each time that a tile was deleted."""
    maps, found, real_map, real_remove = weakref.WeakSet(), [], mmap.mmap, shutil.rmtree

    def mapping(*args, **kwargs):
        maps.add(made := real_map(*args, **kwargs))
        return made

    def removing(folder, *args, **kwargs):
        workers = [one for one in threading.enumerate() if "ThreadPoolExecutor" in one.name]
        found.append((len(maps), len(set(workers) - before)))
        real_remove(folder, *args, **kwargs)

    before = set(threading.enumerate())
    monkeypatch.setattr(mmap, "mmap", mapping)
    monkeypatch.setattr(shutil, "rmtree", removing)
    return found


@pytest.mark.parametrize(
    "command",
    ["predict -o out.laz", "embed --per point -o out.npz", "visualize --show features -o out.ply"],
)
def test_no_file_of_a_tile_is_mapped_when_it_is_deleted(scene_model, workdir, left_open, command):
    name, *flags = command.split()
    cli(name, scene_model, scenes.write(workdir / "a.laz", scenes.scene()), *flags)
    assert left_open == [(0, 0)]


@pytest.mark.parametrize("failing", ["scenes.crops.is_apart", "nn.scene_head.SceneHead.classify"])
def test_nor_after_an_error_in_a_thread(model, left_open, monkeypatch, failing):
    monkeypatch.setattr(f"point2vec.{failing}", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.segment(scenes.scene())
    assert left_open == [(0, 0)]


def test_nor_after_an_interruption_between_two_runs_of_points(model, left_open, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Averages, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.embed_points(scenes.scene(side=72))
    assert left_open == [(0, 0)]
