"""Where a full-size step's time goes, by torch's profiler."""

from collections.abc import Iterator

import torch
from torch.autograd import DeviceType

import point2vec
from measuring.bare_step import make_step
from measuring.figures import Figure
from measuring.workload import Workload

SHOWN = 10


def measure(workload: Workload) -> Iterator[Figure]:
    task = point2vec.Pretrain.from_config("pretrain").to(workload.device)
    mixed = None if workload.on_cpu else torch.bfloat16
    step = make_step(task, workload.clouds.to(workload.device), mixed)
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
