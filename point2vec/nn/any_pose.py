"""An encoder for objects that may lie in any pose.

A patch is described by measures that no rotation changes, at two scales. The transformer is told
how far apart the patches lie, as in ALiBi (Press et al., 2022), and how far each lies from the
planes between the cloud's principal axes. So it cannot tell an object from its mirror image.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec import ops
from point2vec.nn.encoder import Encoder, Patches, PointNet, TransformerEncoderConfig
from point2vec.nn.fast.layers import without_autocast
from point2vec.nn.transformer import Layers, Mlp, Transformer
from point2vec.ops import take, with_xyz
from point2vec.utils.errors import require

_TINY = 1e-12
# Attention falls by a factor of e over a sixteenth of the radius in the first head, and over half
# of it in the last.
_SHORTEST_REACH = 1 / 16
_OCTAVES = 3


@dataclass(frozen=True)
class AnyPoseEncoderConfig(TransformerEncoderConfig):
    """The encoder for data.up_axis any."""

    name: str = "any_pose"
    """transformer, any_pose, or the import path of your own encoder."""
    patch_size: int = 48
    """Points a patch. Half are the nearest of all points, and half the nearest of coarse_points."""
    coarse_points: int = 160
    """Evenly spread points of the cloud, from which a patch gets its wider half."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.radius is None, "The encoder any_pose takes no model.encoder.radius.")
        for name in ("patch_size", "dim"):
            require(getattr(self, name) % 2 == 0, f"model.encoder.{name} must be even.")
        require(
            self.coarse_points >= self.patch_size // 2,
            "model.encoder.coarse_points must be at least half of patch_size.",
        )


class AnyPoseEncoder(Encoder):
    Config = AnyPoseEncoderConfig
    config: AnyPoseEncoderConfig
    ignores_pose = True

    def __init__(self, config: AnyPoseEncoderConfig) -> None:
        super().__init__(config)
        self.near = PointNet(config.pointnet_widths, config.dim // 2)
        self.wide = PointNet(config.pointnet_widths, config.dim // 2)
        self.transformer = DistanceTransformer(config)

    def group(self, points: Tensor, num_patches: int | None = None) -> Patches:
        config = self.config
        if num_patches is None:
            num_patches = config.patches_in(self.training)
        xyz = points[..., :3]
        num_coarse = min(config.coarse_points, points.shape[1])
        order = ops.farthest_point_sample(xyz, max(num_patches, num_coarse))
        centre_index = order[:, :num_patches]
        centres = take(xyz, centre_index)
        coarse = take(points, order[:, :num_coarse])

        halves = []
        for source in (points, coarse):
            nearest = ops.knn(centres, source[..., :3], config.patch_size // 2)
            halves.append(take(source, nearest))
        members = torch.cat(halves, dim=2)
        offsets = members[..., :3] - centres[:, :, None]
        return Patches(centres, with_xyz(members, offsets), centre_index)

    def add_channels(self, count: int) -> None:
        self.near.add_inputs(count)
        self.wide.add_inputs(count)

    def tokenize(self, patches: Patches) -> Tensor:
        near, wide = _measured_halves(patches)
        return torch.cat([self.near(near), self.wide(wide)], dim=-1)

    def tokens_at(self, patches: Patches, index: Tensor, detached: Tensor | None = None) -> Tensor:
        near, wide = _measured_halves(patches)
        near_tokens = self.near.tokens_at(near, index, detached)
        wide_tokens = self.wide.tokens_at(wide, index, detached)
        return torch.cat([near_tokens, wide_tokens], dim=-1)


class DistanceTransformer(Transformer):
    """Mixes tokens (B, T, dim) that lie at `centres` (B, T, 3). Near ones attend more."""

    def __init__(self, config: AnyPoseEncoderConfig) -> None:
        super().__init__(config.dim, config.depth, **config.block_settings)
        self.heads = config.heads
        self.position = Mlp(4, config.position_width, config.dim)

    def forward(self, tokens: Tensor, centres: Tensor) -> Layers:  # type: ignore[override]
        radii = centres.norm(dim=-1, keepdim=True)
        places = torch.cat([centres.abs(), radii], dim=-1)
        positions = self.position(places)
        return super().forward(tokens, positions, bias=self._bias(centres))

    def _bias(self, centres: Tensor) -> Tensor:
        """What is added to the logits of attention: (B, heads, T, T)."""
        offsets = centres[:, :, None] - centres[:, None]
        distances = offsets.norm(dim=-1)
        octaves = torch.linspace(0, _OCTAVES, self.heads, device=centres.device)
        reaches = _SHORTEST_REACH * 2**octaves
        return -distances[:, None] / reaches[:, None, None]


def _measured_halves(patches: Patches) -> list[Tensor]:
    """The near and the wide points, with their invariant measures in place of x, y and z."""
    halves = []
    for offsets in patches.offsets.chunk(2, dim=2):
        measures = invariant_offsets(offsets[..., :3])
        halves.append(with_xyz(offsets, measures))
    return halves


def invariant_offsets(offsets: Tensor) -> Tensor:
    """Offsets (B, P, K, 3) from the patches' centres -> three measures of each (B, P, K, 3).

    They are a point's depth below the patch's tangent plane, its distance from the centre, and its
    distance from the mean, in which the patch's longer directions count for more.
    """
    with without_autocast(offsets):
        mean = offsets.mean(2, keepdim=True)
        centred = offsets - mean
        scatter = centred.mT @ centred
        trace = centred.square().sum((2, 3), keepdim=True)
        shape = scatter / (trace + _TINY)  # (B, P, 3, 3)

        normal = _normal(shape, towards=mean)
        depths = (offsets * normal).sum(-1)
        distances = offsets.norm(dim=-1)
        squared_reaches = ((centred @ shape) * centred).sum(-1)
        reaches = squared_reaches.clamp_min(0).sqrt()
    return torch.stack([depths, distances, reaches], dim=-1)


def _normal(shape: Tensor, towards: Tensor) -> Tensor:
    """The direction (B, P, 1, 3) of least variance, on the side to which the patch bends.

    The adjugate has the inverse's eigenvectors, so multiplying by it leads to that direction.
    Unlike `torch.linalg.eigh`, this does not wait for a GPU, and ONNX can express it.
    """
    adjugate = torch.linalg.cross(shape.roll(1, dims=-2), shape.roll(2, dims=-2))
    direction = towards @ adjugate @ adjugate
    return F.normalize(direction, dim=-1, eps=_TINY)
