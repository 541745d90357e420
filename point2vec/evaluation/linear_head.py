"""Turns a frozen encoder into a model, by fitting a linear head on its embeddings."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from point2vec.cloud import SIZE_WIDTH
from point2vec.data.catalog import strata
from point2vec.data.corpus import Splits
from point2vec.data.packing import CloudSet
from point2vec.evaluation.classifiers import Embedded
from point2vec.evaluation.regression import fit_line
from point2vec.model.inference import sample_batch
from point2vec.model.loading import ModelFile
from point2vec.model.manifest import Manifest
from point2vec.model.model import Model, build
from point2vec.model.seen import TrainingRecord, of_every_class
from point2vec.nn.features import LayerNumbers
from point2vec.nn.heads import ClassifierConfig

_REGRESSION_C = 0.1
HeadWeights = dict[str, Any]


def with_linear_head(
    model: Model,
    sets: list[CloudSet],
    clouds: Embedded,
    splits: Splits[CloudSet],
    seen: TrainingRecord,
    sees_size: bool,
    layers: LayerNumbers,
) -> Model:
    """A classifier, or a model of a number.

    `clouds` are the `sets` end to end, as these `layers` of the model's encoder embed them.
    """
    if splits.has_numbers:
        task = "regress"
        head = _fit_regressor(clouds)
        class_names = splits.class_names
    else:
        task = "classify"
        head, labels = _fit_classifier(clouds)
        class_names = tuple(splits.class_names[label] for label in labels)
    manifest = Manifest(
        task=task,
        encoder=model.manifest.encoder,
        preprocessing=splits.preprocessing,
        head=ClassifierConfig(kind="linear"),
        class_names=class_names,
        layers=layers,
    )
    weights = model.encoder.state_dict(prefix="encoder.")
    for key, value in head.items():
        weights[f"head.{key}"] = torch.tensor(value)
    file = ModelFile(Path("probe"), "probe", manifest, weights, seen=seen)
    result = build(file)
    result.to(next(model.parameters()).device)
    is_tuned = model.head is not None
    _remember(result, sets, clouds, is_tuned, sees_size)
    return result.cpu()


def _fit_regressor(clouds: Embedded) -> HeadWeights:
    line = fit_line(clouds.embeddings, clouds.labels)
    return {
        "centre": line.bias,
        "spread": 1.0,
        "is_log": line.is_log,
        "of_sizes": [0.0] * SIZE_WIDTH,  # the layer reads the sizes itself
        "layers.0.weight": line.weights[None],
        "layers.0.bias": np.zeros(1),
    }


def _fit_classifier(clouds: Embedded) -> tuple[HeadWeights, np.ndarray]:
    """The weights, and the label of each output.

    A logistic regression gives probabilities, unlike an SVM. Each class counts alike.
    """
    scaler = StandardScaler()
    regression = LogisticRegression(C=_REGRESSION_C, class_weight="balanced", max_iter=1000)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # few labels will do
        regression.fit(scaler.fit_transform(clouds.embeddings), clouds.labels)
    weight = regression.coef_ / scaler.scale_  # the scaling goes into the layer
    bias = regression.intercept_ - weight @ scaler.mean_
    if len(weight) == 1:  # of two classes, scikit-learn scores the second against the first
        weight = np.concatenate([-weight, weight]) / 2
        bias = np.concatenate([-bias, bias]) / 2
    head = {"layers.0.weight": weight, "layers.0.bias": bias}
    return head, regression.classes_


def _remember(
    model: Model, sets: list[CloudSet], clouds: Embedded, is_tuned: bool, sees_size: bool
) -> None:
    """Store the embeddings by which the model tells that a cloud is unknown, or on its side.

    A fine-tuned encoder may know these clouds by heart, so its embeddings are from an early block.
    """
    preprocessing = model.manifest.preprocessing
    device = next(model.parameters()).device

    def embed(points: Tensor) -> Tensor:
        _, embeddings = model.head.pool_twice(model.encoder, points.to(device), is_tuned)
        return embeddings

    rows = of_every_class(strata(clouds.labels))
    samples = []
    for split, index in _sources(sets, rows):
        batch = split.batches(preprocessing.num_points)[[index]]
        samples.append(sample_batch(batch, preprocessing, device).cpu())
    embeddings = None
    if not is_tuned and model.manifest.layers is None:  # or `clouds` are from other layers
        embeddings = clouds.embeddings[rows]
    model.seen = model.seen.with_embeddings(
        torch.cat(samples), embed, preprocessing, sees_size, is_tuned, embeddings
    )
    model.unknown = model.seen.unknown(model.head.shape_width, model.task)


def _sources(sets: list[CloudSet], rows: np.ndarray) -> list[tuple[CloudSet, int]]:
    """The set and the index in it of each row, where the rows count through all sets."""
    sources = []
    for split in sets:
        for index in range(len(split)):
            sources.append((split, index))
    return [sources[row] for row in rows]
