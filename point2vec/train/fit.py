"""A run: putting it together from its settings, training it, and resuming it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, seed_everything
from pytorch_lightning.plugins.environments import SLURMEnvironment

from point2vec.data.config import DataConfig, as_in_model
from point2vec.data.corpus import Splits
from point2vec.data.downloads import how_to_get
from point2vec.model.loading import ModelFile
from point2vec.model.manifest import RUN_KEY
from point2vec.scenes.task import SegmentScenes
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
from point2vec.train.config_schema import REGISTRIES, STOCK_CLASSES, Flat
from point2vec.train.datamodule import DataModule, open_splits
from point2vec.train.logging import CsvLog, continuing_wandb, describe, wandb_id
from point2vec.train.saver import AtomicCheckpointIO, Saver
from point2vec.train.schedule import Plan, plan_for
from point2vec.train.tasks import Classify, Pretrain, Regress, Segment
from point2vec.train.tasks.base import Task
from point2vec.train.trainer import Trainer
from point2vec.utils.cpu import keep_freed_memory
from point2vec.utils.errors import require, warn
from point2vec.utils.files import write_json
from point2vec.utils.runs import new_run_folder
from point2vec.utils.settings import nest

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Pretrain, Classify, Regress, Segment, SegmentScenes)
}
_HARDWARE = {"accelerator": "auto", "devices": "auto", "num_nodes": 1, "precision": None}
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


@ranks.dying_with_launcher()
def fit(settings: Settings) -> None:
    """Train, or continue `settings.checkpoint`."""
    resumed = settings.checkpoint
    if resumed is not None:
        _check_settings(resumed, settings)
    task, data = build_task(settings, open_data(settings), settings.config.seed_everything)
    ranks.say(f"{data.config.data_dir} is {data.corpus.summary()}")
    data.corpus.train.check_for_training(data.corpus.class_names)
    # Where nothing may be chosen, best.ckpt is that of the latest validation.
    best_by = task.best_by if data.corpus.may_choose_on_held_out else task.best_by and "step"
    record, validations = RunRecord(settings), Validations()
    callbacks = [record, validations, *build_probes(task, data.config)]

    with run_folder(settings, task.name, ranks.job_tag(settings.arguments)) as folder:
        saver = Saver(folder / "checkpoints", settings.config.save_every_minutes, best_by)
        saves = settings.config.trainer.enable_checkpointing is not False
        trainer = build_trainer(settings, folder, [*callbacks, saver] if saves else callbacks)
        plan = record.check_plan(trainer, task, data)
        is_trained = resumed is not None and resumed.step >= plan.total_steps
        if resumed is not None:
            _check_schedule(resumed, record.values)
            # A run that was stopped during its final validation has no results yet.
            earlier = resumed.path.parent.parent
            lacks_results = record.values["validates"] and not (earlier / "results.json").exists()
            if is_trained and not lacks_results:
                ranks.say("That run is finished. Raise --trainer.max_epochs or max_steps for more.")
                return
            if trainer.is_global_zero and isinstance(trainer.logger, CsvLog):
                trainer.logger.continue_from(earlier / "metrics.csv", resumed.step)
        save_config(settings, trainer, folder)

        if resumed is not None and is_trained:
            ranks.say("That run has finished training; validating its final weights.")
            trainer.validate(task, datamodule=data, verbose=False)
            epoch = (resumed.step - 1) // plan.steps_per_epoch
            validations.rows[-1].update(epoch=epoch, step=resumed.step)
            saver.continue_from(trainer, resumed.path, resumed.step)
            saver.consider(trainer, validations.rows[-1])
        else:
            _announce(settings, record.values, trainer, folder)
            for stored in filter(None, (resumed, settings.pretrained)):
                stored.weights.clear()  # or they would stay in memory all run long
            trainer.fit(task, datamodule=data, ckpt_path=resumed.path if resumed else None)
        if trainer.is_global_zero and validations.rows:
            best = {} if best_by == "step" else saver.best or validations.best(best_by)
            _report(task, data.corpus, validations.rows[-1], best, folder)
        if trainer.is_global_zero and saver.last.exists():
            print(f"Checkpoint: {saver.last}")


def _announce(settings: Settings, run: Flat, trainer: Trainer, folder: Path) -> None:
    frozen = getattr(settings.model_config, "frozen_epochs", 0)
    if frozen != "all" and frozen * run["steps_per_epoch"] >= run["total_steps"]:
        ranks.say(f"The transformer stays frozen: the run ends within {frozen} epochs.")
    if settings.optimization.optimizer is not None:
        ranks.say("--optimizer takes the place of model.optimizer's rate, decay and schedule.")
    elif settings.optimization.lr_scheduler is not None:
        ranks.say("--lr_scheduler takes the place of model.optimizer's warm-up and cosine.")
    ranks.say(
        f"{run['total_steps']:,} steps ({run['steps_per_epoch']:,} an epoch) of "
        f"{run['global_batch_size']} clouds, on {trainer.world_size} x "
        f"{trainer.strategy.root_device.type} in {trainer.precision}. Writing to {folder}"
    )


def _report(task: Task, corpus: Splits[Any], last: Flat, best: Flat, folder: Path) -> None:
    split = "test" if corpus.val is None else "val"
    results = {"validated_on": split, "last": last, "data": corpus.digest}
    results |= {f"best_on_{split}": best} if best else {}
    write_json(folder / "results.json", results)
    task.write_details(folder, corpus.held_out("val"))
    count = 0 if corpus.is_benchmark else len(task.results)
    print(f"Last epoch, on {split}: {describe(last, count)}")
    if best:
        print(f"Best on {split}: {describe(best, count)}")


# Putting a run together. Evaluations and few-shot folds use these too.


def open_data(settings: Settings) -> Splits[Any]:
    config, stored = settings.data_config, settings.checkpoint
    seed = settings.config.seed_everything
    if stored is not None:
        classes = as_in_model(config.class_codes, stored.manifest.scene_classes)
        config = replace(config, classes=classes)
    return open_splits(config, settings.preprocessing, seed, is_new=stored is None)


def build_task(
    settings: Settings, corpus: Splits[Any], seed: int, trains: bool = True
) -> tuple[Task, DataModule]:
    seed_everything(seed, verbose=False)
    labels = corpus.class_names, corpus.parts
    task = TASKS[settings.task].from_settings(settings, corpus.preprocessing, *labels)
    data = DataModule.of_corpus(corpus, settings.data_config, seed)
    data.serve(task, trains)
    return task, data


def build_probes(task: Task, data: DataConfig) -> list[Callback]:
    require(task.name == "pretrain" or not data.probes, "data.probes is for pretraining only.")
    alike = DataConfig(eval_batch_size=data.eval_batch_size, skip_bad_files=data.skip_bad_files)
    folders = []
    for name in data.probes:
        config = data if name == data.data_dir else replace(alike, data_dir=name)
        if config.exists:
            folders.append(replace(config, label_fraction=None))
        else:
            remedy = how_to_get(config.root)
            warn(f"The probe on {name} is skipped: there is no such folder.{remedy}")
    if not folders:
        return []
    probes = LinearProbes(*folders)
    probes.open(task)  # now, so that a bad folder stops the run before other ranks start
    return [probes]


@contextmanager
def run_folder(settings: Settings, name: str, tag: str = "") -> Iterator[Path]:
    """The folder that the run writes to. One that stays empty is removed again.

    Only rank 0 writes, so the other ranks need not agree on its name.
    """
    root, stored = Path(settings.config.trainer.default_root_dir or "runs"), settings.checkpoint
    if stored is not None and settings.sources.requeued:
        folder = stored.path.parent.parent
    elif ranks.is_main_process():
        folder = new_run_folder(root, name, tag)
    else:
        yield root / "unused"
        return
    try:
        with continuing_wandb(folder, stored.run if stored and name == settings.task else None):
            yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def build_trainer(
    settings: Settings, folder: Path, callbacks: Sequence[Callback], **overrides: Any
) -> Trainer:
    keep_freed_memory()
    arguments = settings.trainer_arguments() | overrides
    stopper = StopOnSignal()
    stopper.resume_command = _resume_command(settings)
    ours = [ExactResume(), stopper, *callbacks]
    if arguments["enable_progress_bar"] is not False:
        ours.append(RunProgress())
    plugins: list[Any] = [AtomicCheckpointIO()]
    if SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ:
        plugins.append(SLURMEnvironment(auto_requeue=False))  # StopOnSignal requeues
    logger = arguments["logger"]
    arguments.update(
        # Not the shared root, from which Lightning would resume any other SLURM job's file.
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(callback, Saver) for callback in callbacks),
        callbacks=[*ours, *_as_list(arguments["callbacks"])],
        plugins=[*plugins, *_as_list(arguments["plugins"])],
        logger=logger is not False and [CsvLog(folder), *_as_list(logger)],
    )
    return Trainer(**arguments)


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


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


def require_enough_batches(trainer: Trainer, data: DataModule, stage: str) -> None:
    """Lightning would find this out later, and with a traceback."""
    if limit := getattr(trainer, f"limit_{stage}_batches"):
        batches = len(data.loader_of(trainer, stage))
        require(
            limit * batches >= 1,
            f"trainer.limit_{stage}_batches {limit} leaves none of the {batches} batch(es).",
        )


def save_config(settings: Settings, trainer: Trainer, folder: Path) -> None:
    if ranks.is_main_process():
        for logger in trainer.loggers:
            logger.log_hyperparams(recipe(settings.flat))
        # Without ckpt_path, so that `fit -c config.yaml` repeats the run from its start.
        write_config(folder / "config.yaml", nest(settings.flat) | {"ckpt_path": None})


# Resuming. A change of a setting is obeyed and shown, or refused.


class RunRecord(Callback):
    """Puts into each checkpoint all that `fit --ckpt_path` needs to continue without a config."""

    def __init__(self, settings: Settings) -> None:
        earlier = (settings.checkpoint and settings.checkpoint.run) or {}
        self.values: Flat = {
            "settings": recipe(settings.flat),
            "from_files": earlier.get("from_files", {}) | recipe(settings.sources.from_files),
            "wandb_id": earlier.get("wandb_id"),
        }

    def check_plan(self, trainer: Trainer, task: Task, data: DataModule) -> Plan:
        """Find whatever can be wrong with the schedule before any other rank starts."""
        task.require_two_clouds((size := data.batch_size(trainer)) > 1)
        plan = plan_for(trainer, data.batches_per_epoch(trainer))
        validates = data.corpus.held_out("val") is not None and bool(trainer.limit_val_batches)
        if validates:
            require_enough_batches(trainer, data, "val")
            require(
                trainer.check_val_every_n_epoch is None
                or trainer.val_check_interval <= plan.batches_per_epoch,
                f"trainer.val_check_interval exceeds an epoch's {plan.batches_per_epoch} batches. "
                "To count across epochs, add --trainer.check_val_every_n_epoch null.",
            )
        self.values.update(
            training_clouds=len(data.corpus.train),
            global_batch_size=size * trainer.world_size * trainer.accumulate_grad_batches,
            steps_per_epoch=plan.steps_per_epoch,
            total_steps=plan.total_steps,
            validates=validates,
        )
        return plan

    def on_save_checkpoint(self, trainer: Any, task: Any, checkpoint: dict[str, Any]) -> None:
        self.values["wandb_id"] = wandb_id(trainer) or self.values["wandb_id"]
        checkpoint[RUN_KEY] = json.dumps(self.values, default=str)


def _check_settings(stored: ModelFile, settings: Settings) -> None:
    require(
        stored.resumable,
        f"{stored.path}: holds weights, but no training state of `point2vec fit` to resume. "
        "To start from it, pass it as --model.pretrained_ckpt_path.",
    )
    then, now = stored.settings | settings.sources.remembered, settings.flat
    keys = [*_FIXED_KEYS, *STOCK_CLASSES]
    if has_scheduler := now.get("lr_scheduler"):  # whose state holds the rates, and would win
        keys += [key for key in now if key.startswith("model.optimizer.")]
    for key in keys:
        before, after = then.get(key), now.get(key)
        if not has_scheduler:
            before, after = _class_path(before), _class_path(after)
        require(
            before == after,
            f"{stored.path}: its run has {key} {before}, which cannot change on resuming.",
        )


def _class_path(choice: Any) -> object:
    return choice.get("class_path") if isinstance(choice, dict) else choice


def _check_schedule(stored: ModelFile, run: Flat) -> None:
    then, fixed = stored.run or {}, dict(_FIXED)
    if "OneCycleLR" in str(_class_path(run["settings"].get("lr_scheduler"))):
        fixed["total_steps"] = "Its cycle cannot be laid out anew."
    for name, remedy in fixed.items():
        require(
            then[name] == run[name],
            f"{stored.path}: its run has {name} {then[name]}, and this one would have "
            f"{run[name]}. {remedy}",
        )
    changes = ", ".join(
        f"{key} {stored.settings[key]} -> {value}"
        for key, value in run["settings"].items()
        if stored.settings.get(key, value) != value and key not in _ABOUT_BATCHES
    )
    ranks.say(f"Resuming {stored.path} at step {stored.step}{changes and f', with {changes}'}")
