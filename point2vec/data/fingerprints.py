"""Knows a cloud again, also when it was rounded, converted, moved or put in another order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from point2vec.data.sketches import SKETCH_WIDTH, are_sketches, matching_pairs

FOOTPRINT_WIDTH = 5


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """Of some clouds or tiles.

    Attributes:
        hashes: int64 (n,), from `fingerprint`. They match exact copies.
        sketches: float32 (m, SKETCH_WIDTH). A data set has one for each hash, and a benchmark has
            none. A model may have any number, since older files hold hashes alone.
        footprints: int64 (k, FOOTPRINT_WIDTH): the ground of tiles. See scenes/footprints.py.
    """

    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    sketches: np.ndarray = field(default_factory=lambda: np.empty((0, SKETCH_WIDTH), np.float32))
    footprints: np.ndarray = field(default_factory=lambda: np.empty((0, FOOTPRINT_WIDTH), np.int64))

    @staticmethod
    def joined(parts: Sequence["Fingerprints"]) -> "Fingerprints":
        parts = [Fingerprints(), *parts]
        return Fingerprints(
            np.concatenate([part.hashes for part in parts]),
            np.concatenate([part.sketches for part in parts]),
            np.concatenate([part.footprints for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.hashes)

    def are_well_formed(self) -> bool:
        """For those that a file has given."""
        return self.footprints.shape[1] == FOOTPRINT_WIDTH and are_sketches(self.sketches)

    def union(self, other: "Fingerprints") -> "Fingerprints":
        """For a model to keep. Hashes and sketches are no longer in the same order."""
        both = Fingerprints.joined([self, other])
        return Fingerprints(
            np.unique(both.hashes), _distinct_rows(both.sketches), _distinct_rows(both.footprints)
        )

    def take(self, indices: Sequence[int] | np.ndarray) -> "Fingerprints":
        """Of some of a data set's clouds."""
        if not len(self.sketches):
            return Fingerprints(self.hashes[indices])
        return Fingerprints(self.hashes[indices], self.sketches[indices])

    def originals(self) -> np.ndarray:
        """For each cloud of a data set, the index of the first of its copies, or its own."""
        pairs = [pairs_of_equal(self.hashes)]
        if len(self.sketches):
            pairs.append(matching_pairs(self.sketches))
        return first_connected(np.concatenate(pairs), len(self))

    def are_among(self, known: "Fingerprints") -> np.ndarray:
        """Whether each cloud of a data set is one of the `known` clouds, or a copy of one."""
        is_known = np.isin(self.hashes, known.hashes)
        known_count = len(known.sketches)
        if is_known.all() or not known_count or not len(self.sketches):
            return is_known
        rows = np.flatnonzero(~is_known)
        sketches = np.concatenate([known.sketches, self.sketches[rows]])
        originals = first_connected(matching_pairs(sketches), len(sketches))
        is_known[rows] = originals[known_count:] < known_count
        return is_known


def first_of_equal(keys: np.ndarray) -> np.ndarray:
    """For each key, the index at which it first occurs."""
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[numbers]


def pairs_of_equal(keys: np.ndarray) -> np.ndarray:
    """Pairs (n, 2) of indices, which connect the equal keys."""
    return np.column_stack([np.arange(len(keys)), first_of_equal(keys)])


def first_connected(pairs: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` items, the first one that a chain of `pairs` connects it with."""
    links = np.ones(len(pairs), bool)
    graph = coo_array((links, tuple(pairs.T)), shape=(count, count))
    _, components = connected_components(graph, directed=False)
    return first_of_equal(components)


def _distinct_rows(rows: np.ndarray) -> np.ndarray:
    """Compared as bytes, which is fast, and in which NaN equals NaN."""
    row_bytes = rows.itemsize * rows.shape[1]
    records = np.ascontiguousarray(rows).view(f"V{row_bytes}")
    _, firsts = np.unique(records[:, 0], return_index=True)
    return rows[firsts]
