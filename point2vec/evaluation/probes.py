"""How well a frozen encoder's embeddings separate classes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils import gen_batches
from torch import Tensor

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


def sampled(batch: Batch, how: Preprocessing, device: torch.device) -> Tensor:
    """What an encoder sees of the clouds in evaluation: (B, num_points, 3 + C)."""
    points = encode(batch.points.to(device), batch.attributes, how.channels)
    return sample_for_evaluation(points, how.num_points, how.unit_sphere)[0]


@torch.no_grad()
def embed_batch(encoders: Sequence[Encoder], batch: Batch, how: Preprocessing) -> np.ndarray:
    """(encoders, B, D). They share the work of sampling."""
    points = sampled(batch, how, next(encoders[0].parameters()).device)
    embeddings = [how.over_poses(encoder.embed, points) for encoder in encoders]
    return torch.stack(embeddings).float().cpu().numpy()


def embed_with(
    encoders: Mapping[str, Encoder], clouds: CloudSet, how: Preprocessing, batch_size: int
) -> dict[str, Embedded]:
    """By each of several encoders of one architecture."""
    # One array from the start: many small ones would be held twice, and would scatter the heap.
    rows: np.ndarray = np.empty(0)
    for indices in progress(evaluation_batches(len(clouds), batch_size, 0, 1), "Embedding"):
        # A subset maps the cache anew, so the pages that have been read do not pile up.
        batch = Batches(clouds.subset(indices), how.num_points)[[*range(len(indices))]]
        embeddings = embed_batch([*encoders.values()], batch, how)
        if not indices[0]:
            rows = np.empty((len(encoders), len(clouds), embeddings.shape[2]), np.float32)
        rows[:, indices] = embeddings
    return {name: Embedded(own, clouds.labels) for name, own in zip(encoders, rows, strict=True)}


def score_on_each(
    encoders: Mapping[str, Encoder],
    fitted: Mapping[str, Embedded],
    sets: Iterable[CloudSet],
    how: Preprocessing,
    batch_size: int,
) -> dict[str, list[float]]:
    """Each encoder's accuracy on each set, with one standardised SVM for all of the sets."""
    embedded = [embed_with(encoders, clouds, how, batch_size) for clouds in sets]
    accuracies = {}
    for name in encoders:
        embeddings, labels = zip(*(of_set.pop(name) for of_set in embedded), strict=True)
        found = _standardised_svm(fitted[name], np.concatenate(embeddings))
        pieces = np.split(found, np.cumsum([*map(len, labels)])[:-1])
        accuracies[name] = [float(np.mean(a == b)) for a, b in zip(pieces, labels, strict=True)]
    return accuracies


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
