"""What a model remembers of its training data, and the mistakes that this prevents.

Fingerprints keep a cloud that was trained on from being scored as held out. A sample of the
embeddings shows when clouds are read with another up axis than the training clouds were, and
when a cloud is unlike all of them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import SIZE, SIZE_WIDTH, STANDARD, Cloud
from point2vec.data.batches import make_batch
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.unknown import Unknown, decoy_clouds
from point2vec.utils.errors import require, warn

T = TypeVar("T")
PREFIX = "seen."
MOST_EMBEDDINGS = 1024
_SINCE_FORMAT_4 = "decoys", "is_early"
AT_ONCE = 32  # clouds that are embedded together
_AXIS_SAMPLE = 32  # clouds that are tried with the other up axis
# Upright shapes fail the test about once in twelve, so a few can only be warned of.
_FEWEST_TO_REFUSE, _LEAST_NEARER, _LEAST_CHANGED = 5, 0.7, 0.2
_LEAST_TO_WARN = 0.25


def spread_out(clouds: Sequence[T]) -> Sequence[T]:
    """Those on which to check the up axis: from all over, since neighbours may be of one class."""
    return clouds[:: math.ceil(len(clouds) / _AXIS_SAMPLE)]


def of_every_class(labels: np.ndarray) -> np.ndarray:
    """The rows to remember: the classes take turns, so that a rare one is not left out."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    turns = np.arange(len(order)) - labels[order].searchsorted(labels[order])
    return np.sort(order[turns.argsort(kind="stable")[:MOST_EMBEDDINGS]])


def _no_fingerprints() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    trained: np.ndarray = field(default_factory=_no_fingerprints)  # empty if they are not known
    validated: np.ndarray = field(default_factory=_no_fingerprints)
    embeddings: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float16))
    decoys: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float16))  # see Unknown
    # Whether both are from an early block. In the later ones, fine-tuning draws its clouds so
    # close together that new clouds of the same classes would be unknown.
    is_early: np.ndarray = field(default_factory=lambda: np.array(False))

    def after(self, trained: np.ndarray, validated: np.ndarray) -> Self:
        """Once it has also been trained, and validated, on these."""
        trained = np.union1d(self.trained, trained)
        return replace(self, trained=trained, validated=np.union1d(self.validated, validated))

    @torch.no_grad()
    def with_embeddings(
        self,
        embeddings: np.ndarray,
        sized: Iterable[np.ndarray] | None,
        embed: Callable[[Tensor], Tensor],
        how: Preprocessing,
        is_early: bool = False,
    ) -> Self:
        """`sized` are the same clouds, prepared, or None if the encoder is blind to size."""
        has_size, radii = SIZE in how.channel_names, None
        if sized is not None and how.scale:
            reach = [np.linalg.norm(cloud[:, :3], axis=1).max() for cloud in sized]
            radii = how.scale * np.clip(reach, 1 / 50, 50)  # well within what `prepare` accepts
        elif sized is not None:
            radii = np.exp(embeddings[:, -SIZE_WIDTH].astype(float))
        plain = replace(how, up_axis="y", drop_strays=False, channels=(STANDARD[SIZE],) * has_size)
        noise = decoy_clouds(how.num_points, radii)
        batch = make_batch([plain.prepare(Cloud(one), "") for one in noise], how.num_points)
        points = how.sample(batch.inputs(how))[0]
        decoys = torch.cat([how.over_poses(embed, some) for some in points.split(AT_ONCE)])
        decoys = decoys[:, : decoys.shape[1] - SIZE_WIDTH * has_size]
        known, tried = embeddings.astype("f2"), decoys.half().cpu().numpy()
        return replace(self, embeddings=known, decoys=tried, is_early=np.array(is_early))

    def unknown(self, width: int) -> Unknown | None:
        """For a classifier whose embeddings have this width before any sizes."""
        if not len(self.decoys):
            return None
        fits = 0 < len(self.embeddings) <= MOST_EMBEDDINGS >= len(self.decoys)
        fits = fits and self.decoys.shape[1] == width <= self.embeddings.shape[1]
        require(fits, "The model's seen.embeddings or seen.decoys are damaged.")
        return Unknown(self.embeddings, self.decoys)

    def to_tensors(self) -> dict[str, Tensor]:
        return {PREFIX + name: torch.tensor(values) for name, values in vars(self).items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any], path: Path | str) -> Self:
        blanks = cls().to_tensors()
        if blanks.keys().isdisjoint(tensors):
            return cls()
        found = {PREFIX + name: blanks[PREFIX + name] for name in _SINCE_FORMAT_4} | {**tensors}
        for name, blank in blanks.items():
            own = found.get(name)
            require(
                isinstance(own, Tensor) and (own.dtype, own.ndim) == (blank.dtype, blank.ndim),
                f"{path}: is damaged: its {name} is missing or of another type.",
            )
        return cls(*(found[name].cpu().numpy() for name in blanks))

    def check_up_axis(
        self, as_read: Tensor, turned: Tensor, differs: Tensor, axes: tuple[str, str]
    ) -> None:
        """Compare the same clouds' embeddings under two up axes. `differs` is of their classes."""
        known = torch.tensor(self.embeddings).to(as_read)
        require(known.shape[1] == as_read.shape[1], "The model's seen.embeddings are damaged.")
        now, then = (torch.cdist(of, known).amin(1) for of in (as_read, turned))
        is_nearer = (then < now).cpu().numpy()
        is_changed, (read, other) = is_nearer & differs.cpu().numpy(), axes
        finding = f"read with {read} up, but look more like the training clouds with {other} up"
        remedy = f"Use --up_axis {other}, which is --data.up_axis in `test` and up_axis= in Python."
        is_clear = is_nearer.mean() >= _LEAST_NEARER and is_changed.mean() >= _LEAST_CHANGED
        require(
            not is_clear or len(differs) < _FEWEST_TO_REFUSE,
            f"{is_nearer.sum()} of {len(differs)} clouds were {finding}. {remedy} If {read} is "
            "right, the training files were not read with their own up axis: train again with "
            "it. To skip this check, name the axis that the model was trained with.",
        )
        if is_changed.mean() >= _LEAST_TO_WARN:
            share = f"{is_changed.sum()} of {len(differs)} cloud(s)"
            warn(f"{share} were {finding}, which gives another class. {remedy}")
