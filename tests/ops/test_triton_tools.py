"""Triton's own build step runs here without its tools, in place of the first launch on a GPU."""

import shutil
import sysconfig
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from point2vec.ops import dispatch, torch_backend
from point2vec.ops.triton_tools import describe_missing_tools
from point2vec.utils.errors import Point2VecWarning, UserError

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs triton")
needs_gcc = pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")

CUDA = torch.device("cuda")
EXTENSION = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "empty"};
PyMODINIT_FUNC PyInit_empty(void) { return PyModule_Create(&definition); }
"""


def build_extension(kernels, device):
    import_module("triton.runtime.build").compile_module_from_src(EXTENSION, "empty")


@pytest.fixture(autouse=True)
def first_launch_builds(monkeypatch, tmp_path):
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(dispatch.DEFAULTS, "cuda", ("triton",))
    monkeypatch.setattr(dispatch, "load_backend", lambda name: torch_backend)
    monkeypatch.setattr(dispatch, "find_disagreement", build_extension)


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def wrong_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "gcc"))


@pytest.fixture
def no_headers(monkeypatch, tmp_path):
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme=None: paths)


@pytest.mark.parametrize(
    ("faults", "advice"),
    [
        (["no_compiler"], "needs a C compiler, and finds neither .* apt install build-essential"),
        (["wrong_compiler"], "needs a C compiler, and CC='.*gcc' names no program. Set CC"),
        pytest.param(
            ["no_headers"], r"needs Python.h, .* install python3.\d+-dev", marks=needs_gcc
        ),
        (["no_compiler", "no_headers"], "needs a C compiler.* needs Python.h"),
    ],
)
def test_the_warning_the_error_and_doctor_name_the_cause_and_the_remedy(faults, advice, request):
    for fault in faults:
        request.getfixturevalue(fault)
    with pytest.warns(Point2VecWarning, match=advice):
        assert dispatch.choose_backend_name(None, CUDA) == "torch"
    with pytest.raises(UserError, match=advice) as error:
        dispatch.choose_backend_name("triton", CUDA)
    _, verdict = dispatch.examine("triton", CUDA)
    assert verdict.removeprefix("unavailable: ") in str(error.value)


@needs_gcc
def test_a_cached_build_needs_no_tools(request):
    if describe_missing_tools():
        pytest.skip("needs Python.h")
    build_extension(None, CUDA)
    request.getfixturevalue("no_compiler")
    assert dispatch.find_problem("triton", CUDA) is None


@needs_gcc
def test_another_failure_is_not_blamed_on_the_tools(monkeypatch, tmp_path, no_headers):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(dispatch, "find_disagreement", lambda kernels, device: 1 / 0)
    problem = dispatch.find_problem("triton", CUDA)
    assert problem == "it failed with ZeroDivisionError: division by zero"
