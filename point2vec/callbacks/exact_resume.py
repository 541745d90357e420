"""Makes a resumed run end with the same bits as one that was never stopped."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from point2vec.errors import UserError
from point2vec.training.datamodule import DataModule
from point2vec.training.lightning_private import datamodule_of, rewrite_progress
from point2vec.training.planning import plan_of
from point2vec.training.seeding import seed_from


class ExactResume(Callback):
    """Derives each batch's random draws, and a resumed run's position, from the step.

    There is then no random state to save. It needs a `point2vec.DataModule`, whose order follows
    from the step too, and takes its seed from there.
    """

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        data = datamodule_of(trainer)
        if not isinstance(data, DataModule):
            raise UserError(
                "ExactResume needs datamodule=point2vec.DataModule(...), since a DataLoader cannot "
                "continue in the middle of an epoch."
            )
        self._seed = data.seed

    def on_train_batch_start(
        self, trainer: Trainer, task: LightningModule, batch: object, batch_idx: int
    ) -> None:
        in_step = batch_idx % trainer.accumulate_grad_batches
        seed_from(self._seed, trainer.global_rank, trainer.global_step, in_step)

    def on_load_checkpoint(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            rewrite_progress(checkpoint, trainer, plan_of(trainer))
