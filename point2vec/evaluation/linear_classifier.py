"""A classifier from a frozen encoder and a few labelled clouds, without any training run."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from point2vec.checkpoints.stored import Stored
from point2vec.evaluation.probes import Embedded
from point2vec.nn.heads import ClassifierConfig

_COST = 0.1


def with_linear_head(stored: Stored, clouds: Embedded, class_names: tuple[str, ...]) -> Stored:
    """Logistic regression, which unlike an SVM gives probabilities. Each class counts alike."""
    scaler = StandardScaler()
    regression = LogisticRegression(C=_COST, class_weight="balanced", max_iter=1000)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # few labels will do
        regression.fit(scaler.fit_transform(clouds.embeddings), clouds.labels)
    weight = regression.coef_ / scaler.scale_  # the scaling goes into the layer
    bias = regression.intercept_ - weight @ scaler.mean_
    if len(weight) == 1:  # of two classes, scikit-learn scores the second against the first
        weight, bias = np.r_[-weight, weight] / 2, np.r_[-bias, bias] / 2

    head = {"head.layers.0.weight": weight, "head.layers.0.bias": bias}
    weights = {key: value for key, value in stored.weights.items() if key.startswith("encoder.")}
    manifest = replace(
        stored.manifest,
        task="classify",
        head=ClassifierConfig(kind="linear"),
        class_names=tuple(class_names[label] for label in regression.classes_),
        parts=None,
    )
    weights |= {key: torch.from_numpy(value).float() for key, value in head.items()}
    return replace(stored, manifest=manifest, weights=weights)
