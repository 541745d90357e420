"""Converts the published checkpoints of point2vec, Point-JEPA and Point-MAE."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from point2vec.checkpoints import renames
from point2vec.checkpoints.manifest import Manifest
from point2vec.datasets.layouts import modelnet_hdf5, scanobjectnn, shapenetpart
from point2vec.datasets.preparation import Preprocessing
from point2vec.errors import UserError, require, warn
from point2vec.nn.encoder import TransformerEncoderConfig
from point2vec.nn.heads import ClassifierConfig, SegmenterConfig

Weights = dict[str, Tensor]

# The first layout with a key that begins with its mark is taken.
_LAYOUTS = [
    ("MAE_encoder.", "Point-MAE", "pretrain", renames.POINT_MAE),
    ("tokenizer.embedding.encoder.", "Point-JEPA", "pretrain", renames.POINT_JEPA),
    ("cls_head.", "point2vec classifier", "classify", renames.CLASSIFIER),
    ("seg_head.", "point2vec segmenter", "segment", renames.SEGMENTER),
    ("regressor.0.", "data2vec-pc", "pretrain", renames.DATA2VEC),
    ("student.", "point2vec", "pretrain", renames.POINT2VEC),
]
_POOLINGS: dict[str, Any] = {
    "mean+max": "max+mean",
    "mean": "mean",
    "max": "max",
    "cls_token": "token",
    "mean+max+cls_token": "token+max+mean",
}
_CLASS_NAMES = {
    len(names): names for names in (modelnet_hdf5.CLASS_NAMES, scanobjectnn.CLASS_NAMES)
}


def convert(contents: dict[str, Any], path: Path) -> tuple[str, Manifest, Weights]:
    theirs = contents.get("state_dict") or contents.get("base_model")
    if not isinstance(theirs, dict) or not all(isinstance(v, Tensor) for v in theirs.values()):
        raise UserError(f"{path}: is no checkpoint that point2vec knows; it has {some(contents)}.")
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
    raise UserError(f"{path}: is no checkpoint that point2vec knows; its keys are {some(theirs)}.")


def some(keys: Any, most: int = 12) -> str:
    names = list(map(str, keys))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _rename(theirs: Weights, table: renames.Table, subject: str) -> Weights:
    ours, unknown = {}, []
    for key, value in theirs.items():
        for pattern, template in table:
            if match := re.fullmatch(pattern, key):
                if template is not None:
                    ours[match.expand(template)] = value
                break
        else:
            unknown.append(key)
    require(not unknown, f"{subject} has unknown keys: {some(unknown)}.")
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
        warn(f"{path}: reset NaN BatchNorm statistics to 0 and 1 in {some(repaired)}.")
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
        parts = tuple(map(tuple, shapenetpart.PARTS.values()))
        segmenter = SegmenterConfig(layers, width("head.merge"))
        names = tuple(shapenetpart.PARTS)
        return Manifest(task, encoder, Preprocessing(2048), segmenter, names, parts)
    pooling = _POOLINGS[stored.get("cls_head_pooling", "mean+max")]
    if "head.layers.8.weight" in weights:
        head = ClassifierConfig("mlp", pooling, width("head.layers.0"))
        classes = width("head.layers.8")
    else:
        head, classes = ClassifierConfig("linear", pooling), width("head.layers.0")
    names = _CLASS_NAMES.get(classes, tuple(map(str, range(classes))))
    return Manifest(task, encoder, Preprocessing(stored.get("num_points", 1024)), head, names)
