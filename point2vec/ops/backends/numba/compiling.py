"""How the kernels are compiled and cached."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

from point2vec.errors import warn

# No fast-math: fused or reordered arithmetic would break near-ties unlike the plain version.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile on first call, and cache beside the source or else in the user's cache folder."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # numba found no folder that it can write to
        warn(
            "The numba kernels cannot be cached, so every run compiles them again. "
            "Set NUMBA_CACHE_DIR to a writable folder."
        )
        return numba.njit(**_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile into the calling kernel. Keep both in one file: the cache watches no other."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


if hasattr(os, "register_at_fork"):
    # A worker forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
