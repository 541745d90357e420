import pytest
import torch

from point2vec.ops import dispatch, numba_backend

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(dispatch, "CLOUDS", 1)


def test_on_a_cpu():
    result = {name: dispatch.examine(name, CPU) for name in dispatch.BACKENDS}
    assert result["numba"][1] == "agrees with the plain version"
    assert result["torch"][1] == "the plain version"
    for time, verdict in result.values():
        assert time.endswith(" ms") != verdict.startswith("unavailable: ")


@pytest.mark.parametrize(
    ("fault", "detail"),
    [(lambda *_: torch.zeros(1), "ball_query disagrees"), (lambda *_: 1 / 0, "ZeroDivisionError")],
)
def test_faulty_backend_is_reported(monkeypatch, fault, detail):
    monkeypatch.setattr(numba_backend, "ball_query", fault)
    time, verdict = dispatch.examine("numba", CPU)
    assert (time, verdict.split(":")[0]) == ("", "unavailable")
    assert detail in verdict
