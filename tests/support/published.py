from pathlib import Path

import numpy as np
import torch

from tests.reference.checkpoints import LAYOUTS, checkpoint

with np.load(Path(__file__).parents[1] / "reference" / "expected.npz") as file:
    EXPECTED = dict(file)


def write_published(layout, path, edit=None):
    contents = checkpoint(LAYOUTS[layout])
    if edit:
        edit(contents[LAYOUTS[layout]["weights_under"]])
    torch.save(contents, path)
    return path


def assert_matches(found, key):
    found = found.detach().numpy() if isinstance(found, torch.Tensor) else found
    np.testing.assert_allclose(found, EXPECTED[key], rtol=0, atol=2e-5)
