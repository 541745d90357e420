"""What a model remembers of its training data, and the mistakes that this prevents.

Fingerprints keep a cloud that was trained on from being scored as held out. A sample of the
embeddings shows when clouds are read with another up axis than the training clouds were, and
when a cloud is unlike all of them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import SIZE, SIZE_WIDTH, STANDARD, Cloud
from point2vec.data.batches import make_batch
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.unknown import Unknown, decoy_clouds
from point2vec.utils.errors import UserError, require, warn

T = TypeVar("T")
PREFIX = "seen."
MOST_EMBEDDINGS = 1024
AT_ONCE = 32  # clouds that are embedded together
_SINCE_FORMAT_4 = "decoys", "is_early"
_SINCE_FORMAT_5 = (
    "trained_sketches",
    "trained_footprints",
    "validated_sketches",
    "validated_footprints",
    "turned",
)
_AXIS_SAMPLE = 32  # clouds that are tried with the other up axis
# Upright shapes fail the test about once in twelve, so a few can only be warned of.
_FEWEST_TO_REFUSE = 5
_LEAST_NEARER = 0.7  # fraction of the clouds that are nearer to the training clouds when turned
_LEAST_CHANGED = 0.2  # fraction that also get another class
_LEAST_TO_WARN = 0.25


def spread_out(clouds: Sequence[T]) -> Sequence[T]:
    """The clouds on which to check the up axis. Neighbours in the list may be of one class."""
    step = math.ceil(len(clouds) / _AXIS_SAMPLE)
    return clouds[::step]


def of_every_class(labels: np.ndarray) -> np.ndarray:
    """The rows to remember: the classes take turns, so that a rare one is not left out."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    sorted_labels = labels[by_class]
    class_starts = sorted_labels.searchsorted(sorted_labels)
    rank_in_class = np.arange(len(labels)) - class_starts
    chosen = rank_in_class.argsort(kind="stable")[:MOST_EMBEDDINGS]
    return np.sort(by_class[chosen])


def _no_embeddings() -> np.ndarray:
    return np.empty((0, 0), np.float16)


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    trained: Fingerprints = field(default_factory=Fingerprints)  # empty if they are not known
    validated: Fingerprints = field(default_factory=Fingerprints)
    embeddings: np.ndarray = field(default_factory=_no_embeddings)
    decoys: np.ndarray = field(default_factory=_no_embeddings)  # see Unknown
    # Whether the embeddings and decoys are from an early block. In later blocks, fine-tuning draws
    # its clouds so close together that new clouds of the same classes would be unknown.
    is_early: np.ndarray = field(default_factory=lambda: np.array(False))
    turned: np.ndarray = field(default_factory=_no_embeddings)  # of the same clouds on their side

    def after(self, trained: Fingerprints, validated: Fingerprints) -> Self:
        """The record after also training and validating on clouds with these fingerprints."""
        all_trained = self.trained.union(trained)
        all_validated = self.validated.union(validated)
        return replace(self, trained=all_trained, validated=all_validated)

    @torch.no_grad()
    def with_embeddings(
        self,
        embeddings: np.ndarray,
        sized: Iterable[np.ndarray] | None,
        embed: Callable[[Tensor], Tensor],
        preprocessing: Preprocessing,
        is_early: bool = False,
    ) -> Self:
        """The record with these training clouds' embeddings, and with those of decoys.

        `sized` are the same clouds' prepared points, or None if the encoder is blind to size.
        """
        radii = None
        if sized is not None:
            radii = _radii(embeddings, sized, preprocessing)
        decoys = _embed_decoys(embed, radii, preprocessing)
        known = embeddings.astype(np.float16)
        return replace(self, embeddings=known, decoys=decoys, is_early=np.array(is_early))

    def unknown(self, width: int) -> Unknown | None:
        """The detector for a classifier whose embeddings have this width before any sizes."""
        decoy_count, decoy_width = self.decoys.shape
        if not decoy_count:
            return None
        known_count, known_width = self.embeddings.shape
        counts_fit = 0 < known_count <= MOST_EMBEDDINGS and decoy_count <= MOST_EMBEDDINGS
        widths_fit = decoy_width == width <= known_width
        require(
            counts_fit and widths_fit, "The model's seen.embeddings or seen.decoys are damaged."
        )
        return Unknown(self.embeddings, self.decoys)

    def _arrays(self) -> dict[str, np.ndarray]:
        """By the names under which they are stored."""
        arrays = {}
        for name, value in vars(self).items():
            if isinstance(value, Fingerprints):
                arrays[name] = value.hashes
                arrays[f"{name}_sketches"] = value.sketches
                arrays[f"{name}_footprints"] = value.footprints
            else:
                arrays[name] = value
        return arrays

    @property
    def needs_format_5(self) -> bool:
        arrays = self._arrays()
        return any(len(arrays[name]) for name in _SINCE_FORMAT_5)

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, values in self._arrays().items():
            if name not in _SINCE_FORMAT_5 or len(values):
                tensors[PREFIX + name] = torch.tensor(values)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any], path: Path | str) -> Self:
        arrays: dict[str, Any] = cls()._arrays()
        if not any(PREFIX + name in tensors for name in arrays):
            return cls()
        for name, blank in arrays.items():
            key = PREFIX + name
            if key not in tensors and name in _SINCE_FORMAT_4 + _SINCE_FORMAT_5:
                continue
            tensor = tensors.get(key)
            if not _is_like(tensor, torch.tensor(blank)):
                raise UserError(f"{path}: is damaged: its {key} is missing or of another type.")
            arrays[name] = tensor.cpu().numpy()
        for name in ("trained", "validated"):
            sketches = arrays.pop(f"{name}_sketches")
            footprints = arrays.pop(f"{name}_footprints")
            arrays[name] = Fingerprints(arrays[name], sketches, footprints)
            require(arrays[name].are_well_formed(), f"{path}: its {PREFIX}{name} are damaged.")
        return cls(**arrays)

    def check_up_axis(
        self, as_read: Tensor, turned: Tensor, differs: Tensor, axes: tuple[str, str]
    ) -> None:
        """Compare the same clouds' embeddings under two up axes.

        `differs` says for each cloud whether the two axes give it different classes.
        """
        known = torch.tensor(self.embeddings).to(as_read)
        require(known.shape[1] == as_read.shape[1], "The model's seen.embeddings are damaged.")
        distance_as_read = torch.cdist(as_read, known).amin(1)
        distance_turned = torch.cdist(turned, known).amin(1)
        is_nearer = (distance_turned < distance_as_read).cpu().numpy()
        is_changed = is_nearer & differs.cpu().numpy()

        count = len(differs)
        read, other = axes
        finding = f"read with {read} up, but look more like the training clouds with {other} up"
        remedy = f"Use --up_axis {other}, which is --data.up_axis in `test` and up_axis= in Python."
        is_clear = is_nearer.mean() >= _LEAST_NEARER and is_changed.mean() >= _LEAST_CHANGED
        require(
            not is_clear or count < _FEWEST_TO_REFUSE,
            f"{is_nearer.sum()} of {count} clouds were {finding}. {remedy} If {read} is "
            "right, the training files were not read with their own up axis: train again with "
            "it. To skip this check, name the axis that the model was trained with.",
        )
        if is_changed.mean() >= _LEAST_TO_WARN:
            changed = f"{is_changed.sum()} of {count} cloud(s)"
            warn(f"{changed} were {finding}, which gives another class. {remedy}")


def _is_like(value: object, blank: Tensor) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor):
        return False
    return value.dtype == blank.dtype and value.ndim == blank.ndim


def _radii(
    embeddings: np.ndarray, clouds: Iterable[np.ndarray], preprocessing: Preprocessing
) -> np.ndarray:
    """The training clouds' radii, in the unit of their files."""
    if not preprocessing.scale:
        log_radii = embeddings[:, -SIZE_WIDTH].astype(float)
        return np.exp(log_radii)
    scaled_radii = []
    for points in clouds:
        distances = np.linalg.norm(points[:, :3], axis=1)
        scaled_radii.append(distances.max())
    # The bounds are well within what `prepare` accepts.
    return preprocessing.scale * np.clip(scaled_radii, 1 / 50, 50)


def _embed_decoys(
    embed: Callable[[Tensor], Tensor], radii: np.ndarray | None, preprocessing: Preprocessing
) -> np.ndarray:
    """The embeddings of clouds of noise, in float16 and without their sizes."""
    has_size = SIZE in preprocessing.channel_names
    channels = (STANDARD[SIZE],) if has_size else ()
    for_decoys = replace(preprocessing, up_axis="y", drop_strays=False, channels=channels)
    clouds = []
    for points in decoy_clouds(preprocessing.num_points, radii):
        clouds.append(for_decoys.prepare(Cloud(points), ""))
    batch = make_batch(clouds, preprocessing.num_points)
    samples, _ = preprocessing.sample(batch.inputs(preprocessing))
    pieces = [preprocessing.over_poses(embed, piece) for piece in samples.split(AT_ONCE)]
    embeddings = torch.cat(pieces)
    if has_size:
        embeddings = embeddings[:, :-SIZE_WIDTH]
    return embeddings.half().cpu().numpy()
