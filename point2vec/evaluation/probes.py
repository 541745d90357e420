"""How well a frozen encoder's embeddings separate classes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from point2vec.datasets.cloud_set import Batch, Batches, CloudSet
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.preparation import Preprocessing
from point2vec.datasets.samplers import evaluation_batches
from point2vec.errors import UserError
from point2vec.nn.encoder import Encoder
from point2vec.progress import progress
from point2vec.transforms import sample_for_evaluation

SVM_C = 0.012
PROBES: dict[str, Callable[[], Any]] = {
    "svm": lambda: SVC(kernel="linear", C=SVM_C),
    "svm_standardised": lambda: make_pipeline(StandardScaler(), SVC(kernel="linear", C=SVM_C)),
    "knn": lambda: KNeighborsClassifier(1, metric="cosine"),
}


class Embedded(NamedTuple):
    embeddings: np.ndarray  # (clouds, D)
    labels: np.ndarray  # (clouds,)


def probe_splits(corpus: Corpus, name: str, prefer: str) -> tuple[CloudSet, CloudSet]:
    """The clouds to fit on, and those to score."""
    held_out = corpus.held_out(prefer)
    if held_out is None or len(np.unique(corpus.train.labels)) < 2:
        raise UserError(f"{name}: a probe needs two or more classes, with several clouds each.")
    return corpus.train, held_out


@torch.no_grad()
def embed_batch(encoder: Encoder, batch: Batch, preprocessing: Preprocessing) -> np.ndarray:
    points = batch.points.to(next(encoder.parameters()).device)
    points, _ = sample_for_evaluation(points, preprocessing.num_points, preprocessing.unit_sphere)
    return encoder.embed(points).float().cpu().numpy()


def embed_set(
    encoder: Encoder, clouds: CloudSet, preprocessing: Preprocessing, batch_size: int
) -> Embedded:
    batches = Batches(clouds, preprocessing.num_points)
    order = progress(evaluation_batches(len(clouds), batch_size, 0, 1), "Embedding")
    rows = [embed_batch(encoder, batches[indices], preprocessing) for indices in order]
    return Embedded(np.concatenate(rows), clouds.labels)


def score(probe: str, train: Embedded, test: Embedded) -> float:
    return float(PROBES[probe]().fit(*train).score(*test))
