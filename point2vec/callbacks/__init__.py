"""What `point2vec fit` adds to Lightning's Trainer. A script may add any of them to its own.

The names in `__all__` are public, and the modules in this package are internal.
"""

from point2vec.callbacks.exact_resume import ExactResume
from point2vec.callbacks.freezing import FreezeTransformer
from point2vec.callbacks.probes import LinearProbes
from point2vec.callbacks.saver import Saver
from point2vec.callbacks.signals import StopOnSignal
from point2vec.training.saving import AtomicCheckpointIO

__all__ = [
    "AtomicCheckpointIO",
    "ExactResume",
    "FreezeTransformer",
    "LinearProbes",
    "Saver",
    "StopOnSignal",
]
