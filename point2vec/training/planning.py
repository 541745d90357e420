"""The one place where a trainer's settings and its loader's length become a plan.

It is arithmetic on this rank alone. `trainer.estimated_stepping_batches` would run collectives, and
start the loader before a resumed run's state is restored.
"""

from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import Trainer

from point2vec.errors import require
from point2vec.training.lightning_private import training_loader
from point2vec.training.schedule import Plan, plan_run


def plan_of(trainer: Trainer) -> Plan:
    """The plan of the `fit` that is under way."""
    batches = sized_len(training_loader(trainer))
    return plan_for(trainer, _assumed_length(trainer) if batches is None else batches)


def plan_for(trainer: Trainer, batches: int) -> Plan:
    return plan_run(
        batches,
        trainer.accumulate_grad_batches,
        trainer.limit_train_batches,
        trainer.max_epochs,
        trainer.max_steps,
    )


def _assumed_length(trainer: Trainer) -> int:
    """A stream without a length is one long epoch, unless the trainer cuts it up."""
    if isinstance(trainer.limit_train_batches, int):
        return trainer.limit_train_batches
    require(
        trainer.max_steps != -1,
        "The training loader has no length, so the schedule needs Trainer(max_steps=...) or a "
        "whole number as limit_train_batches.",
    )
    return trainer.max_steps * trainer.accumulate_grad_batches
