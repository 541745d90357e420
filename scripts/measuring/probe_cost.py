"""What the linear probes add to the run of `configs/pretrain.yaml`.

Embedding the benchmarks with a trained model would need both. So the probes are fitted to made-up
embeddings of the same sizes, whose classes overlap about as much as a trained model's.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from measuring.figures import Figure
from measuring.timing import seconds_of
from measuring.workload import Workload
from point2vec.evaluation import probes

VALIDATIONS, TRAINED_CLOUDS = 800 // 50, 64_800 * 512
SETS = {"ModelNet40": (9840, 2468, 40), "ScanObjectNN": (11_416, 2882, 15)}  # train, test, classes
WIDTH, FACTORS = 768, 64
SEPARATION = {"ModelNet40": 0.48, "ScanObjectNN": 0.32}  # for accuracies near 90% and 75%
LARGEST_SHARE = 0.05


def measure(workload: Workload) -> Iterator[Figure]:
    fitting = sum(
        seconds_of(partial(probes.score, probe, *made_up_embeddings(name)))
        for name in SETS
        for probe in ("svm", "svm_standardised")
    )
    yield Figure("probes: fitting at one validation, s", fitting)
    shortest = VALIDATIONS * fitting / LARGEST_SHARE
    yield Figure("probes: shortest run of which fitting is under 5%, hours", shortest / 3600)
    if speed := workload.clouds_per_second:
        # An upper bound: embedding a cloud is counted as dear as training on it.
        embedding = sum(train + test for train, test, _ in SETS.values()) / speed
        probing = VALIDATIONS * (fitting + embedding)
        share = probing / (probing + TRAINED_CLOUDS / speed)
        yield Figure("probes: share of 800 epochs on this device, %", 100 * share, at_most=5)


def made_up_embeddings(name: str) -> tuple[probes.Embedded, probes.Embedded]:
    """Training and test rows, which vary along a few directions as real embeddings do."""
    (train, test, classes), random = SETS[name], np.random.default_rng(0)
    frequencies = np.geomspace(1, 10, classes)  # both benchmarks' classes differ in size
    labels = random.choice(classes, train + test, p=frequencies / frequencies.sum())
    factors = SEPARATION[name] * random.normal(size=(classes, FACTORS))[labels]
    factors += random.normal(size=factors.shape)
    rows = factors @ random.normal(size=(FACTORS, WIDTH)) / FACTORS**0.5
    rows = (0.3 * rows + 0.05 * random.normal(size=rows.shape)).astype(np.float32)
    return probes.Embedded(rows[:train], labels[:train]), probes.Embedded(
        rows[train:], labels[train:]
    )
