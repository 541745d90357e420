"""The published layouts' keys, as (pattern, our name). None drops a key; no match is an error."""

Table = list[tuple[str, str | None]]

_LEAF = r"(?P<leaf>weight|bias|running_mean|running_var|num_batches_tracked)"
_IN_TRANSFORMER = (
    r"(?P<rest>(blocks\.\d+\.(norm[12]|attn\.(qkv|proj)|mlp\.fc[12])|norm)\.(weight|bias))"
)


def _layers(theirs: str, ours: str, names: dict[str, str]) -> Table:
    return [(rf"{theirs}{old}\.{_LEAF}", rf"{ours}{new}.\g<leaf>") for old, new in names.items()]


def _transformer(theirs: str, ours: str | None) -> Table:
    return [(rf"{theirs}\.{_IN_TRANSFORMER}", ours and rf"{ours}.\g<rest>")]


_POINTNET = {
    "first_conv.0": "linear1",
    "first_conv.1": "norm1",
    "first_conv.3": "linear2",
    "second_conv.0": "linear3",
    "second_conv.1": "norm2",
    "second_conv.3": "linear4",
}
_MLP = {"0": "fc1", "2": "fc2"}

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
