from dataclasses import asdict

import pytest
import yaml

from point2vec.objectives import OBJECTIVES
from tests.support.runs import REPOSITORY


@pytest.mark.parametrize("name", ["byol", "data2vec", "dino", "point_mae"])
def test_an_overlay_gives_its_objective_the_defaults(name):
    """So naming the objective with a flag builds the same one."""
    overlay = yaml.safe_load((REPOSITORY / "configs" / f"{name}.yaml").read_text())
    defaults = asdict(OBJECTIVES.config_class(name)(name))
    assert overlay["model"]["objective"].items() <= defaults.items()
