"""A training run: putting it together from its settings, running it, and resuming it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, seed_everything
from pytorch_lightning import Trainer as StockTrainer
from pytorch_lightning.plugins.environments import SLURMEnvironment

from point2vec.data.config import DataConfig
from point2vec.data.corpus import Corpus
from point2vec.data.downloads import how_to_get
from point2vec.model.loading import Stored
from point2vec.model.manifest import RUN_KEY
from point2vec.train import ranks
from point2vec.train.callbacks import (
    ExactResume,
    LinearProbes,
    RunProgress,
    StopOnSignal,
    Validations,
)
from point2vec.train.config import Settings
from point2vec.train.config_files import write_config
from point2vec.train.config_layers import recipe
from point2vec.train.config_schema import REGISTRIES, STOCK_CLASSES, FineTuneConfig, Flat
from point2vec.train.datamodule import DataModule, open_corpus
from point2vec.train.logging import CsvLog, continuing_wandb, wandb_id
from point2vec.train.ranks import job_tag
from point2vec.train.saver import AtomicCheckpointIO, Saver
from point2vec.train.schedule import Plan, plan_for
from point2vec.train.tasks import TASKS
from point2vec.train.tasks.base import Task
from point2vec.train.trainer import Trainer
from point2vec.utils.cpu import keep_freed_memory
from point2vec.utils.errors import require, warn
from point2vec.utils.files import new_run_folder, write_json

# Putting a run together. Evaluations and few-shot folds use these too.

_HARDWARE = {"accelerator": "auto", "devices": "auto", "num_nodes": 1, "precision": None}
# Resuming. A change of a setting is obeyed and shown, or refused.

# Each of these decides which clouds a step sees.
_FIXED = {
    "global_batch_size": "Leave --data.batch_size and --data.global_batch_size out.",
    "training_clouds": "Use the same data.",
    "steps_per_epoch": "Keep trainer.limit_train_batches, or scale it with the accumulation.",
}
_FIXED_KEYS = (
    *("model.objective.name", "model.pretrained_ckpt_path", "model.lora.alpha"),
    *("model.optimizer.name", "data.voxel_size", "data.labels_per_class", "data.label_fraction"),
)
_ABOUT_BATCHES = ("data.batch_size", "data.global_batch_size")


@dataclass(frozen=True)
class FitReport:
    split: str  # the one that was validated on
    last: dict[str, float]  # the last validation, if there was one
    best: dict[str, float]
    checkpoint: Path | None


@ranks.dying_with_launcher()
def fit(settings: Settings) -> FitReport | None:
    """Train, or continue `settings.checkpoint`. Only rank 0 of a run with work to do reports."""
    resumed = settings.checkpoint
    if resumed is not None:
        _check_settings(resumed, settings)
    corpus = open_data(settings)
    task, data = build_task(settings, corpus, settings.config.seed_everything)
    record, validations = RunRecord(settings), Validations()
    callbacks = [record, validations, *build_probes(task, settings.data_config)]

    with run_folder(settings, task.name, job_tag(settings.arguments)) as folder:
        saver = Saver(folder / "checkpoints", settings.config.save_every_minutes, task.best_by)
        saves = settings.config.trainer.enable_checkpointing is not False
        trainer = build_trainer(settings, folder, callbacks, saver if saves else None)

        # Whatever can be wrong with the schedule is found before any other rank starts.
        batch_size, validates = data.batch_size(trainer), corpus.held_out("val") is not None
        task.require_two_clouds(batch_size > 1)
        plan = plan_for(trainer, data.batches_per_epoch(trainer))
        if validates:
            require_enough_batches(trainer, data, "val", plan)
        global_batch_size = batch_size * trainer.world_size * trainer.accumulate_grad_batches
        record.note_schedule(plan, len(corpus.train), global_batch_size)

        validates = validates and bool(trainer.limit_val_batches)
        record.values["validates"] = validates

        is_trained = resumed is not None and (resumed.step or 0) >= plan.total_steps
        if resumed is not None:
            _check_schedule(resumed, record)
            if is_trained and (_was_reported(resumed) or not validates):
                ranks.say("That run is finished. Raise --trainer.max_epochs or max_steps for more.")
                return None
            _continue_log(resumed, trainer)
        save_config(settings, trainer, folder)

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
            best=saver.best or validations.best(task.best_by),
            checkpoint=saver.last if saver.last.exists() else None,
        )
        _write(report, task, folder, corpus.held_out("val"))
        return report


def _announce(
    settings: Settings, plan: Plan, global_batch_size: int, trainer: Trainer, folder: Path
) -> None:
    config = settings.model_config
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
        write_json(folder / "results.json", results)
        task.write_details(folder, validated_on)


def open_data(settings: Settings) -> Corpus[Any]:
    corpus = open_corpus(
        settings.data_config, settings.preprocessing, settings.config.seed_everything
    )
    ranks.say(f"{settings.data_config.data_dir} is {corpus.summary()}")
    return corpus


def build_task(settings: Settings, corpus: Corpus[Any], seed: int) -> tuple[Task, DataModule]:
    seed_everything(seed, verbose=False)
    labels = corpus.class_names, corpus.parts
    task = TASKS[settings.task].from_settings(settings, corpus.preprocessing, *labels)
    return task, DataModule.of_corpus(corpus, settings.data_config, seed)


def build_probes(task: Task, data: DataConfig) -> list[Callback]:
    require(task.name == "pretrain" or not data.probes, "data.probes is for pretraining only.")
    folders = []
    for data_dir in data.probes:
        other = DataConfig(
            data_dir, eval_batch_size=data.eval_batch_size, skip_bad_files=data.skip_bad_files
        )
        if other.exists:
            folders.append(
                replace(data, label_fraction=None) if data_dir == data.data_dir else other
            )
        else:
            advice = how_to_get(other.root)
            warn(f"The probe on {data_dir} is skipped: there is no such folder.{advice}")
    if not folders:
        return []
    probes = LinearProbes(*folders)
    probes.open(task)  # now, so that a bad folder stops the run before other ranks start
    return [probes]


@contextmanager
def run_folder(settings: Settings, name: str, tag: str = "") -> Iterator[Path]:
    """The folder that the run writes to. One that stays empty is removed again."""
    root, requeued = (
        Path(settings.config.trainer.default_root_dir or "runs"),
        settings.sources.requeued,
    )
    if not ranks.is_main_process() and not requeued:
        yield root / "unused"
        return
    if requeued and settings.checkpoint is not None:
        folder = settings.checkpoint.path.parent.parent
    else:
        folder = new_run_folder(root, name, tag)
    resumed = settings.checkpoint.run if settings.checkpoint and name == settings.task else None
    try:
        with continuing_wandb(folder, resumed):
            yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def build_trainer(
    settings: Settings,
    folder: Path,
    callbacks: Sequence[Callback] = (),
    saver: Saver | None = None,
    **overrides: Any,
) -> Trainer:
    keep_freed_memory()
    arguments = settings.trainer_arguments() | overrides
    stopper = StopOnSignal()
    stopper.resume_command = _resume_command(settings)
    ours = [ExactResume(), stopper, *callbacks, *filter(None, [saver])]
    if arguments["enable_progress_bar"] is not False:
        ours.append(RunProgress())
    plugins: list[Any] = [AtomicCheckpointIO()]
    if SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ:
        plugins.append(SLURMEnvironment(auto_requeue=False))  # StopOnSignal requeues
    arguments.update(
        # Not the shared root, from which Lightning would resume any other SLURM job's file.
        default_root_dir=folder,
        enable_checkpointing=saver is not None,
        callbacks=[*ours, *_as_list(arguments["callbacks"])],
        plugins=[*plugins, *_as_list(arguments["plugins"])],
        logger=arguments["logger"] is not False
        and [CsvLog(folder), *_as_list(arguments["logger"])],
    )
    return Trainer(**arguments)


def _resume_command(settings: Settings) -> list[str]:
    """A checkpoint neither chooses the hardware nor names the user's own classes by itself."""
    command = ["point2vec", "fit"]
    for key, default in _HARDWARE.items():
        value = settings.config.trainer[key]
        command += [] if value == default else [f"--trainer.{key}", str(value)]
    for registry in REGISTRIES.values():
        name = settings.config.get(registry.key, registry.default)
        command += [] if name in registry.built_in else [f"--{registry.key}", name]
    return [*command, "--ckpt_path"]


def require_enough_batches(
    trainer: Trainer, data: DataModule, stage: str, plan: Plan | None = None
) -> None:
    """Lightning would find these out later, and with a traceback."""
    limit = trainer.limit_test_batches if stage == "test" else trainer.limit_val_batches
    if not limit:
        return
    batches = len(data.loader_of(trainer, stage))
    require(
        limit * batches >= 1,
        f"trainer.limit_{stage}_batches {limit} leaves none of the {batches} batch(es).",
    )
    if plan is not None and trainer.check_val_every_n_epoch is not None:
        require(
            trainer.val_check_interval <= plan.batches_per_epoch,
            f"trainer.val_check_interval exceeds an epoch's {plan.batches_per_epoch} batches. "
            "To count across epochs, add --trainer.check_val_every_n_epoch null.",
        )


def save_config(settings: Settings, trainer: Trainer, folder: Path) -> None:
    if ranks.is_main_process():
        for logger in trainer.loggers:
            logger.log_hyperparams(recipe(settings.flat()))
        # Without ckpt_path, so that `fit -c config.yaml` repeats the run from its start.
        write_config(folder / "config.yaml", settings.nested() | {"ckpt_path": None})


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


class RunRecord(Callback):
    """Puts into each checkpoint all that `fit --ckpt_path` needs to continue without a config."""

    def __init__(self, settings: Settings) -> None:
        earlier = (settings.checkpoint and settings.checkpoint.run) or {}
        self.values: Flat = {
            "settings": recipe(settings.flat()),
            "from_files": earlier.get("from_files", {}) | recipe(settings.sources.from_files),
            "wandb_id": earlier.get("wandb_id"),
        }

    def note_schedule(self, plan: Plan, clouds: int, global_batch_size: int) -> None:
        self.values.update(
            training_clouds=clouds,
            global_batch_size=global_batch_size,
            steps_per_epoch=plan.steps_per_epoch,
            total_steps=plan.total_steps,
        )

    def on_save_checkpoint(
        self, trainer: StockTrainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.values["wandb_id"] = wandb_id(trainer) or self.values["wandb_id"]
        checkpoint[RUN_KEY] = json.dumps(self.values, default=str)


def _check_settings(stored: Stored, settings: Settings) -> None:
    require(
        stored.resumable,
        f"{stored.path}: holds weights, but no training state of `point2vec fit` to resume. "
        "To start from its encoder, pass it as --model.pretrained_ckpt_path.",
    )
    then, now = stored.settings | settings.sources.remembered, settings.flat()
    fixed = {key: (then.get(key), now.get(key)) for key in _FIXED_KEYS}
    for key in STOCK_CLASSES:
        fixed[key] = then.get(key), now.get(key)
        if not now.get("lr_scheduler"):  # a scheduler's state holds the rates, and would win
            fixed[key] = _class_path(then.get(key)), _class_path(now.get(key))
    if now.get("lr_scheduler"):
        fixed |= {k: (then.get(k), v) for k, v in now.items() if k.startswith("model.optimizer.")}
    for key, (before, after) in fixed.items():
        require(
            before == after,
            f"{stored.path}: its run has {key} {before}, which cannot change on resuming.",
        )


def _class_path(choice: Any) -> object:
    return choice.get("class_path") if isinstance(choice, dict) else choice


def _check_schedule(stored: Stored, record: RunRecord) -> None:
    run, now = stored.run or {}, record.values["settings"]
    fixed = dict(_FIXED)
    if "OneCycleLR" in str(_class_path(now.get("lr_scheduler"))):
        fixed["total_steps"] = "Its cycle cannot be laid out anew."
    for name, remedy in fixed.items():
        require(
            run[name] == record.values[name],
            f"{stored.path}: its run has {name} {run[name]}, and this one would have "
            f"{record.values[name]}. {remedy}",
        )
    changes = [
        f"{key} {stored.settings[key]} -> {value}"
        for key, value in now.items()
        if stored.settings.get(key, value) != value and key not in _ABOUT_BATCHES
    ]
    ranks.say(
        f"Resuming {stored.path} at step {stored.step}"
        + (f", with {', '.join(changes)}" if changes else "")
    )


def _was_reported(stored: Stored) -> bool:
    """False for a run that was stopped during its final validation."""
    return (_folder(stored) / "results.json").exists()


def _continue_log(stored: Stored, trainer: Trainer) -> None:
    if trainer.is_global_zero and isinstance(trainer.logger, CsvLog):
        trainer.logger.continue_from(_folder(stored) / "metrics.csv", stored.step or 0)


def _folder(stored: Stored) -> Path:
    return stored.path.parent.parent
