"""How a task is built from its arguments, from configs or from a checkpoint, and what it stores."""

import inspect
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, is_dataclass, replace
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from lightning_fabric.utilities.data import AttributeDict
from pytorch_lightning import LightningDataModule, LightningModule
from torch import nn

from point2vec.cloud import count_columns
from point2vec.data.augmentation import AUGMENTATIONS, Augmentation, AugmentConfig
from point2vec.data.config import with_rest
from point2vec.data.preprocessing import MOST_POINTS, Preprocessing
from point2vec.model.loading import ModelFile, read_model_file
from point2vec.model.manifest import (
    MANIFEST_KEY,
    SEEN_KEY,
    SETTINGS_KEY,
    UPDATES_KEY,
    Manifest,
    upgrade,
)
from point2vec.model.model import Model, build
from point2vec.model.seen import TrainingRecord
from point2vec.nn.encoder import Encoder, EncoderConfig, TransformerEncoderConfig
from point2vec.nn.encoders import ENCODERS
from point2vec.objectives.base import Objective
from point2vec.objectives.teacher import Teacher
from point2vec.train.compiling import compiled
from point2vec.train.config_keys import STOCK_CLASSES
from point2vec.train.datamodule import DataModule
from point2vec.train.lightning_private import log_hyperparameters
from point2vec.train.optimizer import OptimizerConfig
from point2vec.train.settings import Settings, require_same_encoder, settings_for_script
from point2vec.train.tasks.blueprint import (
    Blueprint,
    Labels,
    default_blueprint,
    encoder_for,
    given_labels,
)
from point2vec.utils.errors import UserError, require, warn
from point2vec.utils.settings import Flat, constructor_parameters, flatten, frozen


class BuildableTask(LightningModule):
    """The network of a task. `Task` adds how it is trained.

    Each task's constructor adds its settings to `self.config`, and then calls `build`.
    """

    name: ClassVar[str]  # as in a config's `task`
    encoder: Encoder
    head: Any
    manifest: Manifest

    def __init__(
        self,
        *,
        num_points: int | None = None,
        encoder: EncoderConfig = TransformerEncoderConfig(),
        augment: AugmentConfig = AugmentConfig(),
        optimizer: OptimizerConfig = OptimizerConfig(),
        pretrained_ckpt_path: str | None = None,
        compile: bool = False,
        cuda_graphs: bool = False,
        _blueprint: Blueprint | None = None,
    ) -> None:
        """The settings of every task.

        Args:
            num_points: Points sampled from each cloud, or voxels in each crop of a scene. By
                default the pretrained file's, or 1,024.
            encoder: The encoder.
            augment: How the training clouds are augmented.
            optimizer: The optimizer, with a linear warm-up and a cosine decay.
            pretrained_ckpt_path: Start from this file's encoder, and in a model of scenes from its
                head too. A run's folder will do.
            compile: Compile the training step with torch.compile.
            cuda_graphs: Replay the compiled step as CUDA graphs. It needs model.compile, and a GPU.
        """
        super().__init__()
        log_hyperparameters(self)
        encoder = ENCODERS.named(encoder)
        _require_our_hooks(type(self))
        self.awaits_data = _blueprint is None or _blueprint.awaits_labels
        if _blueprint is None:
            pretrained = _read_pretrained(pretrained_ckpt_path, encoder)
            if pretrained is not None:
                encoder = encoder_for(pretrained, encoder)
                require_same_encoder(pretrained, encoder)
            _blueprint = default_blueprint(pretrained)
        if num_points is not None:
            preprocessing = replace(_blueprint.preprocessing, num_points=num_points)
            _blueprint = replace(_blueprint, preprocessing=preprocessing)
        self.blueprint = _blueprint
        self.config = SimpleNamespace(
            num_points=_blueprint.preprocessing.num_points,
            encoder=encoder,
            augment=AUGMENTATIONS.named(augment),
            optimizer=optimizer,
            pretrained_ckpt_path=pretrained_ckpt_path and str(pretrained_ckpt_path),
            compile=compile,
            cuda_graphs=cuda_graphs,
        )
        fewest = max(encoder.num_patches, encoder.patch_size)
        require(
            fewest <= self.config.num_points,
            f"model.num_points must lie between {fewest} (model.encoder.num_patches and "
            f"patch_size) and {MOST_POINTS}.",
        )
        require(compile or not cuda_graphs, "model.cuda_graphs needs model.compile true.")

        self.augmentation = AUGMENTATIONS[self.config.augment.name](self.config.augment)
        self.seen = TrainingRecord()
        self.teacher_updates = 0
        # The unbound method, so that a deep copy runs on its own weights.
        self.training_forward = type(self).forward
        if compile:
            self.training_forward = compiled(type(self).forward, cuda_graphs)

    @classmethod
    def built_in_class(cls) -> Any:
        """This task, or the one of ours from which a user's task derives."""
        return next(base for base in cls.__mro__[::-1] if "name" in vars(base))

    @property
    def preprocessing(self) -> Preprocessing:
        return self.manifest.preprocessing

    # What each task gives

    def labels_to_learn(self, blueprint: Blueprint) -> Labels:
        """Those of the data's classes and parts that the head is built for."""
        raise NotImplementedError

    def build_extras(self) -> None:
        """Make what training needs beside the encoder and the head, such as an objective."""

    def teachers(self) -> list[tuple[Teacher, nn.Module]]:
        """Each EMA teacher, with its student."""
        return []

    def seen_so_far(self) -> TrainingRecord:
        return self.seen

    # Building

    @property
    def lacks_labels(self) -> bool:
        """Whether the head must wait until the data tells its classes."""
        return False

    def build(self) -> None:
        pretrained = self.blueprint.pretrained
        self.manifest = self._manifest()
        self.encoder, self.head = self.manifest.build()
        if not self.lacks_labels:
            self.build_extras()
        if pretrained is not None:
            self._load_encoder(pretrained)
        self._finish_building()

    def _manifest(self) -> Manifest:
        blueprint = self.blueprint
        encoder = self.config.encoder
        if self.lacks_labels:
            return Manifest("pretrain", encoder, blueprint.preprocessing)
        class_names, parts = self.labels_to_learn(blueprint)
        head = getattr(self.config, "head", None)
        return Manifest(
            self.name, encoder, blueprint.preprocessing, head, class_names, parts, blueprint.layers
        )

    def _finish_building(self) -> None:
        pretrained = self.blueprint.pretrained
        if pretrained is not None and not self.lacks_labels:
            self.start_from(pretrained)
            self.copy_students()
        if not self.awaits_data:
            self.blueprint = replace(self.blueprint, pretrained=None)  # or it would stay in memory
        self.hparams.update(self._config_as_dict())

    def adapt_to_data(self, preprocessing: Preprocessing, labels: Labels) -> None:
        """For a task that was constructed before its data was known. It keeps its encoder."""
        earlier = self.preprocessing
        lacked_labels = self.lacks_labels
        self.awaits_data = False
        self.blueprint = replace(self.blueprint, preprocessing=preprocessing)
        if lacked_labels:
            class_names, parts = labels
            self.blueprint = replace(self.blueprint, class_names=class_names, parts=parts)
        self.manifest = self._manifest()

        columns = count_columns(preprocessing.channels)
        new_columns = columns - count_columns(earlier.channels)
        if new_columns:
            self._widen_encoder(new_columns)
        if lacked_labels or new_columns:
            _, self.head = self.manifest.build()
            self.build_extras()
        else:  # all weights stay as they are
            self.blueprint = replace(self.blueprint, pretrained=None)
        self._finish_building()

    def _widen_encoder(self, new_columns: int) -> None:
        weights = dict(self.encoder.named_parameters())
        self.encoder.add_channels(new_columns)
        self.encoder.channel_columns += new_columns
        for name, weight in self.encoder.named_parameters():
            weight.requires_grad_(weights.get(name, weight).requires_grad)

    def start_from(self, pretrained: ModelFile) -> None:
        """Take over what the file has beside its encoder."""
        self.seen = TrainingRecord(pretrained.taught)

    def _load_encoder(self, file: ModelFile) -> None:
        widened = file.merged().with_channels(self.preprocessing.channels)
        widened.load_into(self.encoder, "encoder", fresh_adapters=True)

    def copy_students(self) -> None:
        for teacher, student in self.teachers():
            teacher.average.load_state_dict(student.state_dict())

    @classmethod
    def from_config(
        cls,
        *configs: str | PathLike[str],
        overrides: Mapping[str, Any] | None = None,
        data: DataModule | None = None,
        classes: int | Iterable[str] | None = None,
        parts: int | Iterable[int] | Iterable[Iterable[int]] | None = None,
        objective: type[Objective] | str | None = None,
        encoder: type[Encoder] | str | None = None,
        augmentation: type[Augmentation] | str | None = None,
    ) -> Self:
        """Build the task that these configs describe. Your Trainer and loader replace theirs.

        Args:
            configs: Shipped configs' names or YAML files. Later ones override earlier ones.
            overrides: Settings by their dotted keys, such as `{"model.optimizer.lr": 3e-4}`.
            data: A DataModule to take the classes, parts, channels, up axis and scale from.
            classes: Without `data`: a classifier's classes or a segmenter's categories, as a
                number or as names.
            parts: Without `data`: a segmenter's part labels, as a number, a list, or a list for
                each category.
            objective: Your own objective, as a class or an import path.
            encoder: Your own encoder, likewise.
            augmentation: Your own augmentation, likewise.
        """
        plugins = {"objective": objective, "encoder": encoder, "augment": augmentation}
        overrides = flatten(overrides or {})
        if data is not None and data.config.up_axis == "any":  # which may choose the encoder
            overrides.setdefault("data.up_axis", "any")
        settings = settings_for_script(cls, configs, overrides, plugins)
        preprocessing = settings.preprocessing
        codes = settings.data_config.class_codes
        is_for_scenes = preprocessing.voxel_size is not None
        has_labels = classes is not None or parts is not None

        if data is not None:
            require(not has_labels, "`data` already tells the classes and parts.")
            if data.config.channels is not None:  # they take the place of the configs'
                preprocessing = replace(preprocessing, channels=settings.trained_channels)
            splits = data.open(preprocessing, codes, is_new=is_for_scenes)
            preprocessing = splits.preprocessing
            labels = splits.class_names, splits.parts
        elif is_for_scenes:
            require(not has_labels, "The classes of scenes are data.classes.")
            codes = with_rest(codes) if codes else {}  # the data may hold points of no class
            labels = tuple(codes), tuple(codes.values()) or None
        else:
            labels = given_labels(classes, parts)
        return build_task(settings, preprocessing, labels)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | PathLike[str],
        map_location: str | torch.device | None = "cpu",
        *,
        objective: type[Objective] | str | None = None,
        encoder: type[Encoder] | str | None = None,
        augmentation: type[Augmentation] | str | None = None,
        overrides: Mapping[str, Any] | None = None,
        strict: bool | None = True,
        **arguments: Any,
    ) -> Self:
        """The task as it was saved. Unlike Lightning's method, this imports nothing by itself.

        So classes of your own must be named again: an optimizer or a scheduler in `overrides`.
        Further `arguments` replace the saved arguments of the constructor. With `strict=False`,
        weights that only the file or only the task has give a warning in place of an error.
        """
        plugins = {"objective": objective, "encoder": encoder, "augment": augmentation}
        given_again = [f"model.{name}" for name in arguments]
        settings = settings_for_script(
            cls, (), overrides or {}, plugins, checkpoint_path, given_again
        )
        assert settings.checkpoint is not None
        saved = settings.checkpoint.manifest
        labels = saved.class_names, saved.parts
        task = build_task(settings, saved.preprocessing, labels, strict is not False, **arguments)
        return task.to(map_location or "cpu")

    # Weights and checkpoints

    def load_weights(self, checkpoint: ModelFile, strict: bool = True) -> None:
        self.seen = checkpoint.seen
        self.teacher_updates = checkpoint.teacher_updates
        if not strict:
            self._load_what_fits(checkpoint)
            return
        try:
            for name, module in self.named_children():
                checkpoint.load_into(module, name)
        except UserError as error:
            raise UserError(f"{error}{self._changes_since(checkpoint)}") from error
        loose = [name for name in self.state_dict() if "." not in name]  # of a user's subclass
        for name in loose:
            require(name in checkpoint.weights, f"{checkpoint.path}: lacks the weight {name}.")
        self.load_state_dict({name: checkpoint.weights[name] for name in loose}, strict=False)

    def _load_what_fits(self, checkpoint: ModelFile) -> None:
        try:
            missing, unexpected = self.load_state_dict(checkpoint.weights, strict=False)
        except RuntimeError as error:  # as in torch, a weight of another shape is an error
            raise UserError(f"{checkpoint.path}: {' '.join(str(error).split()):.400}") from error
        if missing:
            warn(f"{checkpoint.path}: lacks these weights, which stay new: {', '.join(missing)}.")
        if unexpected:
            warn(f"{checkpoint.path}: has weights that the task lacks: {', '.join(unexpected)}.")

    def _changes_since(self, checkpoint: ModelFile) -> str:
        changed = []
        for key, value in flatten({"model": self._config_as_dict()}).items():
            if frozen(checkpoint.settings.get(key, value)) != frozen(value):
                changed.append(key)
        return f" These settings differ from its own: {', '.join(changed)}." if changed else ""

    def to_model(self, teacher: bool = False) -> Model:
        """A copy of the current weights for inference, on the CPU and with any adapters merged.

        With `teacher`, it has the EMA teacher's weights in place of the student's.
        """
        file = replace(self._as_file(), seen=self.seen_so_far())
        return build(file.with_teacher() if teacher else file)

    def _as_file(self) -> ModelFile:
        weights = {name: weight.cpu() for name, weight in self.state_dict().items()}
        return ModelFile(Path(type(self).__name__), "task", self.manifest, weights)

    def _config_as_dict(self) -> dict[str, Any]:
        return {name: _as_data(value) for name, value in vars(self.config).items()}

    def stored_settings(self) -> Flat:
        """Ours, and those that a subclass has kept with `save_hyperparameters`."""
        arguments = self._config_as_dict()
        further = constructor_parameters(type(self)).keys() - {"_blueprint", *arguments}
        for name, value in self.hparams.items():
            if name in further and _is_json(_as_data(value)):
                arguments[name] = _as_data(value)
        stock_classes = dict.fromkeys(STOCK_CLASSES) | self.blueprint.stock_classes
        settings = flatten({"task": self.name, "model": arguments, **stock_classes})
        return json.loads(json.dumps(settings))  # with lists for tuples, which YAML would tag

    @property
    def hparams_initial(self) -> AttributeDict:
        """What Lightning hands to its loggers."""
        hparams = AttributeDict(self.stored_settings())
        if "PL_GLOBAL_SEED" in os.environ:
            hparams["seed_everything"] = int(os.environ["PL_GLOBAL_SEED"])
        return hparams

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning would import the classes that these name, so the settings are stored as text.
        # A DataModule's may also hold objects, which would make the whole file unsafe to open.
        for owner in (LightningModule, LightningDataModule):
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_KEY, None)
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_NAME, None)
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)
        seen = self.seen_so_far()
        checkpoint[MANIFEST_KEY] = self.manifest.to_json(seen.needs_format_5)
        checkpoint[SETTINGS_KEY] = json.dumps(self.stored_settings())
        checkpoint[SEEN_KEY] = seen.to_tensors()
        checkpoint[UPDATES_KEY] = self.teacher_updates

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade(checkpoint)
        self.seen = TrainingRecord.from_tensors(checkpoint.get(SEEN_KEY, {}), "The checkpoint")
        self.teacher_updates = checkpoint.get(UPDATES_KEY, 0)
        if MANIFEST_KEY in checkpoint:
            self._require_same_meaning(checkpoint[MANIFEST_KEY])

    def _require_same_meaning(self, stored_manifest: str) -> None:
        """Weights that fit may still have been trained for other classes, or other scalings."""
        encoder = self.config.encoder.name
        saved = Manifest.from_json(stored_manifest, Path("The checkpoint"), encoder)
        current = self.manifest
        require(
            (saved.class_names, saved.parts) == (current.class_names, current.parts),
            f"The checkpoint has the classes {', '.join(saved.class_names)}, but the task has "
            f"{', '.join(current.class_names)}, or other parts. Use load_from_checkpoint.",
        )
        if saved.preprocessing.channel_names == self.preprocessing.channel_names:
            preprocessing = replace(self.preprocessing, channels=saved.preprocessing.channels)
            self.manifest = replace(current, preprocessing=preprocessing)


def build_task(
    settings: Settings,
    preprocessing: Preprocessing,
    labels: Labels,
    strict: bool = True,
    **arguments: Any,
) -> Any:
    """The task that `settings` name, for data that has had this preprocessing."""
    class_names, parts = labels
    stock_classes = settings.stock_classes()
    blueprint = Blueprint(preprocessing, class_names, parts, settings.pretrained, stock_classes)
    checkpoint = settings.checkpoint
    if settings.layers.data_class is not DataModule and labels == ((), None):
        blueprint = replace(blueprint, awaits_labels=checkpoint is None)
    if checkpoint is not None:
        blueprint = replace(blueprint, layers=checkpoint.manifest.layers)
    arguments = settings.model_arguments() | arguments
    task = settings.layers.task_class(**arguments, _blueprint=blueprint)
    if checkpoint is not None:
        checkpoint.require_same_head(task.manifest)
        task.load_weights(checkpoint, strict)
    return task


def _require_our_hooks(task: type) -> None:
    """Lightning's own hooks do nothing, so it is an easy mistake not to call the base class's."""
    for cls in task.__mro__[: task.__mro__.index(BuildableTask)]:
        for hook in ("setup", "on_save_checkpoint", "on_load_checkpoint"):
            is_users = hook in vars(cls) and not cls.__module__.startswith("point2vec.")
            if is_users:
                names_used = inspect.unwrap(vars(cls)[hook]).__code__.co_names
                require(hook in names_used, f"{cls.__name__}.{hook} must call super().{hook}.")


def _read_pretrained(path: str | None, encoder: EncoderConfig) -> ModelFile | None:
    if path is None:
        return None
    return read_model_file(path, None if encoder.name in ENCODERS.built_in else encoder.name)


def _as_data(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
