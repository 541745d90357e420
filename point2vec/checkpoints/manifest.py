"""The JSON that lets stored weights rebuild their model. docs/checkpoints.md defines it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from point2vec.datasets.catalog import Parts
from point2vec.datasets.preparation import Preprocessing
from point2vec.errors import UserError, require
from point2vec.nn.classifier import Classifier, ClassifierConfig
from point2vec.nn.encoder import EncoderConfig
from point2vec.nn.segmenter import Segmenter, SegmenterConfig
from point2vec.nn.transformer_encoder import TransformerEncoderConfig
from point2vec.settings import from_dict, frozen

FORMAT_VERSION = 1
MANIFEST_KEY = "point2vec_manifest"
RUN_KEY = "point2vec_run"
_HEADS: dict[str, Any] = {
    "pretrain": None,
    "classify": ClassifierConfig,
    "segment": SegmenterConfig,
}


@dataclass(frozen=True)
class Manifest:
    task: str
    encoder: EncoderConfig
    preprocessing: Preprocessing
    head: ClassifierConfig | SegmenterConfig | None = None
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str, path: Path) -> Self:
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
                from_dict(TransformerEncoderConfig, values["encoder"]),
                from_dict(Preprocessing, values["preprocessing"]),
                head and from_dict(head, values["head"]),
                frozen(values["class_names"]),
                frozen(values["parts"]),
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = error if isinstance(error, UserError) else repr(error)
            raise UserError(f"{path}: its manifest cannot be used: {cause}.") from error

    def build_head(self) -> nn.Module | None:
        if isinstance(self.head, ClassifierConfig):
            return Classifier(self.head, self.encoder.dim, len(self.class_names))
        if isinstance(self.head, SegmenterConfig):
            return Segmenter(self.head, self.encoder.dim, self.encoder.depth, self.parts or ())
        return None
