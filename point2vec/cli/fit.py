"""Pretrain or fine-tune."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningDataModule, Trainer

from point2vec.cli.lightning_cli import CLI
from point2vec.cli.run_record import RunRecord
from point2vec.model.loading import ModelFile
from point2vec.train import ranks
from point2vec.train.callbacks import Validations
from point2vec.train.config_keys import STOCK_CLASSES
from point2vec.train.datamodule import DataModule
from point2vec.train.loggers import CsvLog
from point2vec.train.logging import describe
from point2vec.train.saver import Saver
from point2vec.train.settings import Settings
from point2vec.train.tasks import Task
from point2vec.utils.errors import require, warn
from point2vec.utils.files import write_json
from point2vec.utils.settings import Flat, is_under


def run_fit(arguments: list[str]) -> None:
    require(arguments, "Nothing to fit: give a config, as in `point2vec fit -c demo`.")
    cli = CLI("fit", arguments, __doc__)
    with ranks.dying_with_launcher():
        fit(cli)


def fit(cli: CLI) -> None:
    """Train, or continue the run of --ckpt_path."""
    settings = cli.settings
    resumed = settings.checkpoint
    seed = cli.config.seed_everything
    record = RunRecord(settings)

    data = cli.instantiate_data()
    cli.open_data(data)
    task = cli.instantiate_task(data, seed, "fit")
    best_by = task.best_by
    if isinstance(data, DataModule):
        ranks.say(f"{data.config.data_dir or 'The data'} is {data.splits.summary()}")
        data.splits.train.check_for_training(data.splits.class_names)
        if best_by is not None and not data.splits.may_choose_on_held_out:
            best_by = "step"  # never choose on the test split: keep the latest

    validations = Validations()
    probes = cli.instantiate_probes(task)
    with cli.run_folder(task.name, ranks.job_tag(cli.arguments)) as folder:
        saver = Saver(folder / "checkpoints", cli.config.save_every_minutes, best_by)
        callbacks = [record, Announce(settings, record, folder), validations, *probes]
        if cli.config.trainer.enable_checkpointing is not False:
            callbacks.append(saver)
        trainer = cli.instantiate_trainer(folder, callbacks, seed)
        if isinstance(data, DataModule) and data.makes_loader("train"):
            record.plan_ahead(trainer, task, data)

        has_finished_training = record.has_finished_training()
        if resumed is not None:
            if has_finished_training and not _lacks_results(resumed, record):
                ranks.say("That run is finished. Raise --trainer.max_epochs or max_steps for more.")
                return
            if trainer.is_global_zero and isinstance(trainer.logger, CsvLog):
                trainer.logger.continue_from(_run_of(resumed) / "metrics.csv", resumed.step)
        cli.save_config(trainer, folder)

        if resumed is not None and has_finished_training:
            ranks.say("That run has finished training; validating its final weights.")
            trainer.validate(task, datamodule=data, verbose=False)
            steps_per_epoch = record.fact("steps_per_epoch") or resumed.step
            validations.rows[-1].update(epoch=(resumed.step - 1) // steps_per_epoch)
            validations.rows[-1].update(step=resumed.step)
            saver.continue_from(trainer, resumed.path, resumed.step)
            saver.consider(trainer, validations.rows[-1])
        else:
            for model_file in (resumed, settings.pretrained):
                if model_file is not None:
                    model_file.weights.clear()  # or they would stay in memory all run long
            trainer.fit(task, datamodule=data, ckpt_path=resumed.path if resumed else None)

        if trainer.is_global_zero and validations.rows:
            best = {} if best_by == "step" else saver.best or validations.best(best_by)
            _report(task, data, validations.rows[-1], best, folder)
        if trainer.is_global_zero and saver.last.exists():
            print(f"Checkpoint: {saver.last}")


def _run_of(checkpoint: ModelFile) -> Path:
    return checkpoint.path.parent.parent


def _lacks_results(resumed: ModelFile, record: RunRecord) -> bool:
    """As does a run that was stopped during its final validation."""
    return record.fact("validates") and not (_run_of(resumed) / "results.json").exists()


class Announce(Callback):
    """Says what the run will do, once its length is known."""

    def __init__(self, settings: Settings, record: RunRecord, folder: Path) -> None:
        self._settings = settings
        self._record = record
        self._folder = folder

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        plan = task.plan
        frozen = getattr(task.config, "frozen_epochs", 0)
        if frozen != "all" and frozen * plan.steps_per_epoch >= plan.total_steps:
            ranks.say(f"The transformer stays frozen: the run ends within {frozen} epochs.")
        stock_classes = self._settings.stock_classes()
        if not task.uses_optimizer_settings:
            self._refuse_optimizer_flags(task)
        elif stock_classes["optimizer"] is not None:
            ranks.say("--optimizer takes the place of model.optimizer's rate, decay and schedule.")
        elif stock_classes["lr_scheduler"] is not None:
            ranks.say("--lr_scheduler takes the place of model.optimizer's warm-up and cosine.")

        rate = self._settings.model_config.optimizer.lr
        if task.uses_optimizer_settings and task.config.optimizer.lr != rate:
            warn(
                f"model.optimizer.lr {rate:g} has no effect: the task sets `self.lr` to {task.lr}."
            )

        batch_size = self._record.fact("global_batch_size")
        if batch_size is None and self._settings.checkpoint is not None:
            ranks.say("Your loader starts from its beginning, unless it restores its own state.")
        length = f"{plan.total_steps:,} steps"
        length += " of a stream" if plan.is_stream else f" ({plan.steps_per_epoch:,} an epoch)"
        if batch_size is not None:
            length += f" of {batch_size} clouds"
        hardware = f"{trainer.world_size} x {trainer.strategy.root_device.type}"
        ranks.say(f"{length}, on {hardware} in {trainer.precision}. Writing to {self._folder}")

    def _refuse_optimizer_flags(self, task: Task[Any]) -> None:
        groups = ("model.optimizer", *STOCK_CLASSES)
        flags = [key for key in self._settings.layers.flag_keys if is_under(key, groups)]
        require(
            not flags,
            f"{', '.join(flags)} would have no effect: {type(task).__name__} has its own "
            "configure_optimizers.",
        )


def _report(
    task: Task[Any], data: LightningDataModule, last: Flat, best: Flat, folder: Path
) -> None:
    split = "val"
    digest = evaluated = None
    clouds = len(task.results)  # for the intervals, which a benchmark goes without
    if isinstance(data, DataModule) and data.makes_loader("val"):
        splits = data.splits
        split = "test" if splits.val is None else "val"
        digest = splits.digest
        evaluated = splits.held_out("val")
        clouds = 0 if splits.is_benchmark else clouds

    results = {"validated_on": split, "last": last, "data": digest}
    if best:
        results[f"best_on_{split}"] = best
    write_json(folder / "results.json", results)
    if not task.results:  # only the probes were scored, or the task validates in its own way
        print(f"At the end: {describe(last)}")
        return
    task.write_details(folder, evaluated)
    print(f"Last epoch, on {split}: {describe(last, clouds)}")
    if best:
        print(f"Best on {split}: {describe(best, clouds)}")
