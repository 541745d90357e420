"""How well a frozen encoder's embeddings separate classes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils import gen_batches

from point2vec.channels import encode
from point2vec.datasets.batch import Batch, Batches
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.preparation import Preprocessing
from point2vec.datasets.samplers import evaluation_batches
from point2vec.errors import UserError, require
from point2vec.evaluation import svm
from point2vec.nn.encoder import Encoder
from point2vec.progress import progress
from point2vec.transforms import sample_for_evaluation

SVM_C = 0.012
MOST_CLASSES = 2000
_QUERIES_AT_ONCE = 256


class Embedded(NamedTuple):
    embeddings: np.ndarray  # (clouds, D)
    labels: np.ndarray  # (clouds,)


def probe_splits(corpus: Corpus[CloudSet], name: str, prefer: str) -> tuple[CloudSet, CloudSet]:
    """The clouds to fit on, and those to score."""
    held_out, classes = corpus.held_out(prefer), len(np.unique(corpus.train.labels))
    require(
        classes <= MOST_CLASSES,
        f"{name}: has {classes:,} classes, and a probe takes at most {MOST_CLASSES:,}, since it "
        "fits every pair of them. Is each cloud in a folder of its own?",
    )
    if held_out is None or classes < 2:
        raise UserError(f"{name}: a probe needs two or more classes, with several clouds each.")
    return corpus.train, held_out


@torch.no_grad()
def embed_batch(encoder: Encoder, batch: Batch, preprocessing: Preprocessing) -> np.ndarray:
    points = batch.points.to(next(encoder.parameters()).device)
    points = encode(points, batch.attributes, preprocessing.channels)
    points, _ = sample_for_evaluation(points, preprocessing.num_points, preprocessing.unit_sphere)
    return preprocessing.over_poses(encoder.embed, points).float().cpu().numpy()


def embed_set(
    encoder: Encoder, clouds: CloudSet, preprocessing: Preprocessing, batch_size: int
) -> Embedded:
    # One array from the start: many small ones would be held twice, and would scatter the heap.
    rows = np.empty((len(clouds), 0), np.float32)
    for indices in progress(evaluation_batches(len(clouds), batch_size, 0, 1), "Embedding"):
        # A subset maps the cache anew, so the pages that have been read do not pile up.
        batch = Batches(clouds.subset(indices), preprocessing.num_points)[[*range(len(indices))]]
        embeddings = embed_batch(encoder, batch, preprocessing)
        if not rows.size:
            rows = np.empty((len(clouds), embeddings.shape[1]), np.float32)
        rows[indices] = embeddings
    return Embedded(rows, clouds.labels)


def score_encoder(
    encoder: Encoder, sets: Sequence[CloudSet], preprocessing: Preprocessing, batch_size: int
) -> dict[str, float]:
    """Every probe's accuracy on the second set, when it is fitted on the first."""
    train, test = (embed_set(encoder, clouds, preprocessing, batch_size) for clouds in sets)
    return {probe: score(probe, train, test) for probe in PROBES}


def _svm(train: Embedded, test: np.ndarray) -> np.ndarray:
    return svm.predict(*train, test, SVM_C)


def _standardised_svm(train: Embedded, test: np.ndarray) -> np.ndarray:
    scaler = StandardScaler()
    for rows in gen_batches(len(train.labels), svm.MOST_EXACT_ROWS):  # it copies them as float64
        scaler.partial_fit(train.embeddings[rows])
    scale = scaler.transform
    return _svm(Embedded(scale(train.embeddings), train.labels), scale(test))


def _nearest_neighbour(train: Embedded, test: np.ndarray) -> np.ndarray:
    """By cosine. scikit-learn's classifier would take three gigabytes for a large set."""
    directions = normalize(train.embeddings).T
    pieces = progress([*gen_batches(len(test), _QUERIES_AT_ONCE)], "Searching")
    nearest = [(normalize(test[rows]) @ directions).argmax(axis=1) for rows in pieces]
    return train.labels[np.concatenate(nearest)]


# Each gives a class for every test embedding.
PROBES: dict[str, Callable[[Embedded, np.ndarray], np.ndarray]] = {
    "svm": _svm,
    "svm_standardised": _standardised_svm,
    "knn": _nearest_neighbour,
}


def score(probe: str, train: Embedded, test: Embedded) -> float:
    """The accuracy on `test` of a probe that is fitted on `train`."""
    require(
        np.isfinite(train.embeddings).all() and np.isfinite(test.embeddings).all(),
        "The embeddings hold NaN or infinite values, so the encoder has diverged. "
        "Train with a lower learning rate, or in bf16 or float32 and not in fp16.",
    )
    return float(np.mean(PROBES[probe](train, test.embeddings) == test.labels))
