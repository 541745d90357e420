"""Has the final weights validated, wherever in an epoch a run ends."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from point2vec.training.planning import plan_of


class FinalValidation(Callback):
    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.total_steps = plan_of(trainer).total_steps

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self.total_steps or trainer.should_stop:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
