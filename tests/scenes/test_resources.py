"""What classifying a scene holds on to: threads, a GPU's memory, and open files."""

import threading
import time
from contextlib import nullcontext

import pytest
import torch

import point2vec
from point2vec.inference.scenes import SceneRunner
from tests.support import scenes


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
        return [torch.ones(len(crop.asked), 1) for crop in crops]

    monkeypatch.setattr(SceneRunner, "_device", torch.device(device))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    tile = scenes.tile_of(scenes.scene(), tmp_path / "tile")
    runs = SceneRunner(model.encoder, model.manifest.preprocessing, 1)._blend(tile, compute)
    assert sum(len(values) for _, values in runs) == tile.point_count
    assert (len(threads), torch.get_num_threads()) == (expected, 6)
