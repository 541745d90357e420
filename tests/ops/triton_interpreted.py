"""Run by test_triton.py in a process of its own, with TRITON_INTERPRET=1."""

import pytest

from point2vec.ops import triton_backend
from tests.ops import clouds
from tests.ops.triton_contract import TritonContract


class TestInterpreted(TritonContract):
    def test_reference_outputs(self):
        super().test_reference_outputs(cloud_count=1, query_count=4)  # the interpreter is slow

    @pytest.mark.parametrize("size", [2048, 4096, 8192, 12_288])  # whole tiles, so no padding
    def test_knn_computes_each_distance_once(self, size, monkeypatch):
        distance_bits = triton_backend.distance_bits
        counts = []

        def counting(position, other):
            distances = distance_bits(position, other)
            counts.append(distances.handle.data.size)
            return distances

        monkeypatch.setattr(triton_backend, "distance_bits", counting)
        triton_backend.knn(clouds.scattered(1, 2, seed=1), clouds.scattered(1, size), 5)
        assert sum(counts) == 2 * size
