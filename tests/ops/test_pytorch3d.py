"""The adapter against the real library, in an environment of its own: see docs/development.md."""

import pytest
import torch

from point2vec.ops.dispatch import diagnose
from tests.ops import clouds
from tests.ops.contract import BackendContract

pytest.importorskip("pytorch3d")


class TestPytorch3d(BackendContract):
    backend = "pytorch3d"

    def test_every_point_of_a_cloud_full_of_duplicates(self):
        self.check_sample(clouds.lattice(3, 400), 400)


@pytest.mark.filterwarnings("ignore:.*numba is not installed")
def test_diagnosis_finds_it():
    (report,) = [r for r in diagnose(torch.device("cpu")) if r.name == "pytorch3d"]
    assert report.available, report.detail
