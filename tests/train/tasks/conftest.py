import warnings

import pytest

from point2vec import Point2VecWarning
from tests.support.tasks import RECIPES, task_and_batch, with_data


@pytest.fixture(params=RECIPES.values(), ids=RECIPES)
def recipe(request, own_files):
    """A task and a batch of each shipped config, and of what else changes a step."""
    with warnings.catch_warnings(action="ignore", category=Point2VecWarning):  # missing channels
        return task_and_batch(*with_data(request.param, own_files))
