import numpy as np
import pytest

from point2vec.evaluation.similarity import ShapeIndex, close_pairs
from point2vec.utils.errors import UserError


def test_a_copy_is_at_zero_and_unrelated_shapes_are_about_one_apart():
    embeddings = np.random.default_rng(0).normal(5, 2, (50, 768)).astype(np.float32)
    embeddings[40] = embeddings[7]
    distances, rows = ShapeIndex(embeddings).nearest_others()
    assert close_pairs(distances, rows, within=0) == [(0, 7, 40)]
    assert np.median(distances) == pytest.approx(1, abs=0.1)


def test_a_diverged_encoder_is_refused():
    with pytest.raises(UserError, match="not finite"):
        ShapeIndex(np.full((3, 4), np.nan))
