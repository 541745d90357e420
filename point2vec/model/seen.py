"""What a model remembers of its training data, and the mistakes that this prevents.

Fingerprints keep a cloud that was trained on from being scored as held out. A sample of the
embeddings shows when clouds are read with another up axis than the training clouds were, and
when a cloud is unlike all of them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import SIZE, SIZE_WIDTH, STANDARD, Cloud
from point2vec.data.batches import make_batch
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.inference import to_array
from point2vec.model.unknown import Unknown, decoy_clouds
from point2vec.model.up_axis import Poses, on_their_side
from point2vec.utils.errors import UserError, require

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
# An unknown cloud gets no number at all, so hardly any cloud like the training clouds may be one.
_MARGINS = {"classify": 1.0, "regress": 1.5}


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
        samples: Tensor,
        embed: Callable[[Tensor], Tensor],
        preprocessing: Preprocessing,
        sees_size: bool,
        is_early: bool = False,
        embeddings: np.ndarray | None = None,
    ) -> Self:
        """The record with the embeddings of these training clouds (B, N, 3 + C), and of decoys.

        `sees_size` is about the encoder. A caller that has the clouds' `embeddings` passes them.
        """
        if embeddings is None:
            embeddings = _embed_all(embed, samples, preprocessing)
        turned = _no_embeddings()
        if preprocessing.up_axis in ("y", "z"):
            turned_samples = on_their_side(samples, preprocessing.channels)
            turned = _embed_all(embed, turned_samples, preprocessing)
        radii = None
        if sees_size:
            radii = _radii(embeddings, samples.numpy(), preprocessing)
        return replace(
            self,
            embeddings=embeddings.astype(np.float16),
            turned=turned.astype(np.float16),
            decoys=_embed_decoys(embed, radii, preprocessing),
            is_early=np.array(is_early),
        )

    @cached_property
    def poses(self) -> Poses:
        return Poses(self.embeddings, self.turned)

    def unknown(self, width: int, task: str) -> Unknown | None:
        """The detector for a head whose embeddings have this width before any sizes."""
        decoy_count, decoy_width = self.decoys.shape
        if not decoy_count:
            return None
        known_count, known_width = self.embeddings.shape
        counts_fit = 0 < known_count <= MOST_EMBEDDINGS and decoy_count <= MOST_EMBEDDINGS
        widths_fit = decoy_width == width <= known_width
        require(
            counts_fit and widths_fit, "The model's seen.embeddings or seen.decoys are damaged."
        )
        return Unknown(self.embeddings, self.decoys, _MARGINS[task])

    def _arrays(self) -> dict[str, np.ndarray]:
        """By the names under which they are stored."""
        arrays = {}
        for attribute in fields(self):
            name = attribute.name
            value = getattr(self, name)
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
    embeddings = _embed_all(embed, samples, preprocessing)
    if has_size:
        embeddings = embeddings[:, :-SIZE_WIDTH]
    return embeddings.astype(np.float16)


def _embed_all(
    embed: Callable[[Tensor], Tensor], samples: Tensor, preprocessing: Preprocessing
) -> np.ndarray:
    pieces = [preprocessing.over_poses(embed, piece) for piece in samples.split(AT_ONCE)]
    return to_array(torch.cat(pieces))
