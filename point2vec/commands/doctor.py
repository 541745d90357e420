"""Show versions and devices, and check and time each kernel back end on each of them."""

import platform
from importlib import metadata

import torch

from point2vec import __version__
from point2vec.commands.arguments import Parser
from point2vec.datasets.cache_folders import cache_root
from point2vec.evaluation.tables import aligned
from point2vec.ops import dispatch

_PACKAGES = ("torch", "pytorch-lightning", "numpy", "numba", "triton", "pytorch3d")
_EXTRAS = {
    "las": ("laspy", "lazrs", "pyproj"),
    "e57": ("pye57",),
    "pcd": ("python-neo-lzf",),
    "html": ("plotly",),
    "hub": ("huggingface-hub",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
}


def parser() -> Parser:
    return Parser("doctor", __doc__)


def run(arguments: list[str]) -> None:
    parser().parse_args(arguments)
    facts = [("point2vec", __version__), ("python", platform.python_version())]
    facts += [(name, _version(name)) for name in _PACKAGES]
    for extra, packages in _EXTRAS.items():
        facts.append((f"extra {extra}", ", ".join(f"{name} {_version(name)}" for name in packages)))
    print(aligned([*facts, ("data cache", str(cache_root()))]))

    capability = torch.backends.cpu.get_cpu_capability()
    devices = {"cpu": f"{capability}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        devices[f"cuda:{index}"] = torch.cuda.get_device_name(index)
    for device, description in devices.items():
        rows = [
            (
                f"  {report.name}" + (" (default)" if report.is_default else ""),
                "" if report.milliseconds is None else f"{report.milliseconds:.1f} ms",
                report.detail if report.available else f"unavailable: {report.detail}",
            )
            for report in dispatch.diagnose(torch.device(device))
        ]
        print(f"\n{device}: {description}\n{aligned(rows)}")
    print(f"\nTimes are for grouping {dispatch.CLOUDS} clouds of {dispatch.POINTS:,} points.")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
