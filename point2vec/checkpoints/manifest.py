"""The JSON that lets stored weights rebuild their model. docs/checkpoints.md defines it."""

import json
import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from point2vec.channels import Channel, count_columns
from point2vec.datasets.catalog import Parts
from point2vec.datasets.config import DataConfig
from point2vec.datasets.description import DataDescription
from point2vec.datasets.preparation import SCENE_SCALE, Preprocessing
from point2vec.errors import UserError, require
from point2vec.nn.encoder import ENCODERS, Encoder, EncoderConfig, TransformerEncoderConfig
from point2vec.nn.heads import Classifier, ClassifierConfig, Segmenter, SegmenterConfig
from point2vec.nn.scene_head import SceneHead, SceneHeadConfig
from point2vec.settings import checked, from_dict

FORMAT_VERSION = 2
MANIFEST_KEY = "point2vec_manifest"
RUN_KEY = "point2vec_run"
SETTINGS_KEY = "point2vec_settings"
_BYTES_OF_KEYS = 500  # at least, for the names of one block's weights
_HEADS: dict[str, Any] = {
    "pretrain": None,
    "classify": ClassifierConfig,
    "segment": SegmenterConfig,
    "segment_scenes": SceneHeadConfig,
}


@dataclass(frozen=True)
class Manifest:
    task: str
    encoder: EncoderConfig
    preprocessing: Preprocessing
    head: ClassifierConfig | SegmenterConfig | SceneHeadConfig | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None

    def __post_init__(self) -> None:
        require(
            max(self.encoder.num_patches, self.encoder.patch_size) <= self.preprocessing.num_points,
            "num_patches and patch_size must not exceed num_points.",
        )
        require(self.head is None or self.class_names, "a head needs class_names.")
        require(
            self.task == "pretrain" or self.is_for_scenes == (self.task == "segment_scenes"),
            "Scenes and objects have tasks of their own. For tiles, use -c segment_scenes; for "
            "objects, leave data.voxel_size out.",
        )
        if self.task in ("segment", "segment_scenes"):
            parts = self.parts or ()
            require(
                len(parts) == len(self.class_names) and all(parts), "each category needs its parts."
            )
            require(all(0 <= x < 2**31 for own in parts for x in own), "a part is out of range.")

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

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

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
            head = _HEADS[values["task"]]
            return cls(
                values["task"],
                _encoder_config(values["encoder"], encoder),
                _preprocessing(**values["preprocessing"]),
                head and from_dict(head, values["head"]),
                checked("class_names", values["class_names"], tuple[str, ...]),
                checked("parts", values["parts"], Parts | None),
            )
        except (
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            cause = str(error if isinstance(error, UserError) else repr(error)).removesuffix(".")
            is_whole = isinstance(error, _WrongEncoder)
            message = f"{path}: {'' if is_whole else 'its manifest cannot be used: '}{cause}."
            raise UserError(message) from error

    def describe_data(self) -> DataDescription:
        how = self.preprocessing
        return DataDescription(
            how.up_axis,
            how.scale,
            self.class_names,
            self.parts,
            how.channels,
            how.voxel_size,
            how.drop_strays,
        )

    @property
    def first_codes(self) -> list[int]:
        """For scenes: the code as which each class is written."""
        return [codes[0] for codes in self.parts or ()]

    def data_config(self) -> DataConfig:
        """The settings with which data is opened for this model."""
        how, classes = self.preprocessing, None
        if self.task == "segment_scenes":
            classes = dict[str, Any](zip(self.class_names, self.parts or (), strict=True))
        return DataConfig(
            up_axis=how.up_axis,
            scale=None if self.is_for_scenes else how.scale,
            channels=how.channel_names,
            voxel_size=how.voxel_size,
            classes=classes,
            drop_strays=how.drop_strays,
        )

    def least_weights(self) -> float:
        """A lower bound on the model's size, known without building it."""
        config, head = self.encoder, self.head
        count: float = config.dim
        if isinstance(config, TransformerEncoderConfig):
            hidden, features, wide = config.pointnet_widths
            count = hidden * features + (features + config.dim) * wide
            count += config.position_width * config.dim
            count += config.depth * (config.dim**2 * (4 + config.mlp_ratio) + _BYTES_OF_KEYS)
        if isinstance(head, ClassifierConfig):
            width = head.width if head.kind == "mlp" else 1
            count += width**2 + width * len(self.class_names)
        elif isinstance(head, SegmenterConfig):
            labels = len({label for own in self.parts or () for label in own})
            count += head.width**2 / 2 + (head.width / 2 + len(self.class_names) / 8) * labels
        elif isinstance(head, SceneHeadConfig):
            count += head.depth * (head.width**2 + _BYTES_OF_KEYS) + head.width * len(
                self.class_names
            )
        return count + count_columns(self.preprocessing.channels)

    def build_head(self, encoder: Encoder) -> nn.Module | None:
        if isinstance(self.head, ClassifierConfig):
            return Classifier(self.head, encoder.width, len(self.class_names))
        if isinstance(self.head, SegmenterConfig):
            return Segmenter(self.head, encoder.width, len(encoder.blocks), self.parts or ())
        if isinstance(self.head, SceneHeadConfig):
            columns = count_columns(self.preprocessing.channels)
            return SceneHead(
                self.head, encoder.width, columns, len(self.class_names), 1 / SCENE_SCALE
            )
        return None


class _WrongEncoder(UserError):
    """The file is fine, and the caller has not named its encoder."""


def _preprocessing(channels: Iterable[dict[str, Any]] = (), **values: Any) -> Preprocessing:
    scaled = tuple(from_dict(Channel, channel) for channel in channels)
    return replace(from_dict(Preprocessing, values), channels=scaled)


def _encoder_config(values: dict[str, Any], given: str | None) -> EncoderConfig:
    name = values.get("name", ENCODERS.default)  # format 1 has none
    if name in ENCODERS.built_in and given not in (None, name):
        raise _WrongEncoder(f"its encoder is the built-in {name}, not {given}")
    if name not in ENCODERS.built_in and given in (None, *ENCODERS.built_in):
        raise _WrongEncoder(
            f"its encoder is the class {name}, and a file never makes point2vec import anything. "
            f"If you trust that class, name it: --encoder {shlex.quote(name)} (in fit, validate, "
            "test and fewshot, --model.encoder.name), or encoder=... in Python"
        )
    name = given or name  # the class may have moved since
    return from_dict(ENCODERS.config_class(name), {**values, "name": name})
