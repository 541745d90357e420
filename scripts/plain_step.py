"""The pretraining step as one would first write it in PyTorch: the benchmark's baseline.

It holds the same modules, and uses none of their fast paths.
"""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec import ops
from point2vec.data.augmentation import AugmentConfig, augment
from point2vec.nn.encoder import TransformerEncoder, TransformerEncoderConfig
from point2vec.ops import take


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _mlp(mlp: nn.Module, x: Tensor) -> Tensor:
    first, second = (layer for layer in mlp.modules() if isinstance(layer, nn.Linear))
    return _linear(second, F.gelu(_linear(first, x)))


def _tokens(encoder: TransformerEncoder, offsets: Tensor) -> Tensor:
    net, shape = encoder.pointnet, offsets.shape[:3]
    hidden = net.norm1(net.linear1(offsets.flatten(0, 2))).relu()
    features = net.linear2(hidden).unflatten(0, shape)
    both = torch.cat([features.max(2, keepdim=True).values.expand_as(features), features], dim=-1)
    wide = net.norm2(net.linear3(both.flatten(0, 2))).relu()
    return net.linear4(wide).unflatten(0, shape).max(2).values


def _blocks(transformer: nn.Module, x: Tensor, positions: Tensor) -> list[Tensor]:
    outputs, training = [], transformer.training
    for block in transformer.get_submodule("blocks").children():
        layers: dict = dict(block.named_modules())
        x = x + positions
        qkv = _linear(layers["attn.qkv"], layers["norm1"](x)).unflatten(-1, (3, 6, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        weights = F.dropout((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1), 0.05, training)
        kept = F.dropout(x.new_ones(2, len(x), 1, 1), layers["drop_path"].rate, training)
        x = x + kept[0] * _linear(layers["attn.proj"], (weights @ v).transpose(1, 2).flatten(2))
        x = x + kept[1] * _mlp(layers["mlp"], layers["norm2"](x))
        outputs.append(x)
    return outputs


def make_plain_step(device: torch.device) -> Callable[[Tensor], None]:
    encoder = TransformerEncoder(TransformerEncoderConfig(drop_path=0.25)).to(device)
    decoder = TransformerEncoder(TransformerEncoderConfig(depth=4, drop_path=0.25)).transformer.to(
        device
    )
    teacher = copy.deepcopy(encoder.transformer).eval().requires_grad_(False)
    regressor = nn.Linear(384, 384).to(device)
    mask_token = nn.Parameter(torch.zeros(384, device=device))
    trained = [*nn.ModuleList([encoder, decoder, regressor]).parameters(), mask_token]
    optimizer = torch.optim.AdamW(trained, weight_decay=0.05)

    def loss_on(clouds: Tensor) -> Tensor:
        points = take(clouds, ops.farthest_point_sample(clouds, 1024, backend="torch"))
        points = augment(points, AugmentConfig(scale=(0.8, 1.2), rotate=True), unit_sphere=True)
        centres = take(points, ops.farthest_point_sample(points, 64, backend="torch"))
        offsets = take(points, ops.knn(centres, points, 32, backend="torch")) - centres[:, :, None]
        tokens, positions = _tokens(encoder, offsets), _mlp(encoder.position, centres)
        with torch.no_grad():
            layers = [F.layer_norm(x, (384,)) for x in _blocks(teacher, tokens, positions)[6:]]
            targets = F.layer_norm(torch.stack(layers).mean(0), (384,))
        order = torch.rand(len(clouds), 64, device=device).argsort(1)
        tokens, positions, targets = (take(x, order) for x in (tokens, positions, targets))
        encoded = _blocks(encoder.transformer, tokens[:, :23], positions[:, :23])[-1]
        blanks = mask_token.expand(len(clouds), 41, -1)
        filled = torch.cat([encoder.transformer.get_submodule("norm")(encoded), blanks], dim=1)
        decoded = decoder.get_submodule("norm")(_blocks(decoder, filled, positions)[-1])
        return F.smooth_l1_loss(regressor(decoded[:, 23:]), targets[:, 23:], beta=2.0)

    def step(clouds: Tensor) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = loss_on(clouds)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for old, new in zip(
                teacher.parameters(), encoder.transformer.parameters(), strict=True
            ):
                old.lerp_(new, 1 - 0.9998)

    return step
