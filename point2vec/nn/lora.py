"""Low-rank adapters (LoRA; Hu et al., 2021), and how they merge back into the weights.

They are modules of their own because a `torch.nn.utils.parametrize` module cannot be pickled, which
Lightning's spawning strategies need, and still computes the gradient of the whole weight.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.fast.layers import linear
from point2vec.utils.errors import require

ADAPTER_KEYS = (".lora_down", ".lora_up", ".lora_scale")


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters on the transformer's linear layers. The rest of the encoder is frozen."""

    rank: int = 0
    """Rank of each adapter. With 0 there are none, and the encoder itself trains."""
    alpha: float | None = None
    """An adapter's output is scaled by alpha / rank. By default alpha equals the rank."""

    def __post_init__(self) -> None:
        require(self.rank >= 0, "model.lora.rank must not be negative.")
        if self.alpha is not None:
            require(self.alpha > 0, "model.lora.alpha must be positive.")
            require(self.rank, "model.lora.alpha needs a model.lora.rank.")


class AdaptedLinear(nn.Module):
    """A linear layer whose weight is `weight + scale * up @ down`."""

    lora_scale: Tensor

    def __init__(self, layer: nn.Linear, config: LoraConfig) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        down = nn.Linear(layer.in_features, config.rank)  # for its initial weights
        self.lora_down = down.weight
        zeros = torch.zeros(layer.out_features, config.rank)
        self.lora_up = nn.Parameter(zeros)
        alpha = config.alpha or config.rank
        scale = alpha / config.rank
        self.register_buffer("lora_scale", torch.tensor(scale))

    def forward(self, x: Tensor) -> Tensor:
        low_rank = F.linear(x, self.lora_down)
        scaled_up = self.lora_scale * self.lora_up
        update = F.linear(low_rank, scaled_up)
        return linear(x, self.weight, self.bias) + update


def add_adapters(module: nn.Module, config: LoraConfig) -> None:
    """Give every linear layer inside `module` an adapter, which at first changes nothing."""
    layers = []
    for parent in module.modules():
        if isinstance(parent, nn.MultiheadAttention):
            continue  # it reads its output layer's weight without calling the layer
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                layers.append((parent, name, layer))
    require(layers, "model.lora adapts linear layers, and this encoder's transformer has none.")
    for parent, name, layer in layers:
        setattr(parent, name, AdaptedLinear(layer, config))


def merge_adapters(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the same model without adapters, with the same outputs."""
    merged = dict(weights)
    for key in weights:
        if not key.endswith(".lora_up"):
            continue
        layer = key.removesuffix(".lora_up")
        down = merged.pop(f"{layer}.lora_down")
        up = merged.pop(f"{layer}.lora_up")
        scale = merged.pop(f"{layer}.lora_scale")
        weight = merged[f"{layer}.weight"]
        update = scale * up @ down
        merged[f"{layer}.weight"] = weight + update
    return merged
