"""What several GPUs get in place of torch's defaults, on two real processes whose data differs."""

import copy
import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from point2vec.nn.fast.batch_norm import replace_sync_batch_norms
from point2vec.train.ddp import with_fewer_launches
from tests.support.runs import on_ranks


def compare_batch_norm(shape, first_rank_rows, affine):
    torch.manual_seed(0)
    whole = nn.BatchNorm1d(3, affine=affine).double()
    for weight in whole.parameters():
        nn.init.normal_(weight)
    shared = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    replace_sync_batch_norms(shared)
    x = torch.randn(shape, dtype=torch.float64).cumsum(0).requires_grad_()
    loss_weights = torch.randn(shape)
    rows = slice(first_rank_rows) if dist.get_rank() == 0 else slice(first_rank_rows, None)
    local_x = x[rows].detach().requires_grad_()

    expected = whole(x)
    output = shared(local_x)
    assert_close(output, expected[rows])
    assert_close(shared.state_dict(), whole.state_dict())
    (expected * loss_weights).sum().backward()
    (output * loss_weights[rows]).sum().backward()
    assert_close(local_x.grad, x.grad[rows])
    for weight, whole_weight in zip(shared.parameters(), whole.parameters(), strict=True):
        dist.all_reduce(weight.grad)
        assert_close(weight.grad, whole_weight.grad)
    assert_close(shared.eval()(x), whole.eval()(x))


def trained_under_ddp(options):
    """With accumulation, clipping, and a layer that is frozen for the first step."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    wrapped = DistributedDataParallel(network, **options)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for step, micro_batches in enumerate([1, 2, 1, 3]):
        optimizer.zero_grad()
        for remaining in reversed(range(micro_batches)):
            with wrapped.no_sync() if remaining else nullcontext():
                wrapped(torch.randn(4, 3)).square().sum().backward()
        if step == 0:
            network[0].weight.grad = None
        nn.utils.clip_grad_norm_(network.parameters(), 5.0)
        optimizer.step()
    return network.state_dict()


def compare_on_this_rank():
    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]))
    compare_batch_norm((8, 3), first_rank_rows=4, affine=True)
    compare_batch_norm((8, 3, 2), first_rank_rows=1, affine=True)
    compare_batch_norm((8, 3), first_rank_rows=0, affine=False)
    options = with_fewer_launches({}, nn.Identity())
    assert_close(trained_under_ddp(options), trained_under_ddp({}))
    dist.destroy_process_group()


@pytest.mark.slow
def test_batch_norm_and_ddps_options_change_no_result(tmp_path):
    on_ranks(2, tmp_path / "log", compare_on_this_rank)


def broadcasts_buffers(chosen, network):
    options = with_fewer_launches(chosen, network)
    return options.get("forward_sync_buffers", options.get("broadcast_buffers", True))


def test_buffers_are_broadcast_unless_they_stay_equal_anyway():
    synchronised = nn.Sequential(nn.SyncBatchNorm(2))
    assert not broadcasts_buffers({}, synchronised)
    assert broadcasts_buffers({"broadcast_buffers": True}, synchronised)
    assert broadcasts_buffers({}, nn.BatchNorm1d(2))
    synchronised.register_buffer("queue", torch.zeros(2))
    assert broadcasts_buffers({}, synchronised)


def test_the_users_own_options_hold():
    chosen = {"gradient_as_bucket_view": False, "bucket_cap_mb": 7}
    assert with_fewer_launches(chosen, nn.Identity()).items() >= chosen.items()
