"""What `point2vec fit` adds to Lightning's Trainer. A script may add any of them to its own."""

from point2vec.train.callbacks import ExactResume, StopOnSignal
from point2vec.train.linear_probes import LinearProbes
from point2vec.train.saver import AtomicCheckpointIO, Saver
from point2vec.train.step_callbacks import FreezeTransformer

__all__ = [
    "AtomicCheckpointIO",
    "ExactResume",
    "FreezeTransformer",
    "LinearProbes",
    "Saver",
    "StopOnSignal",
]
