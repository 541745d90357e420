from point2vec.ops import torch_backend as plain
from tests.ops import clouds
from tests.ops.contract import BackendContract


class TestTorch(BackendContract):
    backend = "torch"

    def test_queries_in_several_chunks(self, monkeypatch):
        monkeypatch.setattr(plain, "DISTANCES_AT_ONCE", 600)
        queries, points = clouds.scattered(2, 10, seed=1), clouds.scattered(2, 100)
        self.check_knn(queries, points, 5)
        self.check_ball(queries, points, 5, 0.4)
