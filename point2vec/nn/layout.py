"""The sizes of an encoder's layers, found by running it once. That run also checks a plug-in."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from point2vec.nn.transformer import Layers
from point2vec.utils.errors import require

if TYPE_CHECKING:
    from point2vec.nn.encoder import Encoder

_TRIAL_POINTS = 1024


class Layout(NamedTuple):
    """What an objective or a head must know of an encoder to size its own layers."""

    token_width: int
    position_width: int
    block_widths: list[int]
    mlp_widths: list[int]  # empty if the encoder returns no `mlps`
    merges: bool  # whether the features lie elsewhere than the patches


def joined_width(widths: Sequence[int]) -> int:
    """The width of several layers together: they are averaged if they can be, or concatenated."""
    if len(set(widths)) == 1:
        return widths[0]
    return sum(widths)


@torch.no_grad()
def measure_layout(encoder: "Encoder") -> Layout:
    """Run a copy of the encoder, and refuse mistakes that would surface deep inside a head."""
    name = encoder.config.name
    modules = dict(encoder.named_modules())
    require(
        "transformer.blocks" in modules,
        f"{name} needs a module `self.transformer`, with its layers in a ModuleList `blocks`.",
    )
    trial = _run_once(copy.deepcopy(encoder))
    layers = trial.layers
    _check_layers(layers, encoder, trial.centres)
    merges = layers.centres is not None or bool(layers.block_centres)
    return Layout(
        token_width=trial.tokens.shape[-1],
        position_width=trial.positions.shape[-1],
        block_widths=_widths(layers.blocks),
        mlp_widths=_widths(layers.mlps),
        merges=merges,
    )


def _widths(outputs: list[Tensor]) -> list[int]:
    return [output.shape[-1] for output in outputs]


@torch.enable_grad()
def weights_behind(encoder: "Encoder", blocks: Sequence[int]) -> set[nn.Parameter]:
    """The encoder's weights on which the outputs of these blocks depend."""
    twin = copy.deepcopy(encoder)
    twin.requires_grad_(True)
    twin.zero_grad()
    outputs = _run_once(twin).layers.blocks
    for block in blocks:
        total = outputs[block].sum()
        total.backward(retain_graph=True)

    weights = set()
    for name, weight in twin.named_parameters():
        if weight.grad is not None:
            weights.add(encoder.get_parameter(name))
    return weights


class _Trial(NamedTuple):
    centres: Tensor
    tokens: Tensor
    positions: Tensor
    layers: Layers


def _run_once(encoder: "Encoder") -> _Trial:
    """Run a copy of an encoder on two random clouds."""
    config = encoder.config
    num_points = max(_TRIAL_POINTS, config.num_patches, config.patch_size)
    num_columns = 3 + encoder.channel_columns
    first_weight = next(encoder.parameters(), torch.empty(0))
    encoder.eval()
    with torch.random.fork_rng(devices=[]):  # the run's own random draws must not change
        points = torch.rand(2, num_points, num_columns, device="cpu")
        points = points.to(first_weight.device)
        patches = encoder.group(points)
        tokens = encoder.tokenize(patches)
        positions = encoder.positions(patches.centres)
        layers = encoder.transform(tokens, positions)
    return _Trial(patches.centres, tokens, positions, layers)


def _check_layers(layers: Layers, encoder: "Encoder", patch_centres: Tensor) -> None:
    name = encoder.config.name
    depth = len(encoder.blocks)
    require(
        isinstance(layers, Layers) and len(layers.blocks) == depth,
        f"{name}: its transformer must return Layers, with the output of each block.",
    )
    layers = layers.with_centres(patch_centres)
    require(
        len(layers.block_centres) == depth,
        f"{name}: its Layers have `centres`, so they also need `block_centres` for each block.",
    )
    outputs = [layers.final, *layers.blocks]
    all_centres = [layers.centres, *layers.block_centres]
    for output, centres in zip(outputs, all_centres, strict=True):
        batch_size, count, _ = output.shape
        num_centres = centres.shape[1]
        require(
            centres.shape == (batch_size, count, 3),
            f"{name} returns {count} features beside {num_centres} centres. An encoder that "
            "merges patches must say where its features lie, in `centres` and `block_centres` of "
            "its Layers.",
        )
    final_width = layers.final.shape[-1]
    require(
        final_width == encoder.width,
        f"{name}: its final features have {final_width} channels, but its `width` is "
        f"{encoder.width}. Let the last layer have config.dim channels, or override `width`.",
    )
