import pytest

from tests.support import scenes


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
