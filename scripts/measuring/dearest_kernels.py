"""Where a full-size step's time goes, by torch's profiler."""

from collections.abc import Callable, Iterator

import torch
from torch.autograd import DeviceType

import point2vec
from measuring.figures import Figure
from measuring.workload import Workload
from point2vec.data.batches import Batch

SHOWN = 10


def measure(workload: Workload) -> Iterator[Figure]:
    step = _make_step(workload)
    step()
    with torch.profiler.profile() as profile:  # it waits for the device before it stops
        step()
    events = [event for event in profile.key_averages() if not event.is_user_annotation]
    if workload.on_cpu:
        times = {event.key: event.self_cpu_time_total for event in events}
    else:
        kernels = [event for event in events if event.device_type == DeviceType.CUDA]
        times = {event.key: event.self_device_time_total for event in kernels}
    if not times:
        raise RuntimeError("The profiler saw no kernel. CUPTI may be missing, or not permitted.")
    total = sum(times.values())
    yield Figure("profile: all kernels of a step, ms", total / 1000)
    for rank, name in enumerate(sorted(times, key=times.__getitem__, reverse=True)[:SHOWN], 1):
        yield Figure(
            f"profile {rank}: {name.removeprefix('void ')[:60]}, %", 100 * times[name] / total
        )


def _make_step(workload: Workload) -> Callable[[], None]:
    """Our step without a Trainer, since the profiler must watch it from the same process."""
    task = point2vec.Pretrain.from_config("pretrain").to(workload.device)
    clouds = workload.clouds.to(workload.device)
    lengths = torch.full(clouds.shape[:1], clouds.shape[1], device=clouds.device)
    batch = Batch(clouds, lengths, torch.zeros_like(lengths), None, {}, ())
    optimizer = torch.optim.AdamW([x for x in task.parameters() if x.requires_grad], fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(clouds.device.type, torch.bfloat16, enabled=not workload.on_cpu):
            loss = task.compute_losses(batch)["train_loss"]
        loss.backward()
        optimizer.step()
        for teacher, student in task.objective.teachers(task.encoder):
            teacher.follow(student, 0.9998)

    return step
