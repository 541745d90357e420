from types import SimpleNamespace

import pytest
import torch

from point2vec import ops
from point2vec.ops import dispatch
from point2vec.ops import torch_backend as plain
from point2vec.utils.errors import Point2VecWarning, UserError
from tests.ops import clouds

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
POINTS = clouds.scattered(1, 20)


def wrong(*arguments):
    return plain.knn(*arguments).flip(2)


def crashing(*arguments):
    raise RuntimeError("no compiler")


def prefer_faulty_backend(monkeypatch, knn):
    """Make triton the CPU's first choice, with the given kNN."""
    kernels, load = SimpleNamespace(**vars(plain) | {"knn": knn}), dispatch.load_backend
    monkeypatch.setitem(dispatch.DEFAULTS, "cpu", ("triton", "numba"))
    monkeypatch.setattr(dispatch, "find_spec", lambda name: True)
    monkeypatch.setattr(dispatch, "load_backend", lambda n: kernels if n == "triton" else load(n))


def test_default_on_a_cpu_and_on_other_devices():
    assert dispatch.choose_backend_name(None, CPU) == "numba"
    assert dispatch.choose_backend_name(None, torch.device("mps")) == "torch"


@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
@pytest.mark.parametrize(
    ("installed", "expected"),
    [({"triton", "pytorch3d"}, "triton"), ({"pytorch3d"}, "pytorch3d"), (set(), "torch")],
)
def test_order_on_cuda(monkeypatch, installed, expected):
    monkeypatch.setattr(dispatch, "find_spec", lambda name: name in installed or None)
    monkeypatch.setattr(dispatch, "load_backend", lambda name: plain)
    monkeypatch.setattr(dispatch, "find_disagreement", lambda kernels, device: None)
    assert dispatch.choose_backend_name(None, CUDA) == expected


def test_argument_beats_environment_beats_default(monkeypatch):
    monkeypatch.setenv("POINT2VEC_BACKEND", "torch")
    assert dispatch.choose_backend_name(None, CPU) == "torch"
    assert dispatch.choose_backend_name("numba", CPU) == "numba"


def test_unknown_name(monkeypatch):
    with pytest.raises(UserError, match="backend must be one of triton, pytorch3d, numba, torch"):
        ops.knn(POINTS, POINTS, 2, backend="cuda")
    monkeypatch.setenv("POINT2VEC_BACKEND", "fast")
    with pytest.raises(UserError, match="POINT2VEC_BACKEND must be one of"):
        ops.knn(POINTS, POINTS, 2)


def test_unavailable_backend_is_an_error(monkeypatch):
    with pytest.raises(UserError, match="does not run on cuda tensors"):
        dispatch.choose_backend_name("numba", CUDA)
    monkeypatch.setattr(dispatch, "find_spec", lambda name: None)
    monkeypatch.setenv("POINT2VEC_BACKEND", "pytorch3d")
    with pytest.raises(UserError, match=r"POINT2VEC_BACKEND=pytorch3d .* not installed"):
        ops.knn(POINTS, POINTS, 2)


@pytest.mark.parametrize(("knn", "reason"), [(wrong, "knn disagrees"), (crashing, "no compiler")])
def test_faulty_default_warns_once_and_gives_way(monkeypatch, knn, reason):
    prefer_faulty_backend(monkeypatch, knn)
    with pytest.warns(Point2VecWarning, match=reason) as warnings:
        result = [ops.knn(POINTS, POINTS, 2) for _ in range(2)]
    assert len(warnings) == 1
    assert torch.equal(result[0], plain.knn(POINTS, POINTS, 2))
    with pytest.raises(UserError, match=reason):
        ops.knn(POINTS, POINTS, 2, backend="triton")
