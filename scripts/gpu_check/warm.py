"""What the fork server loads once, so that its processes need not."""

import gc
import importlib

from numba.core.registry import cpu_target

for name in ("torch._dynamo", "matplotlib.figure", "sklearn.svm", "point2vec.cli.fit"):
    importlib.import_module(name)
cpu_target.target_context.refresh()
gc.freeze()  # or each process would walk all of it, and so copy it
