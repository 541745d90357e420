"""The one DataModule, for every layout and task."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from numbers import Integral
from os import PathLike
from typing import Any, Protocol, Self, cast

from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader

from point2vec.cloud import Parts
from point2vec.data.batches import (
    Batch,
    EvaluationSampler,
    Split,
    TrainingSampler,
    evaluation_batches,
    make_loader,
    stop_workers,
)
from point2vec.data.config import PROCEDURAL, SIMULATED, DataConfig, as_in_model
from point2vec.data.corpus import Splits, open_arrays, open_objects
from point2vec.data.held_out import as_in_training, with_classes_of, without_trained
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.manifest import Manifest
from point2vec.model.seen import TrainingRecord
from point2vec.nn.encoder import Encoder
from point2vec.train.schedule import Plan, count_batches
from point2vec.train.trainer import callbacks_of
from point2vec.utils.cpu import usable_cpus
from point2vec.utils.errors import UserError, did_you_mean, require
from point2vec.utils.settings import from_dict

_ABOUT_ANY_DATA = {
    *("global_batch_size", "batch_size", "eval_batch_size", "num_workers"),
    *("up_axis", "scale", "val_fraction", "channels", "drop_strays", "balanced", "label_fraction"),
    "with_size",
}
_ABOUT_FOLDERS = {field.name for field in fields(DataConfig)} - {"data_dir", "probes"}


def open_splits(
    config: DataConfig, usual: Preprocessing, seed: int, is_new: bool = False
) -> Splits[Any]:
    """`usual` counts where the config is silent. `is_new` says that the model is yet to be made."""
    if config.data_dir == SIMULATED or config.voxel_size or usual.voxel_size:
        from point2vec.scenes.corpus import open_scene_splits  # scenes build on training

        return open_scene_splits(config, usual, is_new)
    if config.data_dir == PROCEDURAL:
        from point2vec.data.procedural import open_procedural  # imports numba

        return open_procedural(config, usual)
    return open_objects(config, usual, seed)


class DataModule(LightningDataModule):
    """Batches from a folder or from arrays, in an order that repeats on any number of devices.

    Args:
        data: A folder, as for `--data.data_dir`. Or the training clouds: a sequence of the items
            that `collate` takes, in which a label may also be a class's name.
        val: Validation clouds, if `data` is no folder.
        test: Test clouds, likewise.
        seed: Of the order. By default the one given to `seed_everything`, or 0.
        settings: Any key of a config's `data` section, such as `batch_size` or `val_fraction`.
            `up_axis`, `scale`, `channels`, `drop_strays`, `voxel_size` and `classes` are by
            default the task's.
    """

    trainer: Trainer
    corpus: Splits[Any]

    def __init__(
        self,
        data: str | PathLike[str] | Sequence[Any],
        val: Sequence[Any] | None = None,
        test: Sequence[Any] | None = None,
        *,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        is_folder = isinstance(data, str | PathLike)
        known = _ABOUT_FOLDERS if is_folder else _ABOUT_ANY_DATA
        for name in settings.keys() - known:
            raise UserError(
                f"A DataModule of {'a folder' if is_folder else 'arrays'} has no setting {name}."
                f"{did_you_mean(name, known)} It has {', '.join(sorted(known))}."
            )
        require(
            not is_folder or (val is None and test is None),
            "A folder holds its own val and test splits, so leave `val` and `test` out.",
        )
        self.config = from_dict(DataConfig, {**settings, "data_dir": data if is_folder else None})
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        given: dict[str, Any] = {} if is_folder else {"train": data, "val": val, "test": test}
        self._arrays = {split: clouds for split, clouds in given.items() if clouds is not None}
        self._opened: dict[tuple[Preprocessing, str], Splits[Any]] = {}
        self._training_loader: DataLoader[Batch] | None = None

    @classmethod
    def of_corpus(cls, corpus: Splits[Any], config: DataConfig, seed: int) -> Self:
        """For data that is open already."""
        module = cls(str(config.data_dir), seed=seed)
        module.config, module.corpus = config, corpus
        module._remember(corpus)
        return module

    def open(
        self, usual: Preprocessing, classes: dict[str, Any] | None, is_new: bool = False
    ) -> Splits[Any]:
        """The arguments are a task's, and count where our own settings are silent."""
        config = replace(self.config, classes=as_in_model(self.config.class_codes, classes))
        if is_new or (usual, repr(config.class_codes)) not in self._opened:
            if self._arrays:
                corpus = open_arrays(self._arrays, config, usual, self.seed)
            else:
                corpus = open_splits(config, usual, self.seed, is_new)
            self._remember(corpus, usual)
            return corpus
        return self._opened[usual, repr(config.class_codes)]

    def _remember(self, corpus: Splits[Any], *asked_with: Preprocessing) -> None:
        """Also as the task will ask for it."""
        for how in (corpus.preprocessing, *asked_with):
            self._opened[how, repr(getattr(corpus.train, "classes", None))] = corpus

    def setup(self, stage: str) -> None:
        self.serve(as_task(self.trainer.lightning_module), trains=stage == "fit")
        if stage == "fit":
            self.corpus.train.check_for_training(self.corpus.class_names)
            _require_no_choice_on_test(self.corpus, self.trainer)

    def serve(self, task: "HasEncoder", trains: bool) -> None:
        """Set `corpus` for this task, so that it is never scored on a cloud that it has learnt."""
        manifest, seen = task.manifest, task.seen
        corpus = self.open(manifest.preprocessing, manifest.scene_classes)
        if trains:
            corpus = replace(corpus, train=task.training_split(corpus))
            validated = corpus.val.fingerprints if corpus.val else seen.validated
            seen = task.seen = seen.after(corpus.training_fingerprints, validated)
        else:
            corpus = with_classes_of(corpus, manifest.class_names, manifest.parts)
        _require_agreement(corpus, manifest)
        if self._arrays or not len(seen.trained):  # a program's lists are scored as given
            self.corpus = corpus
        elif trains:
            self.corpus = without_trained(corpus, seen.trained)
        else:
            self.corpus = as_in_training(corpus, seen.trained, seen.validated)

    def _serve_again(self) -> None:
        """Lightning loads a checkpoint after `setup`, and with it what the task has seen."""
        self.serve(as_task(self.trainer.lightning_module), self.trainer.state.fn == "fit")

    def batch_size(self, trainer: Trainer) -> int:
        """Clouds a training batch on each device."""
        if self.config.batch_size is not None:
            return self.config.batch_size
        world_size, accumulation = trainer.world_size, trainer.accumulate_grad_batches
        size, left = divmod(self.config.global_batch_size, world_size * accumulation)
        require(
            left == 0,
            f"data.global_batch_size {self.config.global_batch_size} does not divide over "
            f"{world_size} device(s) x {accumulation} accumulation step(s). Choose a multiple of "
            f"{world_size * accumulation}, or set --data.batch_size for each device.",
        )
        return size

    def batches_per_epoch(self, trainer: Trainer) -> int:
        """On each rank, without the clouds that do not fill a global batch."""
        length, size = len(self.corpus.train), self.batch_size(trainer)
        return count_batches(length, trainer.world_size, size, trainer.accumulate_grad_batches)

    def train_dataloader(self) -> DataLoader[Batch]:
        """Built once for a run, although both the plan and Lightning ask for it."""
        self._serve_again()
        if self._training_loader is None:
            self._training_loader = self._new_training_loader(self.trainer, self.corpus.train)
        return self._training_loader

    def _new_training_loader(self, trainer: Trainer, split: Any) -> DataLoader[Batch]:
        task, config = as_task(trainer.lightning_module), self.config
        require(
            not config.balanced or self.corpus.class_names, "data.balanced needs data with classes."
        )
        sampler = TrainingSampler(
            len(split),
            self.batch_size(trainer),
            self.batches_per_epoch(trainer),
            trainer.accumulate_grad_batches,
            trainer.global_rank,
            trainer.world_size,
            self.seed,
            position=lambda: divmod(trainer.global_step, task.plan.steps_per_epoch),
            is_endless=split.is_endless,
            labels=split.labels if config.balanced else None,
        )
        on_gpu, workers = trainer.strategy.root_device.type == "cuda", config.num_workers
        if workers is None:
            workers = min(4, usable_cpus() // trainer.num_devices) if on_gpu else 0
        batches = split.batches(self.corpus.preprocessing.num_points, self.seed)
        return make_loader(batches, sampler, workers, pinned=on_gpu)

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        self._serve_again()
        if self.trainer.state.fn == "fit" and self.corpus.held_out("val") is None:
            return []
        return self.loader_of(self.trainer, "val")

    def test_dataloader(self) -> DataLoader[Batch]:
        self._serve_again()
        return self.loader_of(self.trainer, "test")

    def loader_of(self, trainer: Trainer, stage: str) -> DataLoader[Batch]:
        split, num_points = self.corpus.to_evaluate(stage), self.corpus.preprocessing.num_points
        return evaluation_loader(trainer, split, num_points, self.config.eval_batch_size)

    def teardown(self, stage: str) -> None:
        if self._training_loader is not None:
            stop_workers(self._training_loader)
            self._training_loader = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")


def evaluation_loader(
    trainer: Trainer, split: Split, num_points: int, batch_size: int
) -> DataLoader[Batch]:
    """Of this rank's share."""
    batches, size = split.for_evaluation(num_points, batch_size)
    dealt = evaluation_batches(len(split), size, trainer.global_rank, trainer.world_size)
    return make_loader(batches, EvaluationSampler(dealt))


def _require_no_choice_on_test(corpus: Splits[Any], trainer: Trainer) -> None:
    optimization = getattr(trainer.lightning_module, "optimization", None)
    scheduler = getattr(optimization, "lr_scheduler", None)
    monitors = [getattr(callback, "monitor", None) for callback in callbacks_of(trainer)]
    monitors.append((scheduler or {}).get("init_args", {}).get("monitor"))
    for name in monitors:
        require(
            corpus.may_choose_on_held_out or not str(name).startswith("val_"),
            f"The data has no val split, so {name} is measured on its test split, and to choose by "
            "it would inflate the final score. Set data.val_fraction, such as to 0.1.",
        )


def _require_agreement(corpus: Splits[Any], manifest: Manifest) -> None:
    remedy = "Build the task for this data, with from_config(..., data=datamodule)."
    both = [of.preprocessing.for_own_clouds() for of in (corpus, manifest)]
    for name in ("channel_names", "voxel_size", "up_axis", "scale", "drop_strays"):
        found, wanted = (getattr(how, name) for how in both)
        require(
            found == wanted or (name == "drop_strays" and corpus.is_benchmark and not wanted),
            f"The data has {name} {found}, but the task has {wanted}. {remedy}",
        )
    require(
        corpus.has_numbers == (manifest.task == "regress"),
        "data.target goes with a model of numbers, which -c finetune or `probe` makes from it.",
    )
    if manifest.task == "pretrain":
        return
    ours, theirs = corpus.class_names or manifest.class_names[:1], manifest.class_names
    is_numbered = tuple(map(str, range(len(ours)))) in (ours, theirs)
    require(
        ours == theirs or (is_numbered and len(ours) <= len(theirs)),
        f"The data has the classes {', '.join(ours)}, but the task has {', '.join(theirs)}. "
        f"{remedy}",
    )
    if manifest.parts is not None:
        require(
            corpus.parts is not None
            and all(set(a) <= set(b) for a, b in zip(corpus.parts, manifest.parts, strict=False)),
            f"The data has the parts {corpus.parts}, but the task has {manifest.parts}. {remedy}",
        )


def given_labels(classes: Any, parts: Any) -> tuple[tuple[str, ...], Parts | None]:
    """The classes and parts that `from_config` is given in place of a DataModule."""
    require(not isinstance(classes, str), "`classes` must be a number or a list of names.")
    names = () if classes is None else tuple(map(str, _listed(classes)))
    require(len(set(names)) == len(names), "`classes` has a name twice.")
    if parts is None:
        return names, None
    lists = _listed(parts)
    if all(isinstance(label, Integral) for label in lists):  # shared by all categories
        lists = [lists] * max(len(names), 1)
    elif not names:
        names = tuple(map(str, range(len(lists))))
    require(
        len(lists) == max(len(names), 1) and all(len(own) for own in lists),
        "`parts` needs a list of labels for each category.",
    )
    return names, tuple(tuple(sorted(map(int, own))) for own in lists)


def _listed(count_or_items: Integral | Iterable[Any]) -> list[Any]:
    if isinstance(count_or_items, Integral):
        return list(range(int(count_or_items)))
    return list(count_or_items)


class HasEncoder(Protocol):
    """All that the DataModule and the callbacks know of a task."""

    encoder: Encoder
    head: Any
    manifest: Manifest
    seen: TrainingRecord
    plan: Plan

    def training_split(self, corpus: Splits[Any]) -> Split: ...


def as_task(module: LightningModule) -> HasEncoder:
    require(
        isinstance(getattr(module, "manifest", None), Manifest),
        f"This needs a task of point2vec, such as Pretrain, not {type(module).__name__}.",
    )
    return cast(HasEncoder, module)
