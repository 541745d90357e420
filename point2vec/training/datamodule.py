"""The one DataModule, for every layout and task."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from os import PathLike
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from point2vec.checkpoints.manifest import Manifest
from point2vec.datasets.batch import Batch, Batches
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.config import DataConfig
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.in_memory import corpus_of
from point2vec.datasets.loading import make_loader, stop_workers
from point2vec.datasets.procedural.shape_set import ProceduralSet
from point2vec.datasets.samplers import EvaluationSampler, TrainingSampler, evaluation_batches
from point2vec.datasets.scene_batches import CropBatches, TileBatches
from point2vec.datasets.scene_set import SceneSet
from point2vec.errors import UserError, did_you_mean, require
from point2vec.settings import from_dict
from point2vec.threads import usable_cpus
from point2vec.training.planning import plan_for
from point2vec.training.schedule import Plan, count_batches
from point2vec.training.task_protocol import as_task

_ABOUT_ANY_DATA = {
    *("global_batch_size", "batch_size", "eval_batch_size", "num_workers"),
    *("up_axis", "scale", "val_fraction", "channels", "drop_strays", "balanced", "label_fraction"),
}
Split = CloudSet | SceneSet | ProceduralSet
_ABOUT_THE_TASK = ("scale", "channels", "voxel_size", "classes", "drop_strays")
_ABOUT_FOLDERS = {field.name for field in fields(DataConfig)} - {"data_dir", "probes"}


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
        given = (
            {} if isinstance(data, str | PathLike) else {"train": data, "val": val, "test": test}
        )
        self._arrays = {split: clouds for split, clouds in given.items() if clouds is not None}
        self._opened: dict[str, Corpus[Any]] = {}
        self._given: Corpus[Any] | None = None
        self._training_loaders: list[DataLoader[Batch]] = []

    @classmethod
    def of_corpus(cls, corpus: Corpus[Any], config: DataConfig, seed: int) -> "DataModule":
        """For data that is open already."""
        module = cls(str(config.data_dir), seed=seed)
        module.config, module._given = config, corpus
        return module

    def open(self, usual: DataConfig) -> Corpus[Any]:
        """`usual` counts where our own settings are silent."""
        if self._given is not None:
            return self._given
        silent = [name for name in _ABOUT_THE_TASK if getattr(self.config, name) is None]
        config = replace(self.config, **{name: getattr(usual, name) for name in silent})
        up_axis = config.up_axis or usual.up_axis or "y"
        key = repr([up_axis, replace(config, channels=tuple(sorted(config.channel_names)))])
        if key in self._opened:
            return self._opened[key]
        if self._arrays:
            require(not config.voxel_size, "Scenes are read from files: give DataModule a folder.")
            corpus = corpus_of(self._arrays, config.preparation(up_axis))
            share = config.val_fraction
            corpus = corpus.with_validation(share) if share else corpus
            self._opened[key] = corpus.with_label_fraction(config.label_fraction, self.seed)
        else:
            self._opened[key] = config.open_any(up_axis, self.seed)
        return self._opened[key]

    def setup(self, stage: str) -> None:
        manifest = as_task(self.trainer.lightning_module).manifest
        self._corpus = self.open(manifest.data_config())
        self._num_points = manifest.preprocessing.num_points
        _require_agreement(self._corpus, manifest, self.config)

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

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer, clouds = self.trainer, self._corpus.train
        sampler = TrainingSampler(
            len(clouds),
            self.batch_size(trainer),
            trainer.accumulate_grad_batches,
            plan_with(trainer, len(clouds), self.batch_size(trainer)).steps_per_epoch,
            trainer.global_rank,
            trainer.world_size,
            self.seed,
            current_step=lambda: trainer.global_step,
            is_endless=not isinstance(clouds, CloudSet),
            labels=self._labels_to_balance(),
        )
        on_gpu, workers = trainer.strategy.root_device.type == "cuda", self.config.num_workers
        if workers is None:
            workers = min(4, usable_cpus() // trainer.num_devices) if on_gpu else 0
        batches = _batches(clouds, self._num_points, self.seed)
        loader = make_loader(batches, sampler, workers, pinned=on_gpu)
        self._training_loaders.append(loader)
        return loader

    def _labels_to_balance(self) -> np.ndarray | None:
        if not self.config.balanced:
            return None
        require(self._corpus.class_names, "data.balanced needs data with classes.")
        return self._corpus.train.labels

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        if self.trainer.state.fn == "fit" and self._corpus.held_out("val") is None:
            return []
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("test")

    def _evaluation_loader(self, split: str) -> DataLoader[Batch]:
        clouds = held_out(self._corpus, split)
        return evaluation_loader(
            self.trainer, clouds, self._num_points, self.config.eval_batch_size
        )

    def teardown(self, stage: str) -> None:
        while self._training_loaders:
            stop_workers(self._training_loaders.pop())

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")


def plan_with(trainer: Trainer, length: int, batch_size: int) -> Plan:
    """The plan for a DataModule with `length` training clouds."""
    accumulation = trainer.accumulate_grad_batches
    return plan_for(trainer, count_batches(length, trainer.world_size, batch_size, accumulation))


def held_out(corpus: Corpus[Any], prefer: str) -> Split:
    clouds = corpus.held_out(prefer)
    if clouds is None:
        raise UserError(f"The data ({corpus.name}) has no val or test split to evaluate on.")
    return clouds


def evaluation_loader(
    trainer: Trainer, clouds: Split, num_points: int, batch_size: int
) -> DataLoader[Batch]:
    sampler = EvaluationSampler(dealt_batches(trainer, clouds, batch_size))
    if isinstance(clouds, SceneSet) and clouds.is_scored:
        return make_loader(TileBatches(clouds, batch_size), sampler)
    return make_loader(_batches(clouds, num_points, seed=0), sampler)


def dealt_batches(trainer: Trainer, clouds: Split, batch_size: int) -> list[list[int]]:
    """This rank's. A whole tile is a batch by itself."""
    size = 1 if isinstance(clouds, SceneSet) and clouds.is_scored else batch_size
    return evaluation_batches(len(clouds), size, trainer.global_rank, trainer.world_size)


def _batches(clouds: Split, num_points: int, seed: int) -> Dataset[Batch]:
    if isinstance(clouds, SceneSet):
        return CropBatches(clouds, num_points, seed)
    if isinstance(clouds, ProceduralSet):
        clouds = clouds.drawn_for(num_points, seed)
    return Batches(clouds, num_points)


def _require_agreement(corpus: Corpus[Any], manifest: Manifest, config: DataConfig) -> None:
    remedy = "Build the task for this data, with from_config(..., data=datamodule)."
    given, seen = sorted(config.channel_names), sorted(manifest.preprocessing.channel_names)
    require(
        config.channels is None or given == seen,
        f"The data has the channels {given}, but the task has {seen}. {remedy}",
    )
    for name in ("voxel_size", "up_axis", "scale", "drop_strays"):
        found, wanted = getattr(corpus, name), getattr(manifest.preprocessing, name)
        require(
            found == wanted, f"The data has {name} {found}, but the task has {wanted}. {remedy}"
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
