"""What Triton needs from the system, and how to install it.

Triton brings its own compiler for GPU kernels. But on first use it builds a small Python extension
that talks to the CUDA driver, with the system's C compiler and against Python's headers. This file
looks for both where `triton.runtime.build` does.
"""

from __future__ import annotations  # pytorch3d is tested under Python 3.9

import os
import shutil
import sysconfig
from pathlib import Path


def describe_missing_tools() -> str | None:
    """Sentences that name each missing tool and its remedy, or None if nothing is missing."""
    problems = []
    for problem in (_compiler_problem(), _header_problem()):
        if problem is not None:
            problems.append(problem)
    return " ".join(problems) or None


def _compiler_problem() -> str | None:
    compiler = os.environ.get("CC")
    if compiler is not None:
        if shutil.which(compiler):
            return None
        return (
            f"Triton needs a C compiler, and CC={compiler!r} names no program. "
            "Set CC to the path of gcc or clang, or unset it."
        )
    if shutil.which("gcc") or shutil.which("clang"):
        return None
    return (
        "Triton needs a C compiler, and finds neither gcc nor clang. Install one "
        "(on Debian or Ubuntu: apt install build-essential), or set CC to its path."
    )


def _header_problem() -> str | None:
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's scheme points to /usr/local, which has no headers
        scheme = "posix_prefix"
    paths = sysconfig.get_paths(scheme=scheme)
    folder = Path(paths["include"])
    if (folder / "Python.h").is_file():
        return None
    version = sysconfig.get_python_version()
    return (
        f"Triton needs Python.h, which is not in {folder}. Install Python's headers "
        f"(on Debian or Ubuntu: apt install python{version}-dev), or use a Python from uv or conda."
    )
