import gc
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from docstring_parser.attrdoc import AttributeDocstrings

from tests.support import folders, scenes
from tests.support.published import write_published
from tests.support.runs import fit


def pytest_collection_modifyitems(items):
    """If a long test came last, one worker would wait for the other."""
    items.sort(key=lambda item: item.get_closest_marker("first") is None)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that has been imported
    gc.set_threshold(50_000)  # parsers and the ONNX exporter make millions of small objects


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    os.environ["POINT2VEC_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("wandb"))


@pytest.fixture(scope="session", autouse=True)
def _help_is_read_once():
    """Each stock LightningCLI would parse the source of every class anew, which takes seconds."""
    read = AttributeDocstrings.get_attr_docs
    cached = cache(lambda component: read(AttributeDocstrings(), component))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AttributeDocstrings, "get_attr_docs", lambda _, component: cached(component))
        yield


@pytest.fixture(autouse=True)
def _seeded_and_isolated():
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("pretrain"), "pretrain").last


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("classify"), "finetune").last


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("segment"), "segment_shapenetpart").last


@pytest.fixture(scope="session")
def own_files(tmp_path_factory):
    """One tile, and objects with a part in their last column."""
    root = tmp_path_factory.mktemp("own_files")
    scenes.write(root / "tiles/0.laz", scenes.scene(0, 36))
    for index, points in enumerate(folders.clouds(24)[0]):
        folders.write_cloud(root / f"parts/{index}.txt", np.c_[points, points[:, 1] > 0])
    return root


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Maps a layout's name to a full-size file in that layout."""
    folder = tmp_path_factory.mktemp("published")

    def path_of(layout):
        path = folder / f"{layout}.ckpt"
        return path if path.exists() else write_published(layout, path)

    yield path_of
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture
def eval_data():
    if "POINT2VEC_EVAL_DATA" not in os.environ:
        pytest.skip("POINT2VEC_EVAL_DATA is not set")
    return Path(os.environ["POINT2VEC_EVAL_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    return scenes.write_tiles(tmp_path_factory.mktemp("tiles"))


@pytest.fixture(scope="session")
def scene_encoder(tmp_path_factory, tiles):
    root = tmp_path_factory.mktemp("scene_encoder")
    return scenes.fit(root, "pretrain_scenes", tiles, "--trainer.limit_val_batches", 1).last


@pytest.fixture(scope="session")
def scene_model(tmp_path_factory, tiles):
    flags = "--trainer.max_steps", 80, "--model.optimizer.lr", 0.02
    return scenes.fit(tmp_path_factory.mktemp("scene_model"), "segment_scenes", tiles, *flags).last


@pytest.fixture
def small_scans(monkeypatch):
    """Simulating and sampling at full size would take most of a short run's time."""
    from point2vec.scenes.simulator import simulate

    monkeypatch.setattr(
        "point2vec.scenes.simulated.simulate",
        lambda seed, _: simulate(seed, 30, 2, "village in woods"),
    )
    for name, value in scenes.FEW_CROPS.items():
        monkeypatch.setattr(f"point2vec.scenes.callbacks.{name}", value)
