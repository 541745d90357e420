"""Measure the speed targets of docs/performance.md, beside whichever peers are installed."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from plain_step import make_plain_step
from timing import gflops, medians

import point2vec
from point2vec import ops
from point2vec.datasets import shapes
from point2vec.datasets.preparation import prepare
from point2vec.evaluation.tables import aligned
from point2vec.inference.cloud_files import CloudFiles
from point2vec.transforms import take

BATCH, POINTS = 32, 8192
Row = tuple[str, float, str]  # what, its value, the target


def load_clouds(paths: list[Path]) -> torch.Tensor:
    random = np.random.default_rng(0)
    if paths:
        files = CloudFiles.find(paths).paths
        clouds = [c for c in map(point2vec.read_points, files) if len(c) >= POINTS]
        if not clouds:
            sys.exit(f"--clouds: no file has {POINTS} points.")
        print(f"Using {min(len(clouds), BATCH)} different clouds", file=sys.stderr)
    else:
        clouds = [shapes.generate(name, POINTS, random)[0] for name in [*shapes.PARTS] * 3]
    chosen = (random.permutation(cloud)[:POINTS] for cloud in islice(cycle(clouds), BATCH))
    return torch.from_numpy(np.stack([prepare(cloud, "y", None, "cloud") for cloud in chosen]))


def timed_fit(
    work: Path, clouds: torch.Tensor, count: int, options: argparse.Namespace, onednn: bool = True
) -> dict[str, float]:
    """Run the real command, in a process of its own, on `count` files."""
    folder, report = work / f"data-{count}" / "train", work / "report.json"
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        np.save(folder / f"{index}.npy", clouds[index % BATCH].numpy())
    clock = {"report": str(report), "onednn": onednn}
    settings = {
        "data.data_dir": folder.parent,
        "data.batch_size": BATCH,
        "data.probes": "[]",
        "model.compile": str(options.compile).lower(),
        "trainer.accelerator": options.device,
        "trainer.devices": 1,
        "trainer.max_steps": options.steps,
        "trainer.limit_val_batches": 0,
        "trainer.default_root_dir": work / "runs",
        "trainer.callbacks+": json.dumps({"class_path": "timing.StepClock", "init_args": clock}),
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    paths = {"PYTHONPATH": str(Path(__file__).parent), "POINT2VEC_CACHE": str(work / "cache")}
    command = [sys.executable, "-m", "point2vec", "fit", "-c", "pretrain", *flags]
    subprocess.run(command, env=os.environ | paths, stdout=sys.stderr, check=True)
    return json.loads(report.read_text())


def training(work: Path, clouds: torch.Tensor, options: argparse.Namespace) -> Iterator[Row]:
    count, on_cpu = 2 * BATCH * options.steps, options.device == "cpu"
    fit = timed_fit(work, clouds, count, options)
    yield "matrix product, GFLOP/s", fit["gflops"], ""
    yield "fit: clouds a second", BATCH / fit["seconds"], ""
    yield "fit: cost of a step", fit["seconds"] / BATCH * fit["gflops"], "at most 15.4" * on_cpu
    yield "fit: peak memory of the process, GB", fit["peak_bytes"] / 1e9, "at most 2.3" * on_cpu
    yield "fit: waiting for data, %", 100 * fit["waiting"] / fit["seconds"], "under 2"
    larger = timed_fit(work, clouds, 10 * count, options)
    yield "fit: ten times the shapes, step time", larger["seconds"] / fit["seconds"], "1"
    if fit["private_bytes"]:
        ratio = larger["private_bytes"] / fit["private_bytes"]
        yield "fit: ten times the shapes, private memory", ratio, "1"
    if on_cpu:
        slow = timed_fit(work, clouds, count, options, onednn=False)
        yield "fit: cost of a step without oneDNN", slow["seconds"] / BATCH * slow["gflops"], ""
    step = partial(make_plain_step(torch.device(options.device)), clouds.to(options.device))
    ratio = medians({"plain": step}, 3)["plain"] / fit["seconds"]
    yield "fit: times the plain step's speed", ratio, "" if on_cpu else "at least 3"


def embedding(work: Path, clouds: torch.Tensor, device: torch.device) -> Iterator[Row]:
    model = point2vec.load(next(work.glob("runs/*/checkpoints/last.ckpt")), device)
    embed, on_cpu = partial(model.embed, clouds[:, :1024].numpy()), device.type == "cpu"
    cost = medians({"": embed}, 5)[""] / BATCH * gflops(device)
    yield "embed: cost", cost, "at most 5.4" * on_cpu
    if on_cpu:
        torch.backends.mkldnn.set_flags(False)
        yield "embed: cost without oneDNN", medians({"": embed}, 5)[""] / BATCH * gflops(device), ""
        torch.backends.mkldnn.set_flags(True)


def sampling(clouds: torch.Tensor) -> Iterator[Row]:
    works: dict[str, Callable[[], object]] = {
        "ours": lambda: ops.farthest_point_sample(clouds, 1024)
    }
    if clouds.is_cpu and find_spec("fpsample"):
        peer: Any = importlib.import_module("fpsample").bucket_fps_kdline_sampling
        for height in (3, 4, 5, 6, 7):
            works[f"h={height}"] = partial(
                _for_each, partial(peer, n_samples=1024, h=height), clouds
            )
    seconds = medians(works, 11)
    ours = seconds.pop("ours")
    yield "FPS 8,192 to 1,024: ms", 1000 * ours, ""
    plain = ops.farthest_point_sample(clouds, 1024, backend="torch")
    same = (ops.farthest_point_sample(clouds, 1024) == plain).float().mean().item()
    yield "FPS: indices equal to the plain version's, %", 100 * same, "100" * clouds.is_cpu
    if seconds:
        yield "FPS: times fpsample's best setting", min(seconds.values()) / ours, "at least 3.5"


def _for_each(sample: Callable[[np.ndarray], object], clouds: torch.Tensor) -> None:
    for cloud in clouds.numpy():
        sample(cloud)


def grouping(clouds: torch.Tensor) -> Iterator[Row]:
    points = clouds[:, :1024].contiguous()
    works: dict[str, Callable[[], object]] = {
        "ours": lambda: ops.knn(take(points, ops.farthest_point_sample(points, 64)), points, 32)
    }
    if find_spec("torch_fps"):
        peer: Any = importlib.import_module("torch_fps").farthest_point_sampling_with_knn
        valid = torch.ones_like(points[:, :, 0], dtype=torch.bool)
        works["peer"] = lambda: peer(points, valid, 64, 32)
    seconds = medians(works, 21)
    yield "FPS and kNN, 1,024 to 64 x 32: ms", 1000 * seconds["ours"], ""
    if "peer" in seconds:
        target = f"at least {4 if points.is_cpu else 1}"
        yield "FPS and kNN: times torch-fps", seconds["peer"] / seconds["ours"], target


def start_up() -> Iterator[Row]:
    command = [sys.executable, "-m", "point2vec", "--help"]
    run = partial(subprocess.run, command, capture_output=True, check=True)
    yield "point2vec --help: s", medians({"": run}, 5)[""], "under 0.3"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default, help="where to run")
    parser.add_argument("--clouds", type=Path, nargs="*", default=[], help="in place of generated")
    parser.add_argument("--steps", type=int, default=8, help="steps of each fit (default: 8)")
    parser.add_argument("--compile", action="store_true", help="compile the step")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    device, clouds = torch.device(options.device), load_clouds(options.clouds)
    with tempfile.TemporaryDirectory() as folder:
        rows = [*training(Path(folder), clouds, options), *embedding(Path(folder), clouds, device)]
    rows += [*sampling(clouds.to(device)), *grouping(clouds.to(device)), *start_up()]

    cpu = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    name = cpu if device.type == "cpu" else torch.cuda.get_device_name()
    hardware = f"torch {torch.__version__}, {name}"
    print(aligned([(hardware, "measured", "target"), *((n, f"{v:.3g}", t) for n, v, t in rows)]))
    if options.json:
        figures = {name: value for name, value, _ in rows}
        options.json.write_text(json.dumps({"hardware": hardware, **figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
