import torch
from torch.testing import assert_close

from point2vec.training.muon import Muon


def test_it_steps_as_torchs_muon_and_adamw_do():
    start = [torch.randn(shape) for shape in [(32, 16), (32, 16), (16, 48), (16, 3), (16,)]]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimizers = [
        Muon([{"params": ours}], lr=0.01, weight_decay=0.1),
        torch.optim.Muon(theirs[:3], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.01, weight_decay=0.1),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            other.grad = (gradient := torch.randn_like(one)).clone()
            one.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.03 * (other - first).norm()  # theirs is in bfloat16
    assert_close(ours[3:], theirs[3:])
