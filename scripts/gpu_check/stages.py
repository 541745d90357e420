"""The stages. Each returns a line about what it found, or raises."""

import csv
import json
import math
import shlex
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring.figures import Figure
from measuring.modes import MODES, speeds_of_modes
from write_scenes import generate

from gpu_check.running import CHECKOUT, NotApplicableError, Stage, StageFailedError
from point2vec.data import generated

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
    elsewhere = f"--trainer.default_root_dir={stage.folder / 'runs'}"
    stage.python("-m", "point2vec", "fit", *_trainer(stage), *flags, *resume, elsewhere)
    if _losses(stage.folder / "runs")[: len(before)] != before:
        raise StageFailedError("the resumed run's log does not continue the stopped one's")
    losses = _describe_losses(stage.folder / "runs", steps)
    return f"{precision} on {devices} device(s), stopped at step {len(before)}; {losses}"


def compiled_under_ddp(stage: Stage) -> str:
    """torch cuts the graph at DDP's buckets on one device too, which is all a rehearsal takes."""
    environment = {} if stage.machine.has_gpu else _TRACE_ONLY
    devices = 2 if stage.machine.gpus > 1 else 1
    found = _fit_under_ddp(stage, devices, "pretrain", "--model.compile=true", **environment)
    return found + "; traced only" * bool(environment)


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


def fine_tune_under_ddp(stage: Stage) -> str:
    """The transformer is unfrozen after two steps."""
    flags = "--model.frozen_epochs=1", "--trainer.limit_train_batches=2"
    start = f"--model.pretrained_ckpt_path={_pretrained(stage)}"
    return _fit_under_ddp(stage, 1 if stage.machine.gpus == 1 else 2, "finetune", start, *flags)


def few_shot(stage: Stage) -> str:
    sweep = ["fewshot", _pretrained(stage), "generated:24", "--way=2", "--shot=4", "--folds=2"]
    sweep.append(f"--trainer.accelerator={stage.machine.device}")
    short = "--data.batch_size=4", f"--trainer.max_steps={STEPS}"
    _commands(
        stage, [*sweep, *short, "--json=tuned.json"], [*sweep, "--frozen", "--json=frozen.json"]
    )
    for name in ("tuned", "frozen"):
        folds = json.loads((stage.folder / f"{name}.json").read_text())["folds"]
        if len(folds) != 2 or not all(0 <= score <= 1 for of in folds for score in of.values()):
            raise StageFailedError(f"expected the accuracies of 2 folds, and found {folds}")
    return "2 folds, fine-tuned and frozen"


def parts(stage: Stage) -> str:
    stage.folder.mkdir()
    cloud, _ = generated.generate("chair", 3000, np.random.default_rng(0))
    np.save(stage.folder / "chair.npy", cloud)
    fit = _fit(stage, "segment_shapenetpart", _small_batches(stage))
    predict = ["predict", _latest("runs"), "chair.npy", "--category=chair", "--output=parts.csv"]
    _commands(stage, fit[2:], [*predict, f"--device={stage.machine.device}"])
    rows = list(csv.DictReader((stage.folder / "parts.csv").read_text().splitlines()))
    if len(rows) != len(cloud):
        raise StageFailedError(f"expected a part for each of {len(cloud)} points")
    return _describe_losses(stage.folder / "runs", STEPS) + f"; {len(rows):,} points labelled"


def scenes(stage: Stage) -> str:
    """Pretrain, fine-tune, adapt and predict. The tiles are arrays, which need no extra."""
    count = _write_tiles(stage.folder / "tiles", 60 if stage.machine.has_gpu else 20)
    both = ["--data.data_dir=tiles", _small_batches(stage), "--trainer.limit_val_batches=1"]
    pretrain = _fit(stage, "pretrain_scenes", *both, "--trainer.default_root_dir=pretrained")
    classes = "--data.classes={other: [1], ground: [2], tree: [5], building: [6]}"
    start = "--model.pretrained_ckpt_path", _latest("pretrained")
    fit = _fit(stage, "segment_scenes", *both, classes, *start)
    adapt = _fit(stage, "adapt_scenes", *both, "--trainer.default_root_dir=adapted")
    adapt += [] if stage.machine.has_gpu else ["--model.num_points=256"]
    predict = "predict", _latest("adapted"), "tiles/val/tile.npz", "--confidence"
    on_each = ([*predict, f"--device={one}", f"--output={one}.txt"] for one in _devices(stage))
    _commands(stage, pretrain[2:], fit[2:], adapt[2:], *on_each)
    _describe_losses(stage.folder / "adapted", STEPS)
    _describe_losses(stage.folder / "pretrained", STEPS)
    found = {one: np.loadtxt(stage.folder / f"{one}.txt")[:, 1] for one in _devices(stage)}
    if len(found["cpu"]) != count or not (found["cpu"] > 0).all():
        raise StageFailedError(f"expected a class and its probability for each of {count} points")
    # The mean, since a near-tie may give a few points other neighbours.
    error = np.abs(found[stage.machine.device] - found["cpu"]).mean()
    if not error < 0.01:
        raise StageFailedError(f"the probabilities differ from the CPU's by {error:.1e}")
    return _describe_losses(stage.folder / "runs", STEPS) + f"; {count:,} points classified"


def embed(stage: Stage) -> str:
    (stage.folder / "clouds").mkdir(parents=True)
    for index, cloud in enumerate(np.random.default_rng(0).normal(size=(4, 2000, 3))):
        np.save(stage.folder / f"clouds/{index}.npy", cloud * [1, index + 1, 1])
    command, found = ("embed", _pretrained(stage), "clouds"), {}
    _commands(
        stage, *([*command, f"--device={one}", f"--output={one}.npz"] for one in _devices(stage))
    )
    for device in _devices(stage):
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
    return f"{machine.batch_size} clouds a step"


def speed(stage: Stage) -> str:
    """The step eagerly, compiled and as CUDA graphs, beside the plain step."""
    detail = benchmark(("modes",), stage)
    speeds = speeds_of_modes(Figure(**figure) for figure in stage.figures)
    expected = list(MODES) if stage.machine.has_gpu else ["eager", "compiled"]
    failed = [mode for mode in expected if mode not in speeds]
    if failed:
        raise StageFailedError(f"the step did not run in the mode(s) {', '.join(failed)}")
    return detail if stage.machine.has_gpu else f"{detail}; with the compiler off"


def _trainer(stage: Stage) -> list[str]:
    return [
        f"--trainer.accelerator={stage.machine.device}",
        "--trainer.devices=1",
        "--trainer.log_every_n_steps=1",
        "--trainer.enable_progress_bar=false",
    ]


def _fit(stage: Stage, config: str, *flags: str) -> list[object]:
    overlay = ["-c", CHECKOUT / "configs/scenes_gpu.yaml"] if "scenes" in config else []
    if not stage.machine.has_gpu:
        overlay += ["-c", Path(__file__).with_name("rehearsal.yaml")]
    if config == "adapt_scenes":  # the shipped model keeps its architecture
        overlay = []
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


def _fit_under_ddp(stage: Stage, devices: int, config: str, *flags: str, **environment: str) -> str:
    """One GPU is enough to try NCCL and DDP's hooks."""
    ddp = "--trainer.strategy=ddp", f"--trainer.devices={devices}"
    stage.python(*_fit(stage, config, *ddp, *flags), code=0, **environment)
    if "AccumulateGrad node's stream" in stage.log.read_text(errors="replace"):
        raise StageFailedError("DDP accumulates gradients on another stream than the step's")
    return f"on {devices} device(s); " + _describe_losses(stage.folder / "runs", STEPS)


def _commands(stage: Stage, *commands: list[Any]) -> None:
    stage.python("-m", "gpu_check.commands", *(shlex.join(map(str, one)) for one in commands))


def _devices(stage: Stage) -> list[str]:
    return list(dict.fromkeys([stage.machine.device, "cpu"]))


def _small_batches(stage: Stage) -> str:
    """For recipes with more points a cloud."""
    return f"--data.batch_size={max(2, stage.machine.batch_size // 8)}"


def _write_tiles(folder: Path, side: float) -> int:
    """Returns how many points the last one has."""
    for seed, split in enumerate(["train", "val"]):
        scan = generate(seed, side, density=5)
        number, of = scan.attributes["returns"].T
        fields: dict[str, Any] = {"return_number": number, "number_of_returns": of}
        fields["classification"] = scan.parts
        (folder / split).mkdir(parents=True)
        np.savez(folder / split / "tile.npz", points=scan.points, **fields)
    return len(scan.points)


def _latest(root: str) -> str:
    """A checkpoint that an earlier one of the same `_commands` will write."""
    return f"{root}/*/checkpoints/last.ckpt"


def _pretrained(stage: Stage) -> Path:
    return _checkpoint(stage.session.folder / "resume" / "runs")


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
    {
        "resume": partial(stop_and_resume, 1),
        "ddp_finetune": fine_tune_under_ddp,
        "embed": embed,
        "fewshot": few_shot,
    },
    {"scenes": scenes, "parts": parts},
    {"ddp_compiled": compiled_under_ddp},
    {"cuda_graphs": cuda_graphs},
]
MEASUREMENTS: Lane = {
    "speed": speed,
    "profile": partial(benchmark, ("kernels", "profile")),
}
