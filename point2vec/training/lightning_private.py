"""The only uses of Lightning's private state. The resume and signal tests cover both."""

from typing import Any

from pytorch_lightning import Trainer

from point2vec.training.schedule import Plan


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
