"""Callbacks that watch or disturb a run from outside, through `--trainer.callbacks`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from pytorch_lightning import Callback

from point2vec.evaluation import probes
from point2vec.objectives import point2vec
from point2vec.objectives.masking import Mask
from tests.support.runs import wait_until

COLLECTIVES = ("all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier", "reduce")
COLLECTIVES += ("broadcast_object_list", "gather", "scatter", "new_group")


class Witness(Callback):
    """Saves each rank's view of the run as <folder>/<rank>.pt."""

    def __init__(self, folder: str):
        self.folder = Path(folder)
        self.seen = {"clouds": [], "draws": [], "collectives_in_setup": []}

    def setup(self, trainer, task, stage):
        if trainer.datamodule is not None:
            self.seen["collectives_in_setup"] += collectives_in(trainer.datamodule.setup, stage)
        for callback in trainer.callbacks:
            if callback is not self:
                self.seen["collectives_in_setup"] += collectives_in(
                    callback.setup, trainer, task, stage
                )
        self.seen["collectives_in_setup"] += collectives_in(task.setup, stage)
        self.seen["collectives_in_a_barrier"] = collectives_in(trainer.strategy.barrier)
        self.seen["first"] = {name: value.clone() for name, value in task.state_dict().items()}

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        self.seen["clouds"].append(batch.indices)
        self.seen["draws"].append(torch.rand(()).item())

    def on_fit_end(self, trainer, task):
        self.seen.update(
            weights=task.state_dict(), steps=trainer.global_step, planned=task.plan.total_steps
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        torch.save(self.seen, self.folder / f"{trainer.global_rank}.pt")


def collectives_in(hook, *arguments):
    called = []

    def watched(name, real):
        return lambda *args, **kwargs: called.append(name) or real(*args, **kwargs)

    with mock.patch.multiple(dist, **{n: watched(n, getattr(dist, n)) for n in COLLECTIVES}):
        hook(*arguments)
    return called


class Signal(Callback):
    """One rank signals itself, or its whole process group, after a step or while validating."""

    def __init__(
        self,
        step: int,
        rank: int = 0,
        name: str = "SIGTERM",
        group: bool = False,
        validating: bool = False,
    ):
        self.step, self.rank, self.number = step, rank, signal.Signals[name]
        self.group, self.validating = group, validating

    def on_train_batch_start(self, trainer, *_):
        if not self.validating and trainer.global_step == self.step - 1:
            self._send(trainer)

    def on_validation_batch_start(self, trainer, *_, **__):
        if self.validating and trainer.global_step == self.step:
            self._send(trainer)

    def _send(self, trainer):
        if trainer.global_rank == self.rank and self.number:
            if self.group:  # from outside, as a scheduler or a terminal does it
                code = f"import os; os.killpg({os.getpgrp()}, {self.number.value})"
                subprocess.run([sys.executable, "-c", code], start_new_session=True, check=True)
            else:
                os.kill(os.getpid(), self.number)
            self.number = 0


class Resources(Callback):
    def __init__(self, folder: str):
        self.folder, self.rows = Path(folder), []

    def on_train_epoch_end(self, trainer, task):
        family = [psutil.Process(), *psutil.Process().children()]
        self.rows.append(
            [sum(p.memory_info().rss for p in family), sum(p.num_fds() for p in family)]
        )
        (self.folder / f"{trainer.global_rank}.json").write_text(json.dumps(self.rows))


class SameGradients(Callback):
    """Removes all that depends on the rank: draws, and BatchNorm's batch statistics."""

    def __init__(self, path: str):
        self.path = Path(path)

    def on_train_start(self, trainer, task):
        def fixed_mask(centres, config):
            order = centres[:, :, 0].argsort(1)
            return Mask(order[:, :3], order[:, 3:])

        point2vec.draw_mask = fixed_mask
        task.draw_rows = lambda batch, _: torch.arange(64).expand(len(batch.points), -1)
        task.eval()

    def on_before_optimizer_step(self, trainer, task, optimizer):
        if trainer.global_step == 0 and trainer.is_global_zero:
            gradients = {n: p.grad for n, p in task.named_parameters() if p.requires_grad}
            torch.save(gradients, self.path)


class SlowProbe(Callback):
    """The SVM is not done until the ranks have met this often since it began."""

    def __init__(self, meetings: int):
        self.meetings, self.has_waited = meetings, False

    def on_validation_start(self, trainer, task):
        score, dist.all_reduce = probes.score, mock.Mock(wraps=dist.all_reduce)

        def slowly(name, *sets):
            if name == "svm":
                enough = dist.all_reduce.call_count + self.meetings
                wait_until(lambda: dist.all_reduce.call_count >= enough)
                self.has_waited = True
            return score(name, *sets)

        probes.score = slowly

    def on_fit_end(self, trainer, task):
        assert self.has_waited == trainer.is_global_zero


class Poison(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, task, *_):
        if trainer.global_step == self.step:
            task.encoder.position.fc2.bias.data.fill_(torch.nan)


class Shards(Callback):
    """Saves the shards that each rank has read, its steps and its peak memory, as <rank>.json."""

    def __init__(self, folder: str):
        self.folder, self.shards = Path(folder), []

    def on_train_batch_start(self, trainer, task, batch, index):
        self.shards += batch.extras["shard"].tolist()

    def on_train_end(self, trainer, task):
        report = {"shards": self.shards, "steps": trainer.global_step}
        report["megabytes"] = psutil.Process().memory_info().rss / 1e6
        (self.folder / f"{trainer.global_rank}.json").write_text(json.dumps(report))


class StopAtOnce(Callback):
    def on_train_batch_start(self, *_):
        sys.exit("about to train")
