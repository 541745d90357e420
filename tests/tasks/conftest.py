import warnings

import pytest

from point2vec import Point2VecWarning
from tests.support import scenes
from tests.support.tasks import RECIPES, task_and_batch


@pytest.fixture(scope="session")
def one_tile(tmp_path_factory):
    return scenes.write(tmp_path_factory.mktemp("one_tile") / "0.laz", scenes.scene(0, 36)).parent


@pytest.fixture(params=RECIPES.values(), ids=RECIPES)
def recipe(request, one_tile):
    """A task and a batch of each shipped config, and of what else changes a step."""
    configs, *flags = request.param
    if "scenes" in configs:
        flags += ["--data.data_dir", one_tile]
    if "segment_scenes" in configs:
        flags += ["--data.classes", scenes.CLASSES]
    with warnings.catch_warnings(action="ignore", category=Point2VecWarning):  # missing channels
        return task_and_batch(configs, *flags)
