"""All that the DataModule and the callbacks know of a task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, cast

from pytorch_lightning import LightningModule

from point2vec.checkpoints.manifest import Manifest
from point2vec.errors import require
from point2vec.nn.encoder import Encoder


class HasEncoder(Protocol):
    encoder: Encoder
    manifest: Manifest


def as_task(module: LightningModule) -> HasEncoder:
    require(
        isinstance(getattr(module, "manifest", None), Manifest),
        f"This needs a task of point2vec, such as Pretrain, not {type(module).__name__}.",
    )
    return cast(HasEncoder, module)


@contextmanager
def evaluating(task: LightningModule) -> Iterator[None]:
    """Afterwards each module is in its own mode again, which for a frozen one is not `train`."""
    modes = [(module, module.training) for module in task.modules()]
    task.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
