"""Features from chosen layers, and from encoders that merge their patches."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import point2vec
from examples.point_m2ae import PointM2ae
from point2vec import UserError
from point2vec.model.inference import sample_one
from point2vec.model.manifest import Manifest
from point2vec.nn.encoder import interpolate
from tests.support import folders
from tests.support.scripts import tiny_task

CLOUD = folders.cloud(0, 0, count=64)


@pytest.fixture(scope="module")
def model(pretrained):
    return point2vec.load(pretrained)


@pytest.fixture
def merging():
    """Its layers have 8, 8, 4 and 2 patches, of 4, 4, 8 and 16 channels."""
    return tiny_task("Pretrain", encoder=PointM2ae).to_model()


@torch.no_grad()
def plain_layers(model):
    """Each layer's centres and features, taken straight from the encoder."""
    encoder = model.encoder
    patches = encoder.group(torch.from_numpy(model.preprocess(CLOUD)))
    layers = encoder(patches)
    outputs = [encoder.tokenize(patches), *layers.blocks[:-1]]
    features = [F.layer_norm(output, output.shape[-1:]) for output in outputs]
    return [patches.centres, *layers.block_centres], [*features, layers.final]


def pooled(features):
    return np.concatenate([features[0].amax(0), features[0].mean(0)])


def in_sample_frame(model, rows):
    all_points, _ = sample_one(CLOUD, model.manifest.preprocessing, torch.device("cpu"))
    return all_points[rows]


@pytest.mark.parametrize("name", ["model", "merging"])
@pytest.mark.parametrize(
    ("choice", "numbers"),
    [("all", [0, 1, 2, 3]), ("0, 2", [0, 2]), ([3, 1], [3, 1]), (np.int64(0), [0])],
)
def test_each_chosen_layer_is_pooled_and_they_are_joined(request, name, choice, numbers):
    model = request.getfixturevalue(name)
    _, features = plain_layers(model)
    expected = np.concatenate([pooled(features[number]) for number in numbers])
    assert_allclose(model.embed(CLOUD, layers=choice)[0], expected, atol=1e-6)


@pytest.mark.parametrize("choice", ["last", 3, "3"])
def test_the_last_layer_is_the_default(model, choice):
    assert_array_equal(model.embed(CLOUD, layers=choice), model.embed(CLOUD))


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (4, "no layer 4. Its layers run from 0, the patch embedding, to 3"),
        ([-1], "no layer -1"),
        ("1,1", "twice"),
        *((bad, "must be all, last, or numbers") for bad in ("first", "", "0,", [], [0.5], True)),
    ],
)
def test_a_bad_choice_of_layers_is_refused(model, choice, cause):
    with pytest.raises(UserError, match=cause):
        model.embed(CLOUD, layers=choice)


def test_patches_and_points_get_the_chosen_layers(model):
    _, features = plain_layers(model)
    expected = torch.cat([features[0], features[3]], dim=-1)[0]
    patch_features, rows = model.embed_patches(CLOUD, layers=[0, 3])
    assert_allclose(patch_features, expected, atol=1e-6)
    assert_allclose(model.embed_points(CLOUD, layers=[0, 3])[rows], expected, atol=1e-3)


def test_merged_features_lie_beside_their_own_centres(merging):
    centres, features = plain_layers(merging)
    patch_features, rows = merging.embed_patches(CLOUD)
    assert patch_features.shape == (2, 16)
    assert_allclose(patch_features, features[3][0], atol=1e-6)
    assert_allclose(in_sample_frame(merging, rows), centres[3][0], atol=1e-5)
    assert_allclose(merging.embed_points(CLOUD)[rows], patch_features, atol=1e-3)


def test_coarser_layers_are_interpolated_to_the_finest_chosen_one(merging):
    centres, features = plain_layers(merging)
    patch_features, rows = merging.embed_patches(CLOUD, layers=[3, 2])
    assert_allclose(in_sample_frame(merging, rows), centres[2][0], atol=1e-5)
    coarse = interpolate(centres[3], features[3], centres[2])
    assert_allclose(patch_features, torch.cat([coarse, features[2]], dim=-1)[0], atol=1e-6)


def test_poses_that_order_their_patches_differently_are_averaged_by_place(merging):
    preprocessing = replace(merging.manifest.preprocessing, up_axis="any")
    merging.manifest = replace(merging.manifest, preprocessing=preprocessing)
    expected = merging.embed_points(CLOUD)

    def sort_along_x(module, inputs, layers):
        order = layers.centres[0, :, 0].argsort()
        return layers._replace(final=layers.final[:, order], centres=layers.centres[:, order])

    merging.encoder.transformer.register_forward_hook(sort_along_x)
    assert_allclose(merging.embed_points(CLOUD), expected, atol=1e-3)


def test_a_manifest_with_impossible_layers_is_refused(model, segmenter, tmp_path):
    with pytest.raises(UserError, match="no layer 9"):
        replace(model.manifest, layers=(0, 9)).build()
    values = json.loads(point2vec.load(segmenter).manifest.to_json())
    with pytest.raises(UserError, match="cannot have `layers`"):
        Manifest.from_json(json.dumps(values | {"layers": [0]}), tmp_path)
