"""Our pretraining step without a Trainer, for tools that must watch it from the same process."""

from collections.abc import Callable

import torch
from torch import Tensor

from point2vec import Pretrain
from point2vec.datasets.batch import Batch


def make_step(task: Pretrain, clouds: Tensor, mixed: torch.dtype | None) -> Callable[[], None]:
    """Sampling, the loss, its gradient, AdamW and the teacher's update, on clouds (B, N, 3)."""
    lengths = torch.full(clouds.shape[:1], clouds.shape[1], device=clouds.device)
    batch = Batch(clouds, lengths, torch.zeros_like(lengths), None, {}, ())
    optimizer = torch.optim.AdamW([x for x in task.parameters() if x.requires_grad], fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(clouds.device.type, mixed, enabled=mixed is not None):
            loss = task.compute_losses(batch)["train_loss"]
        loss.backward()
        optimizer.step()
        for teacher, student in task.objective.teachers(task.encoder):
            teacher.follow(student, 0.9998)

    return step
