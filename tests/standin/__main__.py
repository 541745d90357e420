"""Runs tests on the stand-in GPU: `python -m tests.standin [ARGUMENTS OF PYTEST]`.

The stand-in changes torch for good, and must do so before torch is imported. So these tests have a
process of their own, and their files have names that pytest does not collect by itself.
"""

import ctypes
import gc
import hashlib
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
STUBS = FOLDER / "cuda_stubs.cpp"


def compiled_stubs():
    """The stubs as a shared library, which is kept until they or torch change."""
    torch_folder = Path(find_spec("torch").origin).parent
    identity = f"{torch_folder} {version('torch')} {STUBS.read_text()}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    library = FOLDER / "__pycache__" / f"cuda_stubs_{digest}.so"
    if library.exists():
        return library
    library.parent.mkdir(exist_ok=True)
    temp_path = library.with_suffix(f".{os.getpid()}")
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-w", STUBS, "-o", temp_path]
    command += ["-I", torch_folder / "include", "-L", torch_folder / "lib"]
    command += ["-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch_folder / 'lib'}"]
    subprocess.run(command, check=True)
    return temp_path.replace(library)


def main():
    gc.set_threshold(200_000)  # each operator makes a few objects
    ctypes.CDLL(compiled_stubs())
    from tests.standin import device

    device.install()
    files = ["-o", "python_files=on_*.py", "-p", "no:cacheprovider", str(FOLDER)]
    sys.exit(pytest.main([*files, *sys.argv[1:]]))


if __name__ == "__main__":
    main()
