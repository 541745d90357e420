"""One round of the SVMs that `-c pretrain` fits 16 times, on made-up embeddings of their size."""

import time
from collections.abc import Iterator

import numpy as np

from measuring.figures import Figure
from measuring.workload import Workload
from point2vec.evaluation import probes
from point2vec.evaluation.classifiers import Embedded
from point2vec.utils.cpu import usable_cpus

# Classes, training clouds, test clouds, and how far apart the classes lie. The SVM takes longer
# the more they overlap, and these give accuracies of about 90% and 75%.
SIZES = {"ModelNet40": (40, 9843, 2468, 0.58), "ScanObjectNN": (15, 11_416, 2882, 0.39)}
WIDTH = 768
_FACTORS = 48  # an encoder's features are far from independent


def made_up(classes: int, train: int, test: int, spread: float) -> tuple[Embedded, Embedded]:
    """Training and test embeddings, in classes of uneven sizes."""
    random = np.random.default_rng(classes)
    count = train + test
    frequencies = np.linspace(1, 8, classes)
    labels = random.choice(classes, count, p=frequencies / frequencies.sum())
    centres = spread * random.normal(size=(classes, _FACTORS))
    factors = centres[labels] + random.normal(size=(count, _FACTORS))
    mixing = 0.07 * random.normal(size=(_FACTORS, WIDTH))
    noise = 0.15 * random.normal(size=(count, WIDTH))
    embeddings = (1 + factors @ mixing + noise).astype(np.float32)
    clouds = Embedded(embeddings, labels)
    rows = np.arange(count)
    return clouds.take(rows[:train]), clouds.take(rows[train:])


def measure(workload: Workload) -> Iterator[Figure]:
    sets = [made_up(*sizes) for sizes in SIZES.values()]
    began = time.perf_counter()
    cpu_before = time.process_time()
    for train, test in sets:
        probes.score("svm", train, test)
        probes.score("svm_standardised", train, test)
    seconds = time.perf_counter() - began
    cpu_seconds = time.process_time() - cpu_before
    yield Figure("probes: seconds a round", seconds)
    yield Figure(f"probes: busy cores, of {usable_cpus()}", cpu_seconds / seconds)
