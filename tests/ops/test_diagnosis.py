import pytest
import torch

from point2vec.ops import dispatch, numba_backend


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(dispatch, "CLOUDS", 1)


def reports():
    return {report.name: report for report in dispatch.diagnose(torch.device("cpu"))}


def test_on_a_cpu():
    found = reports()
    assert list(found) == ["triton", "pytorch3d", "numba", "torch"]
    assert [name for name in found if found[name].is_default] == ["numba"]
    assert found["numba"].available
    assert found["torch"].available
    for report in found.values():
        assert report.detail
        assert (report.milliseconds is not None) == report.available


def test_default_follows_the_environment(monkeypatch):
    monkeypatch.setenv("POINT2VEC_BACKEND", "torch")
    assert [report.name for report in reports().values() if report.is_default] == ["torch"]


@pytest.mark.parametrize(
    ("fault", "detail"),
    [(lambda *_: torch.zeros(1), "ball_query disagrees"), (lambda *_: 1 / 0, "ZeroDivisionError")],
)
def test_faulty_backend_is_reported(monkeypatch, fault, detail):
    monkeypatch.setattr(numba_backend, "ball_query", fault)
    found = reports()
    assert not found["numba"].available
    assert detail in found["numba"].detail
    assert found["torch"].available
