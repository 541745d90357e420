"""Converts the published checkpoints of point2vec, Point-JEPA and Point-MAE."""

import re
from pathlib import Path
from typing import Any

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


def _layers(theirs: str, ours: str, names: dict[str, str]) -> Table:
    return [(rf"{theirs}{old}\.{_LEAF}", rf"{ours}{new}.\g<leaf>") for old, new in names.items()]


def _transformer(theirs: str, ours: str | None) -> Table:
    return [(rf"{theirs}\.{_IN_TRANSFORMER}", ours and rf"{ours}.\g<rest>")]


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
    *_layers("cls_head", "head.layers.", {"": "0", **{rf"\.{i}": i for i in "01458"}}),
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
    theirs = contents.get("state_dict") or contents.get("base_model")
    unknown = f"{path}: is no checkpoint that point2vec knows"
    if not isinstance(theirs, dict) or not all(isinstance(v, Tensor) for v in theirs.values()):
        raise UserError(f"{unknown}; it has {first_few(contents)}.")
    theirs = {str(key).removeprefix("module."): value for key, value in theirs.items()}
    for mark, name, task, table in _LAYOUTS:
        if not any(key.startswith(mark) for key in theirs):
            continue
        weights = _rename(theirs, table, f"{path}: as a {name} file, it")
        try:
            _adapt(weights, path)
            manifest = _manifest(task, weights, contents.get("hyper_parameters") or {})
        except KeyError as error:
            raise UserError(f"{path}: as a {name} file, it lacks or misnames {error}.") from error
        return f"published {name}", manifest, weights
    raise UserError(f"{unknown}; its keys are {first_few(theirs)}.")


def first_few(keys: Any, most: int = 12) -> str:
    names = list(map(str, keys))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _rename(theirs: Weights, table: Table, subject: str) -> Weights:
    ours, unknown = {}, []
    for key, value in theirs.items():
        for pattern, template in table:
            if match := re.fullmatch(pattern, key):
                if template is not None:
                    ours[match.expand(template)] = value
                break
        else:
            unknown.append(key)
    require(not unknown, f"{subject} has unknown keys: {first_few(unknown)}.")
    return ours


def _adapt(weights: Weights, path: Path) -> None:
    """Bring the same mathematics into our parameters."""
    repaired = []
    for key, value in list(weights.items()):
        if value.ndim == 3:  # a convolution of width 1, or a token
            weights[key] = value.squeeze(-1) if key.endswith("weight") else value.flatten()
        elif key.endswith(("running_mean", "running_var")) and value.isnan().any():
            weights[key] = value.nan_to_num(float(key.endswith("var")))
            repaired.append(key)
        elif key.endswith("qkv.weight"):
            weights.setdefault(key.replace("weight", "bias"), torch.zeros(len(value)))
    if repaired:
        warn(f"{path}: reset NaN BatchNorm statistics to 0 and 1 in {first_few(repaired)}.")
    for layer, norm in (("linear1", "norm1"), ("linear3", "norm2")):
        mean = f"encoder.pointnet.{norm}.running_mean"
        weights[mean] = weights[mean] - weights.pop(f"encoder.pointnet.{layer}.bias", 0)


def _manifest(task: str, weights: Weights, stored: dict[str, Any]) -> Manifest:
    def width(layer: str) -> int:
        return len(weights[f"{layer}.weight"])

    dim = width("encoder.pointnet.linear4")
    first, second, third = (width(f"encoder.pointnet.linear{n}") for n in (1, 2, 3))
    blocks = {key.split(".")[3] for key in weights if key.startswith("encoder.transformer.blocks")}
    encoder = TransformerEncoderConfig(
        num_patches=stored.get("tokenizer_num_groups", 64),
        patch_size=stored.get("tokenizer_group_size", 32),
        radius=stored.get("tokenizer_group_radius"),
        pointnet_widths=(first, second, third),
        position_width=width("encoder.position.fc1"),
        dim=dim,
        depth=stored.get("encoder_depth", len(blocks)),
        heads=stored.get("encoder_heads", 6),
        mlp_ratio=width("encoder.transformer.blocks.0.mlp.fc1") / dim,
        position_every_block=stored.get("encoder_add_pos_at_every_layer", True),
    )
    require(
        set(stored.get("val_transformations", ())) <= {"subsample", "center", "unit_sphere"},
        f"The checkpoint is evaluated with {stored.get('val_transformations')}, but point2vec only "
        "samples, centres and scales.",
    )
    if task == "pretrain":
        points = stored.get("transformation_subsample_points", 1024)
        return Manifest(task, encoder, Preprocessing(points))
    if task == "segment":
        layers = tuple(stored.get("seg_head_fetch_layers", (3, 7, 11)))
        parts = tuple(map(tuple, SHAPENET_PARTS.values()))
        segmenter = SegmenterConfig(layers, width("head.merge"))
        names = tuple(SHAPENET_PARTS)
        return Manifest(task, encoder, Preprocessing(2048), segmenter, names, parts)
    pooling = _POOLINGS[stored.get("cls_head_pooling", "mean+max")]
    if "head.layers.8.weight" in weights:
        head = ClassifierConfig("mlp", pooling, width("head.layers.0"))
        classes = width("head.layers.8")
    else:
        head, classes = ClassifierConfig("linear", pooling), width("head.layers.0")
    names = _CLASS_NAMES.get(classes, tuple(map(str, range(classes))))
    return Manifest(task, encoder, Preprocessing(stored.get("num_points", 1024)), head, names)
