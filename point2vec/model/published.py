"""Converts the published checkpoints of point2vec, Point-JEPA and Point-MAE."""

import re
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor

from point2vec.data.benchmarks import MODELNET_CLASSES, SCANOBJECTNN_CLASSES, SHAPENET_PARTS
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.manifest import Manifest
from point2vec.nn.encoder import TransformerEncoderConfig
from point2vec.nn.heads import ClassifierConfig, SegmenterConfig
from point2vec.utils.errors import UserError, require, warn

Weights = dict[str, Tensor]
# Each layout's keys, as (pattern, our name). None drops a key, and no match is an error.
Table = list[tuple[str, str | None]]
_LEAF = r"(?P<leaf>weight|bias|running_mean|running_var|num_batches_tracked)"
_IN_TRANSFORMER = (
    r"(?P<rest>(blocks\.\d+\.(norm[12]|attn\.(qkv|proj)|mlp\.fc[12])|norm)\.(weight|bias))"
)
_POINTNET = {
    "first_conv.0": "linear1",
    "first_conv.1": "norm1",
    "first_conv.3": "linear2",
    "second_conv.0": "linear3",
    "second_conv.1": "norm2",
    "second_conv.3": "linear4",
}
_MLP = {"0": "fc1", "2": "fc2"}
_POOLINGS: dict[str, Any] = {
    "mean+max": "max+mean",
    "mean": "mean",
    "max": "max",
    "cls_token": "token",
    "mean+max+cls_token": "token+max+mean",
}
_CLASS_NAMES = {len(names): names for names in (MODELNET_CLASSES, SCANOBJECTNN_CLASSES)}


def _layers(old_prefix: str, new_prefix: str, names: dict[str, str]) -> Table:
    table: Table = []
    for old_name, new_name in names.items():
        pattern = rf"{old_prefix}{old_name}\.{_LEAF}"
        template = rf"{new_prefix}{new_name}.\g<leaf>"
        table.append((pattern, template))
    return table


def _transformer(old_prefix: str, new_prefix: str | None) -> Table:
    pattern = rf"{old_prefix}\.{_IN_TRANSFORMER}"
    if new_prefix is None:
        return [(pattern, None)]
    return [(pattern, rf"{new_prefix}.\g<rest>")]


_FRONT = [
    *_layers(r"tokenizer\.embedding\.", "encoder.pointnet.", _POINTNET),
    *_layers(r"(positional_encoding|pos_embedding)\.", "encoder.position.", _MLP),
]
_PRETRAINED = [
    *_FRONT,
    *_transformer("student", "encoder.transformer"),
    *_transformer(r"teacher\.ema_model", "objective.teacher.average"),
    *_transformer(r"teacher\.online_model", None),  # the student once more
    (r"teacher\.(initted|step)", None),
]
POINT2VEC: Table = [
    *_PRETRAINED,
    *_transformer("decoder", "objective.decoder.transformer"),
    *_layers("", "objective.", {"regressor": "regressor"}),
    ("mask_token", "objective.decoder.mask_token"),
]
DATA2VEC: Table = [
    *_PRETRAINED,
    *_layers(r"regressor\.", "objective.regressor.", _MLP),
    ("mask_token", "objective.mask_token"),
]
POINT_JEPA: Table = [
    *_layers(r"tokenizer\.embedding\.encoder\.", "encoder.pointnet.", _POINTNET),
    *POINT2VEC,
    (r"predictor\..+", None),
]
_FINE_TUNED = [*_FRONT, *_transformer("encoder", "encoder.transformer")]
CLASSIFIER: Table = [
    *_FINE_TUNED,
    *_layers("cls_head", "head.layers.", {"": "0"}),
    *_layers(r"cls_head\.", "head.layers.", {index: index for index in "01458"}),
    ("cls_token", "head.class_token"),
    ("cls_pos", "head.class_position"),
]
SEGMENTER: Table = [
    *_FINE_TUNED,
    *_layers(r"label_embedding\.", "head.category.", {"0": "0", "1": "1"}),
    *_layers(r"upsampling\.mlp_convs\.", "head.point_layers.", {"0": "0", "1": "3"}),
    *_layers(r"upsampling\.mlp_bns\.", "head.point_layers.", {"0": "1", "1": "4"}),
    *_layers(r"seg_head\.", "head.", {"0": "merge"}),
    *_layers(r"seg_head\.", "head.part_layers.", {"1": "0", "4": "3", "5": "4", "7": "6"}),
]
POINT_MAE: Table = [
    *_layers(r"MAE_encoder\.encoder\.", "encoder.pointnet.", _POINTNET),
    *_layers(r"MAE_encoder\.pos_embed\.", "encoder.position.", _MLP),
    *_transformer(r"MAE_encoder(\.blocks)?", "encoder.transformer"),
    *_transformer("MAE_decoder", "objective.decoder.transformer"),
    *_layers(r"decoder_pos_embed\.", "objective.position.", _MLP),
    *_layers("increase_dim.", "objective.", {"0": "regressor"}),
    ("mask_token", "objective.decoder.mask_token"),
]
# The first layout with a key that begins with its mark is taken.
_LAYOUTS = [
    ("MAE_encoder.", "Point-MAE", "pretrain", POINT_MAE),
    ("tokenizer.embedding.encoder.", "Point-JEPA", "pretrain", POINT_JEPA),
    ("cls_head.", "point2vec classifier", "classify", CLASSIFIER),
    ("seg_head.", "point2vec segmenter", "segment", SEGMENTER),
    ("regressor.0.", "data2vec-pc", "pretrain", DATA2VEC),
    ("student.", "point2vec", "pretrain", POINT2VEC),
]


def convert_published(contents: dict[str, Any], path: Path) -> tuple[str, Manifest, Weights]:
    """The layout's name, a manifest, and the weights under our keys."""
    state = contents.get("state_dict") or contents.get("base_model")
    unknown = f"{path}: is no checkpoint that point2vec knows"
    if not _is_state_dict(state):
        raise UserError(f"{unknown}; it has {first_few(contents)}.")
    published = {}
    for key, value in state.items():
        published[str(key).removeprefix("module.")] = value
    hyper_parameters = contents.get("hyper_parameters") or {}
    for mark, name, task, table in _LAYOUTS:
        if not any(key.startswith(mark) for key in published):
            continue
        subject = f"{path}: as a {name} file, it"
        weights = _rename(published, table, subject)
        try:
            _adapt(weights, path)
            manifest = _manifest(task, weights, hyper_parameters)
        except KeyError as error:
            raise UserError(f"{subject} lacks or misnames {error}.") from error
        return f"published {name}", manifest, weights
    raise UserError(f"{unknown}; its keys are {first_few(published)}.")


def _is_state_dict(state: object) -> TypeGuard[dict[Any, Tensor]]:
    if not isinstance(state, dict):
        return False
    return all(isinstance(value, Tensor) for value in state.values())


def first_few(keys: Any, most: int = 12) -> str:
    names = [str(key) for key in keys]
    listed = ", ".join(names[:most])
    if len(names) > most:
        listed += f" and {len(names) - most} more"
    return listed


def _rename(published: Weights, table: Table, subject: str) -> Weights:
    renamed = {}
    unknown = []
    for key, value in published.items():
        for pattern, template in table:
            match = re.fullmatch(pattern, key)
            if match:
                if template is not None:
                    renamed[match.expand(template)] = value
                break
        else:
            unknown.append(key)
    require(not unknown, f"{subject} has unknown keys: {first_few(unknown)}.")
    return renamed


def _adapt(weights: Weights, path: Path) -> None:
    """Reshape and fold the weights in place, so that our layers compute the same function."""
    repaired = []
    for key, value in list(weights.items()):
        if value.ndim == 3 and key.endswith("weight"):  # a convolution of width 1
            weights[key] = value.squeeze(-1)
        elif value.ndim == 3:  # a token
            weights[key] = value.flatten()
        elif key.endswith(("running_mean", "running_var")) and value.isnan().any():
            initial_value = 1.0 if key.endswith("var") else 0.0
            weights[key] = value.nan_to_num(initial_value)
            repaired.append(key)
        elif key.endswith("qkv.weight"):
            bias_key = key.replace("weight", "bias")
            weights.setdefault(bias_key, torch.zeros(len(value)))
    if repaired:
        warn(f"{path}: reset NaN BatchNorm statistics to 0 and 1 in {first_few(repaired)}.")
    # Our layers before a BatchNorm have no bias, so it goes into the running mean.
    for layer, norm in (("linear1", "norm1"), ("linear3", "norm2")):
        mean_key = f"encoder.pointnet.{norm}.running_mean"
        bias = weights.pop(f"encoder.pointnet.{layer}.bias", 0)
        weights[mean_key] = weights[mean_key] - bias


def _manifest(task: str, weights: Weights, stored: dict[str, Any]) -> Manifest:
    """From the shapes of the weights, and the hyper-parameters that are `stored` beside them."""
    encoder = _encoder_config(weights, stored)
    transformations = stored.get("val_transformations", ())
    require(
        set(transformations) <= {"subsample", "center", "unit_sphere"},
        f"The checkpoint is evaluated with {transformations}, but point2vec only "
        "samples, centres and scales.",
    )
    if task == "pretrain":
        points = stored.get("transformation_subsample_points", 1024)
        return Manifest(task, encoder, Preprocessing(points))
    if task == "segment":
        layers = tuple(stored.get("seg_head_fetch_layers", (3, 7, 11)))
        segmenter = SegmenterConfig(layers, _width(weights, "head.merge"))
        categories = tuple(SHAPENET_PARTS)
        parts = tuple(tuple(labels) for labels in SHAPENET_PARTS.values())
        return Manifest(task, encoder, Preprocessing(2048), segmenter, categories, parts)

    pooling = _POOLINGS[stored.get("cls_head_pooling", "mean+max")]
    if "head.layers.8.weight" in weights:
        head = ClassifierConfig("mlp", pooling, _width(weights, "head.layers.0"))
        classes = _width(weights, "head.layers.8")
    else:
        head = ClassifierConfig("linear", pooling)
        classes = _width(weights, "head.layers.0")
    numbers = tuple(str(label) for label in range(classes))
    class_names = _CLASS_NAMES.get(classes, numbers)
    points = stored.get("num_points", 1024)
    return Manifest(task, encoder, Preprocessing(points), head, class_names)


def _encoder_config(weights: Weights, stored: dict[str, Any]) -> TransformerEncoderConfig:
    dim = _width(weights, "encoder.pointnet.linear4")
    hidden = _width(weights, "encoder.pointnet.linear1")
    features = _width(weights, "encoder.pointnet.linear2")
    wide = _width(weights, "encoder.pointnet.linear3")
    block_keys = [key for key in weights if key.startswith("encoder.transformer.blocks")]
    block_numbers = {key.split(".")[3] for key in block_keys}
    return TransformerEncoderConfig(
        num_patches=stored.get("tokenizer_num_groups", 64),
        patch_size=stored.get("tokenizer_group_size", 32),
        radius=stored.get("tokenizer_group_radius"),
        pointnet_widths=(hidden, features, wide),
        position_width=_width(weights, "encoder.position.fc1"),
        dim=dim,
        depth=stored.get("encoder_depth", len(block_numbers)),
        heads=stored.get("encoder_heads", 6),
        mlp_ratio=_width(weights, "encoder.transformer.blocks.0.mlp.fc1") / dim,
        position_every_block=stored.get("encoder_add_pos_at_every_layer", True),
    )


def _width(weights: Weights, layer: str) -> int:
    """The number of a layer's outputs."""
    return len(weights[f"{layer}.weight"])
