"""torch falls back to plain launches, with only a line in its log, if it cannot capture a step."""

from pytorch_lightning import Callback, LightningModule, Trainer
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager


class RequireCudaGraphs(Callback):
    def on_train_end(self, trainer: Trainer, task: LightningModule) -> None:
        if skips := counters["inductor"]["cudagraph_skips"]:
            raise RuntimeError(f"torch declined to capture {skips} graph(s).")
        manager = get_manager(task.device.index or 0, create_if_none_exists=False)
        if manager is None or not any(manager.roots.values()):
            raise RuntimeError("No CUDA graph was recorded.")
