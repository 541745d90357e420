"""What replaying a step as CUDA graphs asks of it, as far as a machine without a GPU can tell."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.utils._pytree import tree_leaves

from point2vec.train import compiling
from tests.support.tasks import task_and_batch


@pytest.mark.slow
@pytest.mark.parametrize("config", ["pretrain", "pretrain_small"])
@pytest.mark.filterwarnings("ignore:aten..broadcast_tensors")  # a gap of the meta device
def test_torchs_own_rules_allow_both_passes_to_be_captured(config):
    """Capture fails on a wait for the device, a shape that depends on data, or a CPU tensor."""
    task, batch = task_and_batch(config, "--model.encoder.depth", 2)
    graphs = []
    keep = lambda graph, _: graphs.append(graph) or make_boxed_func(graph)  # noqa: E731
    backend = aot_autograd(fw_compiler=keep)
    torch.compiler.reset()
    task.training_forward = torch.compile(type(task).forward, fullgraph=True, backend=backend)
    task.to("meta").compute_losses(batch.to("meta"))["train_loss"].backward()
    assert len(graphs) == 2
    for graph in graphs:
        assert get_first_incompatible_cudagraph_node(graph) is None
        values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
        assert {x.device.type for x in values if isinstance(x, torch.Tensor)} == {"meta"}


def test_outputs_and_accumulated_gradients_survive_a_replay():
    layer, output, gradient = torch.nn.Linear(1, 1, bias=False), torch.zeros(1), torch.zeros(1, 1)

    def replay(_, value):
        """As a CUDA graph does, it writes to the same memory every time."""
        gradient.fill_(value)
        return {"loss": output.fill_(value)}

    step = compiling._replayable(replay)
    first = step(layer, 1.0)
    layer.weight.grad = gradient
    second = step(layer, 2.0)
    assert (first["loss"].item(), layer.weight.grad.item(), second["loss"].item()) == (1, 1, 2)
