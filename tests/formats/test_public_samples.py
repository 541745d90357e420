"""Files that other programs wrote, against the figures that come with them."""

import json
import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from point2vec.formats import read_cloud
from point2vec.utils.errors import Point2VecWarning

EVAL_DATA = os.environ.get("POINT2VEC_EVAL_DATA")
FOLDER = Path(EVAL_DATA or "") / "formats"
EXPECTED = json.loads((FOLDER / "expected.json").read_text()) if EVAL_DATA else {}


@pytest.mark.skipif(not EVAL_DATA, reason="POINT2VEC_EVAL_DATA is unset")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EXPECTED)
def test_sample_reads_as_expected(name):
    expected = EXPECTED[name]
    dropped = expected.get("non_finite")
    warning = f"dropped {dropped} " if dropped else None
    with pytest.warns(Point2VecWarning, match=warning) if warning else nullcontext():
        cloud = read_cloud(FOLDER / name)

    assert cloud.kind == expected["kind"]
    low, high = np.array(expected["min"]), np.array(expected["max"])
    found = np.array([cloud.points.min(axis=0), cloud.points.max(axis=0)])
    if cloud.kind == "points":
        assert len(cloud.points) == expected["points"]
        np.testing.assert_allclose(found, [low, high], rtol=1e-9, atol=1e-5)
    else:
        inset = (found - [low, high]) / (high - low) * [[1], [-1]]
        assert inset.min() > -1e-6
        assert inset.max() < 0.05
