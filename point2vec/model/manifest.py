"""The stored format: the manifest from which a network is built, and upgrading older files.

docs/models.md defines it.
"""

import json
import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

from point2vec.cloud import Channel, Parts, count_columns
from point2vec.data.preprocessing import SCENE_SCALE, Preprocessing
from point2vec.nn.encoder import Encoder, EncoderConfig
from point2vec.nn.encoders import ENCODERS, build_encoder
from point2vec.nn.features import (
    LayeredClassifier,
    LayeredRegressor,
    LayerNumbers,
    choose_layers,
    total_width,
)
from point2vec.nn.heads import (
    Classifier,
    ClassifierConfig,
    Regressor,
    Segmenter,
    SegmenterConfig,
    check_class_token,
)
from point2vec.nn.scene_head import SceneHead, SceneHeadConfig
from point2vec.utils.errors import UserError, require
from point2vec.utils.settings import checked, from_dict

FORMAT_VERSION = 5
_FORMAT_WITHOUT_LAYERS = 4
MANIFEST_KEY = "point2vec_manifest"
RUN_KEY = "point2vec_run"
SETTINGS_KEY = "point2vec_settings"
SEEN_KEY = "point2vec_seen"
UPDATES_KEY = "point2vec_teacher_updates"
BEST_KEY = "point2vec_best"  # only in memory; a run keeps it in best.json
_HEADS: dict[str, Any] = {
    "pretrain": None,
    "classify": ClassifierConfig,
    "regress": ClassifierConfig,
    "segment": SegmenterConfig,
    "segment_scenes": SceneHeadConfig,
}
_HEAD_SETTINGS_OF_FORMAT_5 = "far_view", "vegetation_heights", "bump_height"
_SCENE_HEAD_OF_FORMAT_4 = {"width", "neighbours", "depth", "dropout", "wide_view"}
_BAD_JSON_ERRORS = ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError


@dataclass(frozen=True)
class Manifest:
    """All that is needed to build a network and to use it, in plain JSON."""

    task: str
    encoder: EncoderConfig
    preprocessing: Preprocessing
    head: ClassifierConfig | SegmenterConfig | SceneHeadConfig | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None
    layers: LayerNumbers = None  # that the embedding pools and the head reads, if not the last

    def __post_init__(self) -> None:
        least_points = max(self.encoder.num_patches, self.encoder.patch_size)
        require(
            least_points <= self.preprocessing.num_points,
            "num_patches and patch_size must not exceed num_points.",
        )
        require(self.head is None or self.class_names, "a head needs class_names.")
        for channel in self.preprocessing.channels:
            require(
                channel.width,
                f"data.channels names {channel.name}, but no training file has such a field to "
                "take its scale from. `point2vec inspect FILE` lists a file's fields. In "
                "Python, give from_config `data=`.",
            )
        require(
            self.task == "pretrain" or self.is_for_scenes == (self.task == "segment_scenes"),
            "Scenes and objects have tasks of their own. For tiles, use -c segment_scenes; for "
            "objects, leave data.voxel_size out.",
        )
        if self.task in ("segment", "segment_scenes"):
            parts = self.parts or ()
            has_parts = len(parts) == len(self.class_names) and all(parts)
            require(has_parts, "each category needs its parts.")
            for label in chain.from_iterable(parts):
                require(0 <= label < 2**31, "a part is out of range.")
        if self.layers is not None:
            pools_patches = (
                isinstance(self.head, ClassifierConfig) and self.head.pooling == "max+mean"
            )
            require(
                not self.is_for_scenes and (self.head is None or pools_patches),
                "this kind of model cannot have `layers`.",
            )

    def build(self) -> tuple[Encoder, Any]:
        """The untrained network, for a task and a `Model` alike: the encoder, and any head."""
        columns = count_columns(self.preprocessing.channels)
        encoder = build_encoder(self.encoder, columns)
        if self.layers is None:
            return encoder, self._build_head(encoder)
        choose_layers(self.layers, encoder)  # a stored file may name layers that it lacks
        return encoder, self._build_layered_head(encoder, self.layers)

    def _build_layered_head(self, encoder: Encoder, layers: tuple[int, ...]) -> Any:
        if not isinstance(self.head, ClassifierConfig):
            return None
        width = total_width(encoder, layers)
        channels = self.preprocessing.channels
        head: LayeredClassifier
        if self.task == "regress":
            head = LayeredRegressor(self.head, width, channels)
        else:
            head = LayeredClassifier(self.head, width, len(self.class_names), channels)
        head.read_layers(encoder, layers)
        return head

    def _build_head(self, encoder: Encoder) -> Any:
        head = self.head
        classes = len(self.class_names)
        channels = self.preprocessing.channels
        if isinstance(head, ClassifierConfig):
            check_class_token(head, encoder)
            if self.task == "regress":
                return Regressor(head, encoder.width, channels)
            return Classifier(head, encoder.width, classes, channels)
        if isinstance(head, SegmenterConfig):
            layout = encoder.measure_layout()
            return Segmenter(head, layout.block_widths, self.parts or ())
        if isinstance(head, SceneHeadConfig):
            columns = count_columns(channels)
            return SceneHead(head, encoder.width, columns, classes, 1 / SCENE_SCALE)
        return None

    @property
    def scene_classes(self) -> dict[str, Any] | None:
        """Each class's codes, as in `data.classes`."""
        if self.task != "segment_scenes":
            return None
        return dict(zip(self.class_names, self.parts or (), strict=True))

    @property
    def is_for_scenes(self) -> bool:
        return self.preprocessing.voxel_size is not None

    def require_objects(self, job: str) -> None:
        require(
            not self.is_for_scenes,
            f"{job} is for single objects, and this is a model of scenes. It gives results for "
            "each point: use `predict`, `embed --per point` or `visualize`, or in Python "
            "`segment` or `embed_points`.",
        )

    def to_json(self, needs_format_5: bool = False) -> str:
        """In the oldest format that can hold its file. Receipts of `predict` keep its digest."""
        values = {"format_version": FORMAT_VERSION, **asdict(self)}
        head = values["head"] or {}
        uses_newer_head = any(head.get(name) for name in _HEAD_SETTINGS_OF_FORMAT_5)
        if self.layers is None and not needs_format_5 and not uses_newer_head:
            values["format_version"] = _FORMAT_WITHOUT_LAYERS
            del values["layers"]
            for name in _HEAD_SETTINGS_OF_FORMAT_5:
                head.pop(name, None)
        return json.dumps(values)

    @classmethod
    def from_json(cls, text: str, path: Path, encoder: str | None = None) -> Self:
        """`encoder` is the name of a user's class that the caller has admitted."""
        try:
            values = json.loads(text)
            version = values["format_version"]
            require(
                version <= FORMAT_VERSION,
                f"it has format version {version}, and this point2vec reads up to "
                f"{FORMAT_VERSION}. Upgrade point2vec",
            )
            upgrade(values)
            head_class = _HEADS[values["task"]]
            return cls(
                task=values["task"],
                encoder=_encoder_config(values["encoder"], encoder),
                preprocessing=_preprocessing(**values["preprocessing"]),
                head=from_dict(head_class, values["head"]) if head_class else None,
                class_names=checked("class_names", values["class_names"], tuple[str, ...]),
                parts=checked("parts", values["parts"], Parts | None),
                layers=checked("layers", values.get("layers"), LayerNumbers),  # since format 5
            )
        except _WrongEncoder as error:
            raise UserError(f"{path}: {error}.") from error
        except _BAD_JSON_ERRORS as error:
            cause = str(error) if isinstance(error, UserError) else repr(error)
            cause = cause.removesuffix(".")
            raise UserError(f"{path}: its manifest cannot be used: {cause}.") from error


class _WrongEncoder(UserError):
    """The file is fine, and the caller has not named its encoder."""


def _preprocessing(channels: Iterable[dict[str, Any]] = (), **values: Any) -> Preprocessing:
    scaled = tuple(from_dict(Channel, channel) for channel in channels)
    return replace(from_dict(Preprocessing, values), channels=scaled)


def _encoder_config(values: dict[str, Any], admitted: str | None) -> EncoderConfig:
    name = values.get("name", ENCODERS.default)
    if name in ENCODERS.built_in and admitted not in (None, name):
        raise _WrongEncoder(f"its encoder is the built-in {name}, not {admitted}")
    if name not in ENCODERS.built_in and admitted in (None, *ENCODERS.built_in):
        raise _WrongEncoder(
            f"its encoder is the class {name}, and a file never makes point2vec import anything. "
            f"If you trust that class, name it: --encoder {shlex.quote(name)} (in fit, validate, "
            "test and fewshot, --model.encoder.name), or encoder=... in Python"
        )
    name = admitted or name  # the class may have moved since
    return from_dict(ENCODERS.config_class(name), {**values, "name": name})


def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """Bring a manifest, a checkpoint's contents or settings by dotted key up to date in place."""
    if stored.get("format_version", FORMAT_VERSION) < 3:
        preprocessing = stored["preprocessing"]
        # False was the default then, and not the user's choice.
        preprocessing["drop_strays"] = preprocessing.get("drop_strays") or None
        # A head may have been trained on LAS files that lay on their side.
        preprocessing["las_is_z_up"] = stored["task"] == "pretrain"
    stored.pop("model.fix_estimated_stepping_batches", None)  # it never had an effect
    _upgrade_starting_model(stored)
    if RUN_KEY in stored:
        _upgrade_run(stored)
    if SETTINGS_KEY in stored:
        settings = json.loads(stored[SETTINGS_KEY])
        stored[SETTINGS_KEY] = json.dumps(upgrade(settings))
    return stored


def _upgrade_starting_model(settings: dict[str, Any]) -> None:
    """Settings that were saved in format 4 fit the airborne model of that time, and no other."""
    start = "model.pretrained_ckpt_path"
    head = "model.head."
    head_keys = {key.removeprefix(head) for key in settings if key.startswith(head)}
    if settings.get(start) == "point2vec-airborne" and head_keys == _SCENE_HEAD_OF_FORMAT_4:
        settings[start] = "point2vec-airborne-0.3"


def _upgrade_run(checkpoint: dict[str, Any]) -> None:
    run = json.loads(checkpoint[RUN_KEY])
    run["settings"] = upgrade({"model.optimizer.name": "adamw"} | run["settings"])
    run["from_files"] = upgrade(run["from_files"])
    checkpoint[RUN_KEY] = json.dumps(run)
    is_format_1 = SETTINGS_KEY not in checkpoint
    if is_format_1:
        checkpoint[BEST_KEY] = run.get("best", {})
        if checkpoint.get("lr_schedulers") == []:
            checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]
