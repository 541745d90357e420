"""Every use of a private name of Lightning's. Each has a test that notices when the name changes.

pyproject.toml keeps to the versions on which those tests have passed.
"""

import sys
from functools import partial
from typing import Any

from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.connectors.data_connector import _request_dataloader
from pytorch_lightning.trainer.states import RunningStage
from torch.nn.parallel import DistributedDataParallel

from point2vec.train.ddp import with_fewer_launches


def training_loader(trainer: Trainer) -> object:
    """The loader of this `fit`, with the sampler that Lightning will give it on this rank."""
    loader = _request_dataloader(trainer.fit_loop._data_source)
    return trainer._data_connector._prepare_dataloader(loader, True, RunningStage.TRAINING)


def has_validation_loader(trainer: Trainer) -> bool:
    """`trainer.val_dataloaders` is None until the first validation."""
    return trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()


def checkpoint_of(trainer: Trainer) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write, optimizer state included. It reads no file."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def disable_sigterm_broadcast(trainer: Trainer) -> None:
    """Lightning's own check waits for the GPU before every batch, and ours replaces it."""
    loop: Any = trainer.fit_loop.epoch_loop
    loop._broadcast_sigterm_tensor = lambda: None


def rewrite_progress(
    checkpoint: dict[str, Any], trainer: Trainer, steps_per_epoch: int, batches_per_epoch: int
) -> None:
    """Derive the loop's counters from the optimizer step.

    Lightning's own depend on the hook in which the file was saved, and on the accumulation then.
    """
    global_step = checkpoint["global_step"]
    epoch, step = divmod(global_step, steps_per_epoch)
    batch = step * trainer.accumulate_grad_batches
    state = trainer.fit_loop.state_dict()

    begun = epoch + 1 if step else epoch
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    state["epoch_progress"].update(total=epochs, current=epochs)

    batches = state["epoch_loop.batch_progress"]
    batches["total"] = dict.fromkeys(epochs, epoch * batches_per_epoch + batch)
    batches["current"] = dict.fromkeys(epochs, batch)

    optimizer = state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
    optimizer["step"]["total"] = {"ready": global_step, "completed": global_step}
    optimizer["step"]["current"] = {"ready": step, "completed": step}
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = global_step

    saved = checkpoint["loops"]["fit_loop"]
    state["state_dict"] = saved.get("state_dict", {})  # the position of a loader that keeps one
    checkpoint["loops"]["fit_loop"] = state
    checkpoint["epoch"] = epoch


def build_ddp_on_the_steps_stream(trainer: Trainer) -> None:
    """Lightning builds DDP on a side stream, which only capturing DDP in a CUDA graph needs.

    DDP keeps the gradient accumulators that it makes there. Each backward pass would then have to
    join two streams for every parameter, and torch would warn of it.
    """
    strategy: Any = trainer.strategy
    wrap = getattr(type(strategy), "_setup_model", None)
    if wrap is DDPStrategy._setup_model:  # and not a user's own
        strategy._setup_model = partial(_wrapped_in_ddp, strategy)


def _wrapped_in_ddp(strategy: DDPStrategy, model: LightningModule) -> DistributedDataParallel:
    devices = strategy.determine_ddp_device_ids()
    options = strategy._ddp_kwargs
    if strategy.root_device.type == "cuda":
        options = with_fewer_launches(options, model)
    return DistributedDataParallel(model, device_ids=devices, **options)


def log_hyperparameters(module: LightningModule | LightningDataModule) -> None:
    """Have a Trainer log its `hparams_initial`, without the rest of `save_hyperparameters`."""
    module._log_hyperparams = True


def ignore_stored_hyperparameters(task: type) -> None:
    """Keep any LightningCLI from parsing a checkpoint's `hyper_parameters` for a `task`.

    It would import every class that they name. Our tasks store none, so a file that has some was
    edited. LightningCLI has no switch for this, and stays as it is for all other models.
    """
    parse_ckpt_path = LightningCLI._parse_ckpt_path

    def unless_ours(cli: LightningCLI) -> None:
        model = _model_class(cli)
        if not (isinstance(model, type) and issubclass(model, task)):
            parse_ckpt_path(cli)

    LightningCLI._parse_ckpt_path = unless_ours  # type: ignore[method-assign, assignment]


def _model_class(cli: LightningCLI) -> object:
    if not cli.subclass_mode_model:
        return cli.model_class
    path = cli.config.get(f"{cli.config.get('subcommand')}.model.class_path", "")
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), name, None)  # parsing has imported it
