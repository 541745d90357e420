import copy
import json
import os
import re

import pytest
import torch

import point2vec
from point2vec import Point2VecWarning, UserError
from tests.reference.checkpoints import LAYOUTS, checkpoint
from tests.support.runs import assert_same_weights


def shallow(layout):
    """The layout with one block in each transformer."""
    layout = copy.deepcopy(LAYOUTS[layout])
    deep = [key for key in layout["tensors"] if re.search(r"blocks\.[1-9]", key)]
    for key in deep:
        del layout["tensors"][key]
    layout["other"].get("hyper_parameters", {})["encoder_depth"] = 1
    contents = checkpoint(layout)
    return contents, contents[layout["weights_under"]]


def rename(weights, old, new):
    for key in [key for key in weights if key.startswith(old)]:
        weights[key.replace(old, new, 1)] = weights.pop(key)


@pytest.fixture
def load(tmp_path):
    def load(contents):
        torch.save(contents, tmp_path / "file.ckpt")
        return point2vec.load(tmp_path / "file.ckpt")

    return load


@pytest.mark.parametrize(
    ("layout", "old", "new", "extra"),
    [
        ("point2vec_pretrain", "positional_encoding.", "pos_embedding.", None),
        (
            "point2vec_pretrain",
            "tokenizer.embedding.",
            "tokenizer.embedding.encoder.",
            "predictor.x",
        ),
        ("point_mae_pretrain", "module.", "", None),
    ],
    ids=["older positions", "Point-JEPA", "Point-MAE without module"],
)
def test_other_spellings_give_the_same_model(load, layout, old, new, extra):
    contents, weights = shallow(layout)
    expected = load(contents).state_dict()
    rename(weights, old, new)
    if extra:
        weights[extra] = torch.ones(1)
    assert_same_weights(load(contents).state_dict(), expected)


def test_unknown_and_missing_keys_are_listed(load):
    contents, weights = shallow("point2vec_pretrain")
    weights["student.adapter.weight"] = weights.pop("student.norm.bias")
    with pytest.raises(UserError, match=r"file\.ckpt.*unknown keys: student\.adapter\.weight"):
        load(contents)
    del weights["student.adapter.weight"]
    with pytest.raises(UserError, match=r"missing: encoder\.transformer\.norm\.bias"):
        load(contents)


def test_nan_statistics_are_reset_with_a_warning(load):
    contents, weights = shallow("point2vec_modelnet40")
    for name in ("mean", "var"):
        weights[f"tokenizer.embedding.first_conv.1.running_{name}"][0] = torch.nan
    with pytest.warns(Point2VecWarning, match="NaN BatchNorm"):
        norm = load(contents).encoder.pointnet.norm1
    assert (norm.running_mean[0], norm.running_var[0]) == (0, 1)


def test_a_file_that_would_run_code_is_refused(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="unrestricted unpickling"):
        load({"state_dict": MakesFolder()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("contents", [[1], {"a": 1}, {"state_dict": {"w": torch.ones(1)}}])
def test_foreign_files_are_refused(load, contents):
    with pytest.raises(UserError, match=r"file\.ckpt: is no"):
        load(contents)


@pytest.mark.parametrize("name", ["cut.ckpt", "cut.safetensors"])
def test_truncated_files_are_named(pretrained, tmp_path, name):
    (tmp_path / name).write_bytes(pretrained.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"{name}: is truncated"):
        point2vec.load(tmp_path / name)


def test_a_newer_format_is_refused(load, pretrained):
    contents = torch.load(pretrained, weights_only=True)
    assert json.loads(contents["point2vec_manifest"])["format_version"] == 4  # with no layers
    contents["point2vec_manifest"] = json.dumps({"format_version": 6})
    with pytest.raises(UserError, match=r"format version 6.*Upgrade"):
        load(contents)


def test_a_checkpoint_names_no_class(pretrained):
    contents = torch.load(pretrained, weights_only=True)
    assert "class_path" not in contents["point2vec_manifest"] + contents["point2vec_run"]
    assert "hyper_parameters" not in contents
