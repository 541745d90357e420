"""What `point2vec fit` adds to Lightning's Trainer. A script may add any of them to its own."""

from point2vec.train.callbacks import ExactResume, FreezeTransformer, LinearProbes, StopOnSignal
from point2vec.train.saver import AtomicCheckpointIO, Saver

__all__ = [
    "AtomicCheckpointIO",
    "ExactResume",
    "FreezeTransformer",
    "LinearProbes",
    "Saver",
    "StopOnSignal",
]
