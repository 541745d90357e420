"""Our models against what the published implementations compute from the same weights."""

import numpy as np
import pytest
import torch
from torch import nn

import point2vec
from point2vec.model import published as conversion
from point2vec.model.loading import read_model_file
from point2vec.nn.encoder import TransformerEncoder
from point2vec.objectives import OBJECTIVES
from point2vec.objectives.masking import Mask
from tests.reference.checkpoints import LAYOUTS
from tests.support.published import EXPECTED, assert_matches

POINTS = torch.from_numpy(EXPECTED["points_1024"])


def solved(path, name, mask_key):
    stored = read_model_file(path)
    encoder = TransformerEncoder(stored.manifest.encoder)
    objective = OBJECTIVES[name](OBJECTIVES[name].Config(), encoder)
    stored.load_into(encoder, "encoder")
    stored.load_into(objective, "objective")
    hidden = torch.from_numpy(EXPECTED[mask_key])
    mask = Mask(*(flags.nonzero()[:, 1].view(4, -1) for flags in (~hidden, hidden)))
    outcome = objective.forward_loss(encoder, encoder.group(POINTS), mask)
    return nn.ModuleDict({"encoder": encoder, "objective": objective}), outcome


@pytest.mark.parametrize("name", ["point2vec", "data2vec", "point_mae"])
@pytest.mark.slow
def test_embeddings(published, name):
    model = point2vec.load(published(f"{name}_pretrain"))
    assert_matches(model.embed(POINTS), f"{name}_pretrain.embedding")


def test_tokens_and_patch_features(published):
    encoder = point2vec.load(published("point2vec_pretrain")).encoder
    patches = encoder.group(POINTS[:1])
    assert_matches(encoder.pointnet(patches.offsets)[0, :8], "point2vec_pretrain.eval_tokens")
    assert_matches(encoder(patches).final[0, :8], "point2vec_pretrain.eval_patch_features")


@pytest.mark.parametrize(
    ("name", "table"), [("point2vec", conversion.POINT2VEC), ("data2vec", conversion.DATA2VEC)]
)
@pytest.mark.slow
def test_targets_predictions_loss_and_gradients(published, name, table):
    layout = f"{name}_pretrain"
    model, outcome = solved(published(layout), name, "mask")
    assert_matches(outcome.targets[0, :8], f"{layout}.targets")
    assert_matches(outcome.predictions[0, :8], f"{layout}.predictions")
    assert_matches(outcome.loss, f"{layout}.loss")
    outcome.loss.backward()
    expected = conversion._rename(LAYOUTS[layout]["gradient_norms"], table, "")
    found = {key: p.grad.norm().item() for key, p in model.named_parameters() if p.requires_grad}
    assert found.keys() == expected.keys()
    np.testing.assert_allclose([found[k] for k in expected], list(expected.values()), 1e-3, 1e-7)


def test_point_mae_loss(published):
    _, outcome = solved(published("point_mae_pretrain"), "point_mae", "point_mae_pretrain.mask")
    assert_matches(outcome.loss, "point_mae_pretrain.loss")


@pytest.mark.parametrize(
    ("name", "points", "second"), [("modelnet40", 1024, "bathtub"), ("scanobjectnn", 2048, "bin")]
)
@pytest.mark.slow
def test_classifiers(published, name, points, second):
    model = point2vec.load(published(f"point2vec_{name}"))
    assert_matches(model.logits(EXPECTED[f"points_{points}"]), f"point2vec_{name}.logits")
    assert model.class_names[1] == second


@pytest.mark.slow
def test_segmenter(published):
    model = point2vec.load(published("point2vec_shapenetpart"))
    points, categories = EXPECTED["points_2048"], EXPECTED["point2vec_shapenetpart.categories"]
    scores = model(torch.from_numpy(points), torch.from_numpy(categories)).log_softmax(-1)
    assert_matches(scores[:, ::32], "point2vec_shapenetpart.log_probabilities")
    own = np.array(model.manifest.parts[categories[0]])
    expected = own[EXPECTED["point2vec_shapenetpart.log_probabilities"][0][:, own].argmax(1)]
    assert model.segment(points[0], int(categories[0]))[::32].tolist() == expected.tolist()
