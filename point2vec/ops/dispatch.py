"""Choose the back end for a call."""

from __future__ import annotations

import importlib
import os
from functools import cache
from typing import cast

import torch

from point2vec.errors import UserError, warn
from point2vec.ops.backends import BACKENDS, Kernels
from point2vec.ops.self_check import find_disagreement

ENVIRONMENT_VARIABLE = "POINT2VEC_BACKEND"


def choose_backend(name: str | None, device: torch.device) -> Kernels:
    return load_backend(choose_backend_name(name, device))


def choose_backend_name(name: str | None, device: torch.device) -> str:
    """The back end asked for by argument, else by the environment, else the device's default."""
    source = "backend"
    if name is None:
        name, source = os.environ.get(ENVIRONMENT_VARIABLE), ENVIRONMENT_VARIABLE
    if not name:
        return _default_backend_name(device)
    check_backend_name(name, source)
    if problem := find_problem(name, device):
        raise UserError(
            f"{source}={name} cannot be used on {device}: {problem}. "
            f"Choose another back end, or leave {source} unset."
        )
    return name


def check_backend_name(name: str | None, source: str = "backend") -> None:
    if name is not None and name not in BACKENDS:
        raise UserError(f"{source} must be one of {', '.join(BACKENDS)}, not {name!r}.")


@cache
def load_backend(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"point2vec.ops.backends.{name}"))


@cache
def find_problem(name: str, device: torch.device) -> str | None:
    """Why a back end cannot be used on a device, or None if it can."""
    backend = BACKENDS[name]
    if not backend.is_installed():
        return f"{name} is not installed"
    try:
        kernels = load_backend(name)
        if not kernels.runs_on(device):
            return f"it does not run on {device.type} tensors"
        return find_disagreement(kernels, device) if backend.checked_on_first_use else None
    except Exception as error:  # compilers, drivers and binary extensions fail in many ways
        return f"it failed with {type(error).__name__}: {error}"


@cache
def _default_backend_name(device: torch.device) -> str:
    for name, backend in BACKENDS.items():
        if device.type not in backend.default_on:
            continue
        if backend.optional and not backend.is_installed():
            continue
        problem = find_problem(name, device)
        if problem is None:
            return name
        warn(f"Using a slower back end than {name} on {device}, because {problem}.")
    return "torch"
