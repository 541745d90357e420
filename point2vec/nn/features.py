"""Features from chosen layers of an encoder.

Layer 0 is the patch embedding, and layer n is the output of the n-th block. The last layer is the
encoder's final output. The others get a layer norm without weights, which puts all on one scale.
"""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.cloud import sizes_in
from point2vec.nn.encoder import Encoder, interpolate, pool
from point2vec.nn.heads import Classifier, Regressor, early_features
from point2vec.nn.transformer import Layers
from point2vec.utils.errors import UserError, require

LayerChoice = str | int | Iterable[int]  # "last", "all", "0,2", or the numbers themselves
LayerNumbers = tuple[int, ...] | None  # None is the last layer alone
_MOST_PROBED_VALUES = 4096  # in one embedding, which bounds a probe's time and memory


class Located(NamedTuple):
    centres: Tensor  # (B, T, 3)
    features: Tensor  # (B, T, C)

    def at(self, centres: Tensor) -> Tensor:
        """The features at these centres, interpolated if they lie elsewhere."""
        if torch.equal(self.centres, centres):
            return self.features
        return interpolate(self.centres, self.features, centres)


def choose_layers(choice: LayerChoice, encoder: Encoder) -> LayerNumbers:
    """Check a user's choice against the encoder. The layers keep the order that they came in."""
    depth = len(encoder.blocks)
    numbers = _numbers_in(choice, depth)
    for number in numbers:
        require(
            0 <= number <= depth,
            f"This encoder has no layer {number}. Its layers run from 0, the patch embedding, to "
            f"{depth}, its last block.",
        )
    are_distinct = len(set(numbers)) == len(numbers)
    require(are_distinct, f"The layers {choice} name one layer twice.")
    if numbers == (depth,):
        return None
    return numbers


def layers_to_probe(encoder: Encoder) -> LayerNumbers:
    """All layers, since they score best together. Of a large encoder, every n-th from the last."""
    kind = type(encoder)
    has_own_embedding = kind.embed is not Encoder.embed or kind.forward is not Encoder.forward
    if has_own_embedding:  # a user's own pooling would be bypassed
        return None
    depth = len(encoder.blocks)
    for step in range(1, depth + 1):
        numbers = tuple(range(depth % step, depth + 1, step))
        values = 2 * total_width(encoder, numbers)
        if values <= _MOST_PROBED_VALUES:
            return numbers
    return None


def _numbers_in(choice: LayerChoice, depth: int) -> tuple[int, ...]:
    items: list[Any]
    if isinstance(choice, str):
        if choice == "last":
            return (depth,)
        if choice == "all":
            return tuple(range(depth + 1))
        words = choice.replace(" ", "").split(",")
        items = [int(word) if word.isdecimal() else word for word in words]
    elif isinstance(choice, Iterable):
        items = list(choice)
    else:
        items = [choice]
    if not items or not all(_is_whole(item) for item in items):
        raise UserError(f"The layers must be all, last, or numbers such as 0,2, not {choice!r}.")
    return tuple(int(item) for item in items)


def _is_whole(item: object) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool)


def layers_text(numbers: LayerNumbers, encoder: Encoder) -> str:
    """The shortest way to name these layers to `--layers`."""
    if numbers is None:
        return "last"
    if numbers == choose_layers("all", encoder):
        return "all"
    return ",".join(map(str, numbers))


def embed_clouds(encoder: Encoder, numbers: LayerNumbers, points: Tensor) -> Tensor:
    """Clouds (B, N, 3 + C) -> the maximum and the mean over the patches of each layer, joined."""
    if numbers is None:
        return encoder.embed(points)
    chosen, _ = _run(encoder, numbers, points)
    return _pool_each(chosen)


def patch_features(encoder: Encoder, numbers: LayerNumbers, points: Tensor) -> Located:
    """The layers' features joined, at the centres of the layer that has the most."""
    if numbers is None:
        layers = encoder(encoder.group(points))
        return Located(layers.centres, layers.final)
    chosen, _ = _run(encoder, numbers, points)
    finest = max(chosen, key=lambda layer: layer.centres.shape[1])
    features = [layer.at(finest.centres) for layer in chosen]
    return Located(finest.centres, torch.cat(features, dim=-1))


def _run(encoder: Encoder, numbers: Iterable[int], points: Tensor) -> tuple[list[Located], Layers]:
    """The chosen layers, and all that the encoder's mixing step has returned."""
    patches = encoder.group(points)
    tokens = encoder.tokenize(patches)
    positions = encoder.positions(patches.centres)
    layers = encoder.transform(tokens, positions)
    layers = layers.with_centres(patches.centres)
    outputs = [tokens, *layers.blocks]
    centres = [patches.centres, *layers.block_centres]
    chosen = []
    for number in numbers:
        if number == len(layers.blocks):
            chosen.append(Located(layers.centres, layers.final))
        else:
            output = outputs[number]
            normed = F.layer_norm(output, output.shape[-1:])
            chosen.append(Located(centres[number], normed))
    return chosen, layers


def _pool_each(chosen: list[Located]) -> Tensor:
    pooled = [pool(layer.features) for layer in chosen]
    return torch.cat(pooled, dim=-1)


def total_width(encoder: Encoder, numbers: LayerNumbers) -> int:
    """The number of channels of these layers together."""
    if numbers is None:
        return encoder.width
    layout = encoder.measure_layout()
    widths = [layout.token_width, *layout.block_widths[:-1], encoder.width]
    return sum(widths[number] for number in numbers)


class LayeredClassifier(Classifier):
    """A classifier of chosen layers. It tells unknown clouds by the same layer as any other."""

    numbers: tuple[int, ...]

    def read_layers(self, encoder: Encoder, numbers: tuple[int, ...]) -> None:
        self.numbers = numbers
        self.shape_width = 2 * encoder.width  # that of the second result of `pool_twice`

    def pool_twice(self, encoder: Encoder, points: Tensor, early: bool) -> tuple[Tensor, Tensor]:
        chosen, layers = _run(encoder, self.numbers, points)
        sizes = sizes_in(points, self.channels)
        embeddings = torch.cat([_pool_each(chosen), sizes], dim=-1)
        judged = early_features(layers) if early else layers.final
        return embeddings, torch.cat([pool(judged), sizes], dim=-1)


class LayeredRegressor(LayeredClassifier, Regressor):
    """A model of one number, from chosen layers."""
