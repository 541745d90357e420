"""What objectives and heads may ask of an encoder: group, tokenize, positions, transform, width."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from point2vec import ops
from point2vec.errors import UserError, require
from point2vec.nn.transformer import Layers
from point2vec.ops import take, with_xyz

# Settings that belong to a run. All others give the weights their meaning.
DROPOUTS = ("dropout", "attention_dropout", "drop_path", "patch_dropout")
FREE_SETTINGS = ("name", "num_patches", "patch_size", *DROPOUTS)


@dataclass(frozen=True)
class EncoderConfig:
    """The encoder."""

    name: str = "transformer"
    """transformer, or the import path of your own encoder, which has its own further settings."""
    num_patches: int = 64
    """Patches a cloud, centred on farthest point samples."""
    patch_size: int = 32
    """Points a patch."""
    dim: int = 384
    """Width of a patch's features."""

    def __post_init__(self) -> None:
        for name in ("num_patches", "patch_size", "dim"):
            require(getattr(self, name) > 0, f"model.encoder.{name} must be positive.")


class Patches(NamedTuple):
    centres: Tensor  # (B, P, 3)
    offsets: Tensor  # (B, P, K, 3 + C): from the centre, and then the points' channels
    centre_index: Tensor  # (B, P), into the cloud


class Encoder(nn.Module):
    """Turns clouds into a feature for each patch.

    A subclass gives `tokenize`, `positions` and the module `self.transformer`, which mixes the
    patches: it maps tokens and positions to `Layers`, and lists its layers as `blocks`. That
    module is what a teacher copies, what `frozen_epochs` freezes, and what LoRA adapts.
    """

    Config: ClassVar[type[EncoderConfig]] = EncoderConfig
    transformer: nn.Module
    channel_columns = 0  # how many values follow each point's x, y and z

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @property
    def width(self) -> int:
        """The number of channels of tokens, positions and features."""
        return self.config.dim

    @property
    def blocks(self) -> list[nn.Module]:
        """The layers whose outputs `transform` returns."""
        return list(self.transformer.get_submodule("blocks").children())

    def group(self, points: Tensor) -> Patches:
        """Cut clouds (B, N, 3 + C) into patches. The first centre is point 0."""
        xyz = points[..., :3]
        centre_index = ops.farthest_point_sample(xyz, self._patch_count())
        centres = take(xyz, centre_index)
        members = take(points, self._members(centres, xyz))
        return Patches(centres, with_xyz(members, self._offsets(members, centres)), centre_index)

    def _patch_count(self) -> int:
        return self.config.num_patches

    def _members(self, centres: Tensor, xyz: Tensor) -> Tensor:
        return ops.knn(centres, xyz, self.config.patch_size)

    def _offsets(self, members: Tensor, centres: Tensor) -> Tensor:
        return members[..., :3] - centres[:, :, None]

    def add_channels(self, count: int) -> None:
        """Take `count` more values a point, after those taken so far, with the same outputs."""
        raise UserError(
            f"The encoder {self.config.name} takes only x, y and z. Leave data.channels out, or "
            "give it the method `add_channels`."
        )

    def tokenize(self, patches: Patches) -> Tensor:
        """A token (B, P, width) for each patch, from that patch's points alone."""
        raise NotImplementedError

    def positions(self, centres: Tensor) -> Tensor:
        """Patch centres (B, T, 3) -> (B, T, width)."""
        raise NotImplementedError

    def transform(self, tokens: Tensor, positions: Tensor) -> Layers:
        """Mix any number of tokens (B, T, width), with positions of the same shape."""
        return self.transformer(tokens, positions)

    def forward(self, patches: Patches) -> Layers:
        return self.transform(self.tokenize(patches), self.positions(patches.centres))

    def embed(self, points: Tensor) -> Tensor:
        """Clouds (B, N, 3 + C) -> one vector each (B, 2 * width)."""
        return pool(self(self.group(points)).final)

    # Internal shortcuts for our masked objectives, in which our encoder skips unwanted work.

    def lazy_tokens(self, patches: Patches) -> Callable[[Tensor], Tensor]:
        """A function from patch indices (B, I) to their tokens (B, I, width)."""
        tokens = self.tokenize(patches)
        return lambda index: take(tokens, index)

    def features_at(self, tokens: Tensor, positions: Tensor, index: Tensor) -> Tensor:
        """The final features (B, I, width) of the tokens at `index` (B, I)."""
        return take(self.transform(tokens, positions).final, index)


def pool(features: Tensor) -> Tensor:
    """(B, P, dim) -> [max, mean] over the patches, (B, 2 * dim)."""
    return torch.cat([features.amax(1), features.mean(1)], dim=-1)
