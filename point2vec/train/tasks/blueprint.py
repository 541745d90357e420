"""What a task is built for, beside its settings: its data, and the weights that it starts from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from point2vec.cloud import Parts
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.loading import ModelFile
from point2vec.nn.encoder import DROPOUTS, EncoderConfig, TransformerEncoderConfig
from point2vec.utils.errors import require

Labels = tuple[tuple[str, ...], Parts | None]  # the classes' names, and each one's parts


@dataclass(frozen=True)
class Blueprint:
    """`from_config` and the command line know all this before they build a task.

    A task that is constructed directly starts from defaults, and learns the rest from its data.
    """

    preprocessing: Preprocessing
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None
    pretrained: ModelFile | None = None
    stock_classes: dict[str, Any] = field(default_factory=dict)  # --optimizer and --lr_scheduler
    awaits_labels: bool = False  # a user's DataModule may learn its classes in `setup`
    layers: tuple[int, ...] | None = None  # as in the manifest


def default_blueprint(pretrained: ModelFile | None) -> Blueprint:
    preprocessing = Preprocessing() if pretrained is None else pretrained.manifest.preprocessing
    return Blueprint(preprocessing, pretrained=pretrained)


def encoder_for(pretrained: ModelFile, encoder: EncoderConfig) -> EncoderConfig:
    """The file's architecture, unless `encoder` describes one. Dropout rates belong to the run."""
    if not isinstance(encoder, TransformerEncoderConfig):
        return encoder
    dropouts = {name: getattr(encoder, name) for name in DROPOUTS}
    if encoder != TransformerEncoderConfig(**dropouts):
        return encoder
    return replace(pretrained.manifest.encoder, **dropouts)


def given_labels(classes: Any, parts: Any) -> Labels:
    """The classes and parts as a user gives them: as numbers, or as lists."""
    require(not isinstance(classes, str), "`classes` must be a number or a list of names.")
    names: tuple[str, ...] = ()
    if classes is not None:
        names = tuple(str(name) for name in _listed(classes))
    require(len(set(names)) == len(names), "`classes` has a name twice.")
    if parts is None:
        return names, None

    label_lists = _listed(parts)
    is_shared = all(isinstance(label, Integral) for label in label_lists)  # by all categories
    if is_shared:
        label_lists = [label_lists] * max(len(names), 1)
    elif not names:
        names = tuple(str(number) for number in range(len(label_lists)))
    require(
        len(label_lists) == max(len(names), 1) and all(len(labels) for labels in label_lists),
        "`parts` needs a list of labels for each category.",
    )
    sorted_lists = [sorted(int(label) for label in labels) for labels in label_lists]
    return names, tuple(tuple(labels) for labels in sorted_lists)


def _listed(count_or_items: Integral | Iterable[Any]) -> list[Any]:
    if isinstance(count_or_items, Integral):
        return list(range(int(count_or_items)))
    return list(count_or_items)
