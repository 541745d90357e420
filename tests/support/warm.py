"""What the fork server loads once, so that the ranks of each test need not. It starts no thread."""

import importlib

from numba.core.registry import cpu_target

for name in (
    *("torch._dynamo", "matplotlib.figure", "sklearn.svm"),
    *("point2vec.cli.train", "tests.support.scripts"),
):
    importlib.import_module(name)
cpu_target.target_context.refresh()
