"""The one DataModule, for every layout and task."""

import os
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from os import PathLike
from typing import Any, Protocol, Self, cast

from lightning_fabric.utilities.data import AttributeDict
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader

from point2vec.cloud import Parts
from point2vec.data.batches import Batch, Batches, Split
from point2vec.data.config import PROCEDURAL, SIMULATED, DataConfig, as_in_model
from point2vec.data.corpus import Splits, open_arrays, open_objects
from point2vec.data.held_out import as_in_training, with_classes_of, without_trained
from point2vec.data.loaders import (
    EvaluationSampler,
    OverfittingSampler,
    TrainingSampler,
    default_workers,
    evaluation_batches,
    make_loader,
    stop_workers,
)
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.manifest import Manifest
from point2vec.model.seen import TrainingRecord
from point2vec.nn.encoder import Encoder
from point2vec.train.lightning_private import has_validation_loader, log_hyperparameters
from point2vec.train.schedule import Plan, count_batches
from point2vec.train.trainer import callbacks_of
from point2vec.utils.errors import UserError, did_you_mean, require
from point2vec.utils.settings import flatten, from_dict, frozen

_REMEDY = "Build the task for this data, with from_config(..., data=datamodule)."
_SETTINGS = {setting.name for setting in fields(DataConfig)}
_SETTINGS_OF_ARRAYS = {
    "global_batch_size",
    "batch_size",
    "eval_batch_size",
    "num_workers",
    "up_axis",
    "scale",
    "val_fraction",
    "channels",
    "drop_strays",
    "balanced",
    "label_fraction",
    "with_size",
    "probes",
}


def open_splits(
    config: DataConfig, defaults: Preprocessing, seed: int, is_new: bool = False
) -> Splits[Any]:
    """`defaults` count where the config is silent. `is_new`: the model is yet to be made."""
    if config.data_dir == SIMULATED or config.voxel_size or defaults.voxel_size:
        from point2vec.scenes.corpus import open_scene_splits  # scenes build on training

        return open_scene_splits(config, defaults, is_new)
    if config.data_dir == PROCEDURAL:
        from point2vec.data.procedural import open_procedural  # imports numba

        return open_procedural(config, defaults)
    return open_objects(config, defaults, seed)


class DataModule(LightningDataModule):
    trainer: Trainer
    splits: Splits[Any]

    def __init__(
        self,
        data: str | PathLike[str] | Sequence[Any] | None = None,
        val: Sequence[Any] | None = None,
        test: Sequence[Any] | None = None,
        *,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        """Batches from a folder or from arrays, in an order that repeats on any number of devices.

        Args:
            data: A folder, in place of `data_dir`. Or the training clouds: a sequence of the items
                that `collate` takes, in which a label may also be a class's name.
            val: Validation clouds, if `data` is no folder.
            test: Test clouds, likewise.
            seed: Of the order. By default the one given to `seed_everything`, or 0.
            settings: Any key of a config's `data` section, such as `batch_size` or `val_fraction`.
                `up_axis`, `scale`, `channels`, `drop_strays`, `voxel_size` and `classes` are by
                default the task's.
        """
        super().__init__()
        log_hyperparameters(self)
        self._arrays: dict[str, Any] = {}
        if data is None or isinstance(data, str | PathLike):
            require(
                val is None and test is None,
                "A folder holds its own val and test splits, so leave `val` and `test` out.",
            )
        else:
            arrays = {"train": data, "val": val, "test": test}
            self._arrays = {name: clouds for name, clouds in arrays.items() if clouds is not None}
        values = _checked_settings(data, dict(settings), is_folder=not self._arrays)
        settings.update(vars(values))
        self.config = DataConfig(**settings)  # from this call, LightningCLI learns the options
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self._opened: dict[tuple[Preprocessing, str], Splits[Any]] = {}
        self._training_loader: DataLoader[Batch] | None = None

    @property
    def hparams_initial(self) -> AttributeDict:
        """What Lightning hands to its loggers."""
        settings = flatten({"data": asdict(self.config)})
        return AttributeDict(super().hparams_initial | settings)

    @classmethod
    def of_splits(cls, splits: Splits[Any], config: DataConfig, seed: int) -> Self:
        """For data that is open already."""
        module = cls(seed=seed)
        module.config = config
        module.use(splits)
        return module

    def open(
        self, defaults: Preprocessing, classes: dict[str, Any] | None, is_new: bool = False
    ) -> Splits[Any]:
        """The arguments are a task's, and count where this module's own settings are silent."""
        config = replace(self.config, classes=as_in_model(self.config.class_codes, classes))
        key = defaults, repr(config.class_codes)
        if key in self._opened and not is_new:
            return self._opened[key]
        if self._arrays:
            splits = open_arrays(self._arrays, config, defaults, self.seed)
        else:
            splits = open_splits(config, defaults, self.seed, is_new)
        self.use(splits)
        self._opened[defaults, _classes_key(splits)] = splits
        return splits

    def use(self, splits: Splits[Any]) -> None:
        """Serve these to a task that has been built for them."""
        self.splits = splits
        self._opened[splits.preprocessing, _classes_key(splits)] = splits

    def setup(self, stage: str) -> None:
        task = as_task(self.trainer.lightning_module)
        self.config.require_no_probes_unless(task.name == "pretrain")
        if task.awaits_data:
            self._describe_to(task)
        self.serve(task, stage)
        if stage == "fit":
            self.splits.train.check_for_training(self.splits.class_names)
            _require_no_choice_on_test(self.splits, self.trainer)

    def _describe_to(self, task: "TaskLike") -> None:
        """A LightningCLI constructs the task without a look at the data."""
        defaults = task.manifest.preprocessing
        if self.config.voxel_size and not defaults.voxel_size:
            defaults = replace(defaults, up_axis="z")
        splits = self.open(defaults, None, is_new=True)
        task.adapt_to_data(splits.preprocessing, (splits.class_names, splits.parts))

    def serve(self, task: "TaskLike", stage: str) -> None:
        """Set `splits` for this task, so that it is never scored on a cloud that it has learnt."""
        manifest = task.manifest
        splits = self.open(manifest.preprocessing, manifest.scene_classes)
        _require_same_preprocessing(splits, manifest)
        if stage == "predict":  # which needs no labels, and scores nothing
            self.splits = splits
            return

        if stage == "fit":
            splits = replace(splits, train=task.training_split(splits))
            validated = splits.val.fingerprints if splits.val else task.seen.validated
            task.seen = task.seen.after(splits.training_fingerprints, validated)
        else:
            splits = with_classes_of(splits, manifest.class_names, manifest.parts)
        _require_same_labels(splits, manifest)

        seen = task.seen
        if self._arrays or not len(seen.trained):  # a program's lists are scored as given
            self.splits = splits
        elif stage == "fit":
            self.splits = without_trained(splits, seen.trained)
        else:
            self.splits = as_in_training(splits, seen.trained, seen.validated)

    def _serve_again(self) -> None:
        """Lightning loads a checkpoint after `setup`, and with it what the task has seen."""
        stage = self.trainer.state.fn
        assert stage is not None
        self.serve(as_task(self.trainer.lightning_module), stage.value)

    def makes_loader(self, stage: str) -> bool:
        """False where a subclass has written that loader itself."""
        method = f"{stage}_dataloader"
        return getattr(type(self), method) is getattr(DataModule, method)

    def batch_size(self, trainer: Trainer) -> int:
        """Clouds a training batch on each device."""
        if self.config.batch_size is not None:
            return self.config.batch_size
        devices = trainer.world_size
        accumulation = trainer.accumulate_grad_batches
        size, remainder = divmod(self.config.global_batch_size, devices * accumulation)
        require(
            remainder == 0,
            f"data.global_batch_size {self.config.global_batch_size} does not divide over "
            f"{devices} device(s) x {accumulation} accumulation step(s). Choose a multiple of "
            f"{devices * accumulation}, or set --data.batch_size for each device.",
        )
        return size

    def batches_per_epoch(self, trainer: Trainer) -> int:
        """On each rank, without the clouds that do not fill a global batch."""
        length = len(self.splits.train)
        size = self.batch_size(trainer)
        return count_batches(length, trainer.world_size, size, trainer.accumulate_grad_batches)

    def train_dataloader(self) -> DataLoader[Batch]:
        """Built once for a run, although both the plan and Lightning ask for it."""
        self._serve_again()
        if self._training_loader is None:
            self._training_loader = self._new_training_loader(self.trainer, self.splits.train)
        return self._training_loader

    def _new_training_loader(self, trainer: Trainer, split: Any) -> DataLoader[Batch]:
        task = as_task(trainer.lightning_module)
        config = self.config
        require(
            not config.balanced or self.splits.class_names, "data.balanced needs data with classes."
        )
        overfits = getattr(trainer, "overfit_batches", 0)
        sampler_class = OverfittingSampler if overfits else TrainingSampler
        sampler = sampler_class(
            length=len(split),
            batch_size=self.batch_size(trainer),
            batches=self.batches_per_epoch(trainer),
            accumulation=trainer.accumulate_grad_batches,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            seed=self.seed,
            position=lambda: divmod(trainer.global_step, task.plan.steps_per_epoch),
            is_endless=split.is_endless,
            labels=split.labels if config.balanced else None,
        )
        on_gpu = trainer.strategy.root_device.type == "cuda"
        workers = config.num_workers
        if workers is None:
            workers = default_workers(split, trainer.num_devices) if on_gpu else 0
        batches = split.batches(self.splits.preprocessing.num_points, self.seed)
        return make_loader(batches, sampler, workers, pinned=on_gpu)

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        self._serve_again()
        if self.trainer.state.fn == "fit" and self.splits.held_out("val") is None:
            return []
        return self.loader_of(self.trainer, "val")

    def test_dataloader(self) -> DataLoader[Batch]:
        self._serve_again()
        return self.loader_of(self.trainer, "test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        """The test split, or else the val split. Data without splits of its own is taken whole."""
        self._serve_again()
        splits = self.splits
        split = splits.unsplit or splits.held_out("test") or splits.train
        num_points = splits.preprocessing.num_points
        if splits.preprocessing.voxel_size:
            batches = split.batches(num_points)
        else:
            batches = Batches(split, num_points, keep_whole=True)
        trainer = self.trainer
        size = self.config.eval_batch_size
        dealt = evaluation_batches(len(split), size, trainer.global_rank, trainer.world_size)
        return make_loader(batches, EvaluationSampler([indices for indices in dealt if indices]))

    def loader_of(self, trainer: Trainer, stage: str) -> DataLoader[Batch]:
        split = self.splits.to_evaluate(stage)
        num_points = self.splits.preprocessing.num_points
        return evaluation_loader(trainer, split, num_points, self.config.eval_batch_size)

    def teardown(self, stage: str) -> None:
        if self._training_loader is not None:
            stop_workers(self._training_loader)
            self._training_loader = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")


def _checked_settings(data: object, settings: dict[str, Any], is_folder: bool) -> DataConfig:
    known = _SETTINGS if is_folder else _SETTINGS_OF_ARRAYS
    if data is not None:
        settings.pop("data_dir", None)
    for name, value in settings.items():
        is_default = name in _SETTINGS and frozen(value) == getattr(DataConfig, name)
        if name not in known and not is_default:  # a LightningCLI passes every setting
            raise UserError(
                f"A DataModule of {'a folder' if is_folder else 'arrays'} has no setting {name}."
                f"{did_you_mean(name, known)} It has {', '.join(sorted(known))}."
            )
    if is_folder and data is not None:
        settings["data_dir"] = data
    return from_dict(DataConfig, settings)


def _classes_key(splits: Splits[Any]) -> str:
    return repr(getattr(splits.train, "classes", None))


def evaluation_loader(
    trainer: Trainer, split: Split, num_points: int, batch_size: int
) -> DataLoader[Batch]:
    """Of this rank's part of the split."""
    batches, size = split.for_evaluation(num_points, batch_size)
    dealt = evaluation_batches(len(split), size, trainer.global_rank, trainer.world_size)
    return make_loader(batches, EvaluationSampler(dealt))


def has_validation_data(trainer: Trainer) -> bool:
    data = getattr(trainer, "datamodule", None)
    if isinstance(data, DataModule) and data.makes_loader("val"):
        return data.splits.held_out("val") is not None
    return has_validation_loader(trainer)


def _require_no_choice_on_test(splits: Splits[Any], trainer: Trainer) -> None:
    if splits.may_choose_on_held_out:
        return
    monitors = [getattr(callback, "monitor", None) for callback in callbacks_of(trainer)]
    scheduler = as_task(trainer.lightning_module).blueprint.stock_classes.get("lr_scheduler")
    if scheduler is not None:
        monitors.append(scheduler.get("init_args", {}).get("monitor"))
    for name in monitors:
        require(
            not str(name).startswith("val_"),
            f"The data has no val split, so {name} is measured on its test split, and to choose by "
            "it would inflate the final score. Set data.val_fraction, such as to 0.1.",
        )


def _require_same_preprocessing(splits: Splits[Any], manifest: Manifest) -> None:
    of_data = splits.preprocessing.for_own_clouds()
    of_task = manifest.preprocessing.for_own_clouds()
    for name in ("channel_names", "voxel_size", "up_axis", "scale", "drop_strays"):
        data_value = getattr(of_data, name)
        task_value = getattr(of_task, name)
        keeps_strays_anyway = name == "drop_strays" and splits.is_benchmark and not task_value
        require(
            data_value == task_value or keeps_strays_anyway,
            f"The data has {name} {data_value}, but the task has {task_value}. {_REMEDY}",
        )


def _require_same_labels(splits: Splits[Any], manifest: Manifest) -> None:
    require(
        splits.has_numbers == (manifest.task == "regress"),
        "data.target goes with a model of numbers, which -c finetune or `probe` makes from it.",
    )
    if manifest.task == "pretrain":
        return
    task_names = manifest.class_names
    data_names = splits.class_names or task_names[:1]
    numbers = tuple(str(number) for number in range(len(data_names)))
    fits_by_number = numbers in (data_names, task_names) and len(data_names) <= len(task_names)
    require(
        data_names == task_names or fits_by_number,
        f"The data has the classes {', '.join(data_names)}, but the task has "
        f"{', '.join(task_names)}. {_REMEDY}",
    )
    if manifest.parts is not None:
        require(
            splits.parts is not None and _are_among(splits.parts, manifest.parts),
            f"The data has the parts {splits.parts}, but the task has {manifest.parts}. {_REMEDY}",
        )


def _are_among(parts: Parts, known: Parts) -> bool:
    pairs = zip(parts, known, strict=False)
    return all(set(labels) <= set(known_labels) for labels, known_labels in pairs)


class TaskLike(Protocol):
    """All that the DataModule and the callbacks know of a task."""

    name: str
    encoder: Encoder
    manifest: Manifest
    seen: TrainingRecord
    plan: Plan
    blueprint: Any
    awaits_data: bool

    def adapt_to_data(self, preprocessing: Preprocessing, labels: Any) -> None: ...
    def require_data(self) -> None: ...
    def training_split(self, splits: Splits[Any]) -> Split: ...


def as_task(module: LightningModule) -> TaskLike:
    require(
        isinstance(getattr(module, "manifest", None), Manifest),
        f"This needs a task of point2vec, such as Pretrain, not {type(module).__name__}.",
    )
    return cast(TaskLike, module)
