"""Runs of the real command line on the stand-in GPU."""

import json
from contextlib import contextmanager, nullcontext

import torch
from pytorch_lightning import Callback
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.standin.device import activity
from tests.standin.ranks import as_one_of_four
from tests.support.runs import Run, cli, tiny

_SHORT = (
    "--trainer.max_steps=2",
    "--trainer.limit_val_batches=1",
    "--data.num_workers=0",
    "--data.eval_batch_size=64",  # of four ranks, only the first evaluates its part
)


@contextmanager
def launched_on(devices):
    """Gives the flags for one or four GPUs, and undoes what a Trainer sets for the process."""
    launcher = as_one_of_four() if devices > 1 else nullcontext()
    try:
        with launcher:
            yield ["--trainer.accelerator=auto", f"--trainer.devices={devices}"]
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")


def fit_on(devices, root, configs, *flags):
    with launched_on(devices) as hardware:
        cli(*tiny(root, configs, *_SHORT, *hardware, *flags))
    return Run.only(root)


def ordinary_step(devices, root, configs, *flags):
    """The device's activity from one optimizer step to the next, loader and callbacks included.

    The first step sets things up, and in the second DDP agrees on its buckets, once. A step that
    ends an epoch or writes a row of the log reads its metrics, so this one does neither.
    """
    marks = []
    last_step = 3 if devices > 1 else 2
    stop = json.dumps({"class_path": f"{__name__}.Stop", "init_args": {"step": last_step}})
    longer = "--trainer.max_steps=20", "--trainer.log_every_n_steps=10"
    with register_optimizer_step_post_hook(lambda *_: marks.append(activity.copy())):
        fit_on(devices, root, configs, *longer, f"--trainer.callbacks+={stop}", *flags)
    assert len(marks) == last_step
    return marks[-1].since(marks[-2])


class Stop(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_end(self, trainer, task, *_):
        if trainer.global_step == self.step:
            trainer.should_stop = True

    def on_train_end(self, trainer, task):
        weights = torch.cat([weight.detach().flatten() for weight in task.parameters()])
        assert weights.is_cuda
        assert weights.isfinite().all()
