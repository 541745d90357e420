"""Notices clouds that lie on their side, and answers for the upright pose where that is clear.

A cloud is embedded as it was read, and as if it had the other up axis. Each pose is compared with
the training clouds, both upright and laid on their side.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import SIZE, SIZE_SPREAD, Channel, first_column
from point2vec.data.items import CloudLike
from point2vec.data.preprocessing import FLATTEST, Axis, Preprocessing
from point2vec.model.inference import sample_one, to_array
from point2vec.utils.errors import Point2VecWarning, UserError, require, warn

T = TypeVar("T")
_AXIS_SAMPLE = 32  # clouds that are tried with the other up axis
# Some upright shapes look better on their side, so a few clouds are never refused.
_FEWEST_TO_REFUSE = 5
_LEAST_NEARER = 0.7  # fraction of the clouds that are nearer to the training clouds when turned
_LEAST_CHANGED = 0.2  # fraction that also get another answer
_LEAST_TO_WARN = 0.25
_CLEAR = 0.2  # the least evidence on which a cloud is turned
# The least evidence on which one of a few clouds is warned of.
_DOUBTFUL = 0.01
_DOUBTFUL_IF_CHANGED = -0.25  # if turning it would change its answer
_DOUBTFUL_IF_UNSURE = -0.75  # if no class is likelier than all others together
_NEVER_TURNED = 0.98  # the fraction of the training clouds whose evidence must not be clear
_MOST_MISTAKEN = 0.35  # if more training clouds look better on their side, the pose tells nothing
_OTHER_NUMBER = 0.05  # the relative change that makes another answer


def spread_out(clouds: Sequence[T]) -> Sequence[T]:
    """The clouds on which to check the up axis. Neighbours in the list may be of one class."""
    step = math.ceil(len(clouds) / _AXIS_SAMPLE)
    return clouds[::step]


def on_their_side(samples: Tensor, channels: Sequence[Channel]) -> Tensor:
    """Samples (B, N, 3 + C) as if y were mistaken for z, and every second one the other way."""
    turned = samples.clone()
    signs = samples.new_ones(len(samples), 1)
    signs[1::2] = -1
    for x_column in (0, first_column(channels, "normal")):
        if x_column is not None:
            turned[..., x_column + 1] = -signs * samples[..., x_column + 2]
            turned[..., x_column + 2] = signs * samples[..., x_column + 1]
    size_column = first_column(channels, SIZE)
    if size_column is not None:
        changes = _log_height_and_width(turned) - _log_height_and_width(samples)
        turned[..., size_column + 1 : size_column + 3] += changes[:, None] / SIZE_SPREAD
    return turned


def _log_height_and_width(samples: Tensor) -> Tensor:
    x, y, z = samples[..., :3].unbind(-1)
    height = y.amax(1) - y.amin(1)
    width = 2 * torch.hypot(x, z).amax(1)
    sizes = torch.stack([height, width], dim=1)
    radius = samples[..., :3].norm(dim=-1).amax(1, keepdim=True)
    return torch.log(sizes + FLATTEST * radius)


class Poses:
    """The training clouds' embeddings: upright, and on their side. Older models lack the latter."""

    def __init__(self, upright: np.ndarray, turned: np.ndarray) -> None:
        is_whole = not len(turned) or turned.shape == upright.shape
        require(is_whole, "The model's seen.turned are damaged.")
        self.upright = torch.tensor(upright).float()
        self.turned = torch.tensor(turned).float()
        self.knows_turned = len(turned) > 1

    def evidence(self, as_read: Tensor, turned: Tensor) -> Tensor:
        """For embeddings (B, D) of two poses: above 0 where the turned one seems upright."""
        is_whole = self.upright.shape[1] == as_read.shape[1]
        require(is_whole, "The model's seen.embeddings are damaged.")
        return self._tilt(as_read) - self._tilt(turned)

    def _tilt(self, embeddings: Tensor, are_own: bool = False) -> Tensor:
        """The logarithm of the distance to upright clouds, less that to clouds on their side."""
        tilt = _log_distance(embeddings, self.upright, are_own)
        if self.knows_turned:
            tilt -= _log_distance(embeddings, self.turned, are_own)
        return tilt

    @cached_property
    def _training_evidence(self) -> Tensor:
        """That of each training cloud, as if it were new."""
        return self._tilt(self.upright, are_own=True) - self._tilt(self.turned, are_own=True)

    @property
    def can_be_told(self) -> bool:
        """False for shapes such as boxes of any proportions, which look alike on any side."""
        if not self.knows_turned:
            return len(self.upright) > 0
        is_mistaken = self._training_evidence > 0
        return is_mistaken.float().mean().item() <= _MOST_MISTAKEN

    @property
    def clear_evidence(self) -> float:
        if not self.knows_turned:
            return math.inf
        return max(self._training_evidence.quantile(_NEVER_TURNED).item(), _CLEAR)


def _log_distance(embeddings: Tensor, known: Tensor, are_own: bool) -> Tensor:
    distances = torch.cdist(embeddings, known)
    if are_own:
        distances.fill_diagonal_(math.inf)
    return distances.amin(1).clamp_min(1e-6).log()


class _Finding(NamedTuple):
    """Of one cloud."""

    turned_answer: np.ndarray  # the outputs, and whether it is unknown
    is_nearer: bool  # to the training clouds when it is turned
    is_clear: bool  # enough to answer for the turned pose
    is_changed: bool  # by turning, to a better answer
    is_doubtful: bool


@dataclass(frozen=True)
class UpAxisCheck:
    """`judge` maps samples to their outputs, whether they are unknown, and their embeddings."""

    judge: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    poses: Poses
    preprocessing: Preprocessing
    device: torch.device
    gives_numbers: bool

    @property
    def _other_axis(self) -> Axis:
        return "z" if self.preprocessing.up_axis == "y" else "y"

    def run(self, clouds: Iterable[CloudLike], may_turn: bool) -> bool:
        """Refuse, or warn. Return whether the answers should go through `turn_upright`."""
        findings = []
        for cloud in clouds:
            try:
                as_read, turned = self._both_poses(cloud)
            except UserError:
                continue  # it is reported when the cloud gets its answer
            findings.append(self._examine(as_read, turned))
        if not findings:
            return False
        count = len(findings)
        is_nearer = np.array([finding.is_nearer for finding in findings])
        is_changed = np.array([finding.is_changed for finding in findings])
        if count >= _FEWEST_TO_REFUSE:
            self._require_upright(is_nearer, is_changed)
        elif self.poses.knows_turned:
            is_changed = np.array([finding.is_doubtful for finding in findings])
        if is_changed.mean() < _LEAST_TO_WARN:
            return False

        turns = may_turn and any(finding.is_clear for finding in findings)
        outcome = "The answer may be wrong."
        if turns:
            outcome = f"Where that is clear, the answer is for {self._other_axis} up."
        looks = "look more like" if is_nearer[is_changed].all() else "may also be like"
        changed = f"{is_changed.sum()} of {count} cloud(s)"
        warn(f"{changed} were {self._describe(looks)}. {outcome} {self._remedy}")
        return turns

    def _require_upright(self, is_nearer: np.ndarray, is_changed: np.ndarray) -> None:
        is_turned = is_nearer.mean() >= _LEAST_NEARER and is_changed.mean() >= _LEAST_CHANGED
        require(
            not is_turned,
            f"{is_nearer.sum()} of {len(is_nearer)} clouds were {self._describe('look more like')}."
            f" {self._remedy} If {self.preprocessing.up_axis} is right, the training files were "
            "not read with their own up axis: train again with it. To skip this check, name the "
            "axis that the model was trained with.",
        )

    def _describe(self, looks: str) -> str:
        read = self.preprocessing.up_axis
        return f"read with {read} up, but {looks} the training clouds with {self._other_axis} up"

    @property
    def _remedy(self) -> str:
        other = self._other_axis
        return f"Use --up_axis {other}, which is --data.up_axis in `test` and up_axis= in Python."

    def turn_upright(self, clouds: Sequence[CloudLike], answers: np.ndarray) -> None:
        """Replace the answers of the clouds that clearly lie on their side."""
        for index, cloud in enumerate(clouds):
            finding = self._examine(*self._both_poses(cloud))
            if finding.is_clear:
                answers[index] = finding.turned_answer

    def _both_poses(self, cloud: CloudLike) -> tuple[Tensor, Tensor]:
        turning = self.preprocessing.told(self._other_axis)
        with warnings.catch_warnings(action="ignore", category=Point2VecWarning):
            _, as_read = sample_one(cloud, self.preprocessing, self.device)
            _, turned = sample_one(cloud, turning, self.device)
        return as_read, turned

    @torch.no_grad()
    def _examine(self, as_read: Tensor, turned: Tensor) -> _Finding:
        both = torch.cat([as_read, turned])
        outputs, are_unknown, embeddings = self.judge(both)
        embeddings = embeddings.float().cpu()
        evidence = self.poses.evidence(embeddings[:1], embeddings[1:]).item()
        answers = to_array(torch.column_stack([outputs, are_unknown]))
        differs = self._differ(*answers[:, :-1])
        is_nearer = evidence > 0
        is_known = not are_unknown[1]  # an object of another kind is no better on its side
        is_clear = is_known and evidence > self.poses.clear_evidence
        is_changed = is_clear or (is_known and is_nearer and differs)
        has_two_poses = not torch.equal(as_read, turned)  # a LAS file is read as z up anyway
        may_be_turned = has_two_poses and not are_unknown.all()
        is_doubtful = may_be_turned and evidence > _least_doubtful(outputs[0], differs)
        return _Finding(answers[1], is_nearer, is_clear, is_changed, is_doubtful)

    def _differ(self, first: np.ndarray, second: np.ndarray) -> bool:
        if self.gives_numbers:
            return not math.isclose(first.item(), second.item(), rel_tol=_OTHER_NUMBER)
        return bool(first.argmax() != second.argmax())


def _least_doubtful(outputs: Tensor, differs: bool) -> float:
    """The evidence on which a cloud with these logits, or this number, is warned of."""
    probabilities = outputs.softmax(0)
    if probabilities.max() < 0.5:
        return _DOUBTFUL_IF_UNSURE
    if differs:
        return _DOUBTFUL_IF_CHANGED
    return _DOUBTFUL
