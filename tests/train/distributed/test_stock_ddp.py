"""A stock Trainer on two real processes."""

import pytest
import torch

import point2vec
from tests.support.runs import assert_same_weights, on_ranks
from tests.support.scripts import ITEMS, loader, stock_trainer, train_on_two_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "source"), [("Pretrain", "loader"), ("Classify", "datamodule"), ("Segment", "loader")]
)
def test_both_ranks_end_with_equal_weights(tmp_path, kind, source):
    on_ranks(2, tmp_path / "log", train_on_two_ranks, kind, source, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_same_weights(first["weights"], second["weights"])
    owner = "objective.teacher.average" if kind == "Pretrain" else "encoder.transformer"
    key = f"{owner}.blocks.0.attn.qkv.weight"
    assert not first["weights"][key].equal(first["first"][key])
    assert first["steps"] == first["planned"] == 6
    assert not set(first["draws"]) & set(second["draws"])
    assert first["collectives_in_setup"] == second["collectives_in_setup"] == []

    scores = torch.load(tmp_path / "scores0.pt")
    assert scores == torch.load(tmp_path / "scores1.pt")
    assert scores["clouds"] == 7  # a DistributedSampler pads them to 8
    if kind != "Pretrain":  # whose masks depend on the batches
        task = getattr(point2vec, kind).load_from_checkpoint(tmp_path / "last.ckpt")
        (alone,) = stock_trainer().validate(task, loader(ITEMS[kind](7, seed=1)), verbose=False)
        assert scores["loss"] == pytest.approx(alone["val_loss"], abs=1e-5)
