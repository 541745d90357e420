"""The stages. Each returns a line about what it found, or raises."""

import csv
import json
import math
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from gpu_check.running import CHECKOUT, NotApplicableError, Stage, StageFailedError

STEPS = 6
# A rehearsal traces the step and its gradient, but spares the minute of generating C++ from them.
_TRACE_ONLY = {"TORCH_COMPILE_OVERRIDE_BACKENDS": ">=0:aot_eager"}


def comparison(name: str, stage: Stage) -> str:
    return stage.python("-m", f"gpu_check.{name}", stage.machine.device)


def float16(stage: Stage) -> str:
    stage.python(*_fit(stage, "pretrain", "--trainer.precision=16-mixed"))
    remark = "" if stage.machine.has_gpu else "; on a CPU, Lightning takes bf16 for it"
    return _describe_losses(stage.folder / "runs", STEPS) + remark


def stop_and_resume(devices: int, stage: Stage) -> str:
    """In the GPU's usual precision, which is bf16 where it has it."""
    if stage.machine.has_gpu and stage.machine.gpus < devices:
        raise NotApplicableError(f"it needs {devices} GPUs")
    precision = "bf16-mixed" if stage.machine.has_bf16 else "16-mixed"
    flags = f"--trainer.devices={devices}", f"--trainer.precision={precision}"
    first = stage.folder / "first"
    endless = "--trainer.max_steps=50000", f"--trainer.default_root_dir={first}"
    with stage.started(*_fit(stage, "pretrain", *flags, *endless)) as process:
        stage.wait_until(lambda: len(_losses(first)) >= STEPS // 2 or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
        stage.finish(process, code=128 + signal.SIGTERM)
    before = _losses(first)
    steps = len(before) + STEPS // 2
    resume = f"--ckpt_path={_checkpoint(first)}", f"--trainer.max_steps={steps}"
    stage.python("-m", "point2vec", "fit", *_trainer(stage), *flags, *resume)
    if _losses(stage.folder / "runs")[: len(before)] != before:
        raise StageFailedError("the resumed run's log does not continue the stopped one's")
    losses = _describe_losses(stage.folder / "runs", steps)
    return f"{precision} on {devices} device(s), stopped at step {len(before)}; {losses}"


def compiled(stage: Stage) -> str:
    environment = {} if stage.machine.has_gpu else _TRACE_ONLY
    stage.python(*_fit(stage, "pretrain", "--model.compile=true"), code=0, **environment)
    return _describe_losses(stage.folder / "runs", STEPS) + "; traced only" * bool(environment)


def cuda_graphs(stage: Stage) -> str:
    command = _fit(stage, "pretrain", "--model.compile=true", "--model.cuda_graphs=true")
    if not stage.machine.has_gpu:
        stage.python(*command, code=2)
        if "cuda_graphs needs a GPU" not in stage.log.read_text():
            raise StageFailedError("it was refused for another reason than the lack of a GPU")
        return "refused on a CPU, as it should be"
    # With accumulation, since gradients must then survive a replay.
    accumulate = "--trainer.accumulate_grad_batches=2"
    stage.python(*command, accumulate, "--trainer.callbacks+=gpu_check.graphs.RequireCudaGraphs")
    return "captured; " + _describe_losses(stage.folder / "runs", STEPS)


def fine_tune(stage: Stage) -> str:
    pretrained = _checkpoint(stage.session.folder / "resume" / "runs")
    stage.python(*_fit(stage, "finetune", f"--model.pretrained_ckpt_path={pretrained}"))
    return _describe_losses(stage.folder / "runs", STEPS)


def embed(stage: Stage) -> str:
    checkpoint = _checkpoint(stage.session.folder / "finetune/runs")
    (stage.folder / "clouds").mkdir(parents=True)
    for index, cloud in enumerate(np.random.default_rng(0).normal(size=(4, 2000, 3))):
        np.save(stage.folder / f"clouds/{index}.npy", cloud * [1, index + 1, 1])
    found = {}
    for device in dict.fromkeys([stage.machine.device, "cpu"]):
        flags = f"--device={device}", f"--output={device}.npz"
        stage.python("-m", "point2vec", "embed", checkpoint, "clouds", *flags)
        with np.load(stage.folder / f"{device}.npz") as file:
            found[device] = file["embeddings"]
    if len(found["cpu"]) != 4 or not np.isfinite(found["cpu"]).all():
        raise StageFailedError("expected a finite embedding for each of 4 files")
    if not stage.machine.has_gpu:
        return f"embeddings {found['cpu'].shape}"
    error = np.abs(found["cuda"] - found["cpu"]).max()
    if not error < 0.01:
        raise StageFailedError(f"the embeddings differ from the CPU's by {error:.1e}")
    return f"embeddings {found['cuda'].shape}, within {error:.1e} of the CPU's"


def benchmark(parts: tuple[str, ...], stage: Stage) -> str:
    machine, report = stage.machine, stage.folder / "figures.json"
    sizes = f"--batch_size={machine.batch_size}", f"--rounds={3 if machine.has_gpu else 1}"
    flags = f"--device={machine.device}", f"--json={report}", *sizes, "--only", *parts
    # Even tracing the full-size model would double a rehearsal's time.
    environment = {} if machine.has_gpu else {"TORCHDYNAMO_DISABLE": "1"}
    stage.python(CHECKOUT / "scripts/benchmark.py", *flags, code=0, **environment)
    stage.figures += json.loads(report.read_text())["figures"]
    uncompiled = "compiled" in parts and not machine.has_gpu
    return f"{machine.batch_size} clouds a step" + "; with the compiler off" * uncompiled


def _trainer(stage: Stage) -> list[str]:
    return [
        f"--trainer.accelerator={stage.machine.device}",
        "--trainer.devices=1",
        "--trainer.log_every_n_steps=1",
        "--trainer.enable_progress_bar=false",
    ]


def _fit(stage: Stage, config: str, *flags: str) -> list[object]:
    overlay = [] if stage.machine.has_gpu else ["-c", Path(__file__).with_name("rehearsal.yaml")]
    probes = ["--data.probes=[generated:4]"] if config == "pretrain" else []
    return [
        *("-m", "point2vec", "fit", "-c", CHECKOUT / f"configs/{config}.yaml", *overlay),
        f"--data.data_dir=generated:{64 if stage.machine.has_gpu else 4}",
        f"--data.batch_size={stage.machine.batch_size}",
        f"--trainer.max_steps={STEPS}",
        *probes,
        *_trainer(stage),
        *flags,
    ]


def _checkpoint(root: Path) -> Path:
    for path in root.glob("*/checkpoints/last.ckpt"):
        return path
    raise StageFailedError(f"the stage `{root.parent.name}` left no checkpoint")


def _losses(root: Path) -> list[float]:
    rows = [
        row
        for file in root.glob("*/metrics.csv")
        for row in csv.DictReader(file.read_text().splitlines())
    ]
    return [float(row["train_loss"]) for row in rows if row.get("train_loss")]


def _describe_losses(root: Path, steps: int) -> str:
    losses = _losses(root)
    if len(losses) != steps or not all(map(math.isfinite, losses)):
        raise StageFailedError(f"expected {steps} finite losses, and found {losses}")
    _checkpoint(root)
    return f"loss {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps"


Lane = dict[str, Callable[[Stage], str]]  # its stages run one after the other
CHECKS: list[Lane] = [
    {
        "kernels": partial(comparison, "kernels"),
        "reference": partial(comparison, "reference"),
        "fp16": float16,
        "ddp": partial(stop_and_resume, 2),
    },
    {"resume": partial(stop_and_resume, 1), "finetune": fine_tune, "embed": embed},
    {"compiled": compiled},
    {"cuda_graphs": cuda_graphs},
]
MEASUREMENTS: Lane = {
    "speed": partial(benchmark, ("step",)),
    "profile": partial(benchmark, ("kernels", "profile")),
    "compiled_speed": partial(benchmark, ("compiled",)),
}
