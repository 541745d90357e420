"""The only uses of Lightning's private names. The training tests cover each of them."""

from functools import partial
from typing import Any

from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.connectors.data_connector import _request_dataloader
from pytorch_lightning.trainer.states import RunningStage
from pytorch_lightning.utilities import CombinedLoader
from torch.nn.parallel import DistributedDataParallel

from point2vec.errors import require
from point2vec.training.schedule import Plan


def training_loader(trainer: Trainer) -> object:
    """The loader of this `fit`, with the sampler that Lightning will give it on this rank."""
    loader = _request_dataloader(trainer.fit_loop._data_source)
    require(
        not isinstance(loader, CombinedLoader | dict | list | tuple),
        "A task trains on one DataLoader, with collate_fn=point2vec.collate, or on a "
        "point2vec.DataModule.",
    )
    return trainer._data_connector._prepare_dataloader(loader, True, RunningStage.TRAINING)


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    return getattr(trainer, "datamodule", None)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return getattr(trainer, "callbacks", [])


def logging_interval(trainer: Trainer) -> int:
    return getattr(trainer, "log_every_n_steps", 0)


def checkpoint_of(trainer: Trainer) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write, optimizer state included. It reads no file."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def rewrite_progress(checkpoint: dict[str, Any], trainer: Trainer, plan: Plan) -> None:
    """Derive the loop's counters from the optimizer step.

    Lightning's own depend on the hook in which the file was saved, and on the accumulation then.
    """
    epoch, step = divmod(checkpoint["global_step"], plan.steps_per_epoch)
    batch = step * trainer.accumulate_grad_batches
    state = trainer.fit_loop.state_dict()
    begun = epoch + (step > 0)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    state["epoch_progress"].update(total=epochs, current=epochs)
    state["epoch_loop.batch_progress"].update(
        total=dict.fromkeys(epochs, epoch * plan.batches_per_epoch + batch),
        current=dict.fromkeys(epochs, batch),
    )
    state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"].update(
        total=dict.fromkeys(("ready", "completed"), checkpoint["global_step"]),
        current=dict.fromkeys(("ready", "completed"), step),
    )
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]
    checkpoint["loops"]["fit_loop"], checkpoint["epoch"] = state, epoch


def disable_sigterm_broadcast(trainer: Trainer) -> None:
    """Lightning's own check waits for the GPU before every batch, and ours replaces it."""
    loop: Any = trainer.fit_loop.epoch_loop
    loop._broadcast_sigterm_tensor = lambda: None


def build_ddp_on_the_steps_stream(trainer: Trainer) -> None:
    """Lightning builds DDP on a side stream, which only capturing DDP in a CUDA graph needs.

    DDP keeps the gradient accumulators that it makes there. Each backward pass would then have to
    join two streams for every parameter, and torch would warn of it.
    """
    strategy: Any = trainer.strategy
    if getattr(type(strategy), "_setup_model", None) is DDPStrategy._setup_model:  # not a user's
        strategy._setup_model = partial(_wrapped_in_ddp, strategy)


def _wrapped_in_ddp(strategy: DDPStrategy, model: LightningModule) -> DistributedDataParallel:
    devices = strategy.determine_ddp_device_ids()
    return DistributedDataParallel(model, device_ids=devices, **strategy._ddp_kwargs)
