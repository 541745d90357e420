"""Show versions and devices, and check and time each kernel back end."""

import platform
from importlib import metadata

import torch

from point2vec import __version__
from point2vec.cli import Parser
from point2vec.ops import dispatch
from point2vec.utils.display import aligned
from point2vec.utils.files import cache_root

_PACKAGES = ("torch", "pytorch-lightning", "numpy", "numba", "triton", "pytorch3d")
_EXTRAS = {
    "las": ("laspy", "lazrs", "pyproj"),
    "e57": ("pye57",),
    "pcd": ("python-neo-lzf",),
    "html": ("plotly",),
    "hub": ("huggingface-hub",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
}


def doctor_parser() -> Parser:
    return Parser("doctor", __doc__)


def run_doctor(arguments: list[str]) -> None:
    doctor_parser().parse_args(arguments)
    _print_versions()
    capability = torch.backends.cpu.get_cpu_capability()
    threads = torch.get_num_threads()
    _print_back_ends("cpu", f"{capability}, {threads} threads")
    for index in range(torch.cuda.device_count()):
        _print_back_ends(f"cuda:{index}", torch.cuda.get_device_name(index))
    print(f"\nTimes are for grouping {dispatch.CLOUDS} clouds of {dispatch.POINTS:,} points.")


def _print_versions() -> None:
    facts = {"point2vec": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        facts[package] = _version(package)
    for extra, packages in _EXTRAS.items():
        versions = [f"{package} {_version(package)}" for package in packages]
        facts[f"extra {extra}"] = ", ".join(versions)
    facts["data cache"] = str(cache_root())
    print(aligned(list(facts.items())))


def _print_back_ends(device_name: str, description: str) -> None:
    device = torch.device(device_name)
    default = dispatch.choose_backend_name(None, device)
    rows = []
    for name in dispatch.BACKENDS:
        title = f"  {name}"
        if name == default:
            title += " (default)"
        findings = dispatch.examine(name, device)
        rows.append((title, *findings))
    print(f"\n{device_name}: {description}")
    print(aligned(rows))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
