"""A training run, from its settings to its results."""

import json
from dataclasses import dataclass
from pathlib import Path

from pytorch_lightning import Callback, LightningModule, Trainer

from point2vec.atomic import write_text
from point2vec.callbacks import Saver
from point2vec.configuration.settings import Settings
from point2vec.configuration.tasks import FineTuneConfig
from point2vec.datasets.scene_set import SceneSet
from point2vec.runs import assembly, resuming
from point2vec.tasks import Task
from point2vec.training import ranks
from point2vec.training.datamodule import plan_with
from point2vec.training.logging import evaluation_metrics
from point2vec.training.run_folder import job_tag
from point2vec.training.schedule import Plan


@dataclass(frozen=True)
class FitReport:
    split: str  # the one that was validated on
    last: dict[str, float]  # the last validation, if there was one
    best: dict[str, float]
    checkpoint: Path | None


class Validations(Callback):
    """Keeps the epoch, the step and the metrics of each validation."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not trainer.sanity_checking:
            position = {"epoch": trainer.current_epoch, "step": trainer.global_step}
            self.rows.append(position | evaluation_metrics(trainer.callback_metrics))


@ranks.dying_with_launcher()
def fit(settings: Settings) -> FitReport | None:
    """Train, or continue `settings.checkpoint`. Only rank 0 of a run with work to do reports."""
    resumed = settings.checkpoint
    if resumed is not None:
        resuming.check_settings(resumed, settings)
    corpus = assembly.open_data(settings)
    if isinstance(corpus.train, SceneSet):
        corpus.train.require_tiles()  # before a run's folder is made
    task, data = assembly.build_task(settings, corpus, settings.config.seed_everything)
    record, validations = resuming.RunRecord(settings), Validations()
    callbacks = [record, validations, *assembly.build_probes(task, settings.data_config)]

    with assembly.run_folder(settings, task.name, job_tag(settings.arguments)) as folder:
        saver = Saver(folder / "checkpoints", settings.config.save_every_minutes, task.best_by)
        saves = settings.config.trainer.enable_checkpointing is not False
        trainer = assembly.build_trainer(settings, folder, callbacks, saver if saves else None)

        # Whatever can be wrong with the schedule is found before any other rank starts.
        batch_size, validates = data.batch_size(trainer), corpus.held_out("val") is not None
        task.require_two_clouds(batch_size > 1)
        plan = plan_with(trainer, len(corpus.train), batch_size)
        if validates:
            size = data.config.eval_batch_size
            assembly.require_enough_batches(trainer, corpus, size, "val", plan)
        global_batch_size = batch_size * trainer.world_size * trainer.accumulate_grad_batches
        record.note_schedule(plan, len(corpus.train), global_batch_size)

        validates = validates and bool(trainer.limit_val_batches)
        record.values["validates"] = validates

        is_trained = resumed is not None and (resumed.step or 0) >= plan.total_steps
        if resumed is not None:
            resuming.check_schedule(resumed, record)
            if is_trained and (resuming.was_reported(resumed) or not validates):
                ranks.say("That run is finished. Raise --trainer.max_epochs or max_steps for more.")
                return None
            resuming.continue_log(resumed, trainer)
        assembly.save_config(settings, trainer, folder)

        if resumed is not None and is_trained:
            ranks.say("That run has finished training; validating its final weights.")
            trainer.validate(task, datamodule=data, verbose=False)
            step = resumed.step or 0
            validations.rows[-1].update(epoch=(step - 1) // plan.steps_per_epoch, step=step)
            saver.continue_from(trainer, resumed.path, step)
            saver.consider(trainer, validations.rows[-1])
        else:
            _announce(settings, plan, global_batch_size, trainer, folder)
            for stored in filter(None, (resumed, settings.pretrained)):
                stored.weights.clear()  # or they would stay in memory all run long
            trainer.fit(task, datamodule=data, ckpt_path=resumed.path if resumed else None)
        if not trainer.is_global_zero:
            return None
        report = FitReport(
            split="test" if corpus.val is None else "val",
            last=validations.rows[-1] if validations.rows else {},
            best=saver.best or best_of(validations.rows, task),
            checkpoint=saver.last if saver.last.exists() else None,
        )
        _write(report, task, folder, corpus.held_out("val"))
        return report


def best_of(rows: list[dict[str, float]], task: Task) -> dict[str, float]:
    key = task.best_by
    return max(rows, key=lambda row: row[key]) if rows and key else {}


def _announce(
    settings: Settings, plan: Plan, global_batch_size: int, trainer: Trainer, folder: Path
) -> None:
    config = settings.model_config
    if config.fix_estimated_stepping_batches is not None:
        ranks.say("model.fix_estimated_stepping_batches is not needed: the steps are computed.")
    frozen = config.frozen_epochs if isinstance(config, FineTuneConfig) else 0
    if frozen != "all" and frozen * plan.steps_per_epoch >= plan.total_steps:
        ranks.say(f"The transformer stays frozen: the run ends within {frozen} epochs.")
    if settings.optimization.optimizer is not None:
        ranks.say("--optimizer takes the place of model.optimizer's rate, decay and schedule.")
    elif settings.optimization.lr_scheduler is not None:
        ranks.say("--lr_scheduler takes the place of model.optimizer's warm-up and cosine.")
    ranks.say(
        f"{plan.total_steps:,} steps ({plan.steps_per_epoch:,} an epoch) of "
        f"{global_batch_size} clouds, on {trainer.world_size} x "
        f"{trainer.strategy.root_device.type} in {trainer.precision}. Writing to {folder}"
    )


def _write(report: FitReport, task: Task, folder: Path, validated_on: object) -> None:
    if report.last:
        results = {"validated_on": report.split, "last": report.last}
        if report.best:
            results[f"best_on_{report.split}"] = report.best
        write_text(folder / "results.json", json.dumps(results, indent=1) + "\n")
        task.write_details(folder, validated_on)
