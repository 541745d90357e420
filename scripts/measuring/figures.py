"""A measured number, and the table of such numbers."""

import os
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from point2vec.utils.display import aligned


class Figure(NamedTuple):
    name: str
    value: float

    def row(self) -> tuple[str, str]:
        return self.name, f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"


def table(hardware: str, figures: Iterable[Figure]) -> str:
    rows = [("Figure", "Measured"), *(figure.row() for figure in figures)]
    return f"{hardware}\n{aligned(rows)}"


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(device)}"
    else:
        name = f"{_processor()}, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} CPUs"
    return f"{name}; torch {torch.__version__}, Python {platform.python_version()}"


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')})"
