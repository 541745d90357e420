"""Few-shot accuracy: a full fine-tune for each fold, or a probe on frozen features.

Further arguments (-c OVERLAY, --model.*, --trainer.*) change configs/fewshot.yaml.
"""

import argparse
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from point2vec.commands.arguments import Parser, positive, write_json
from point2vec.commands.runs import assembly
from point2vec.commands.runs.layers import recipe
from point2vec.commands.runs.lightning_cli import RunCLI
from point2vec.datasets import episodes
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.preparation import Preprocessing
from point2vec.errors import UserError, require
from point2vec.evaluation import probes
from point2vec.inference.model import usable_device
from point2vec.nn.transformer_encoder import build_encoder

Scores = dict[str, float]
_DECIDED_HERE = (
    "--ckpt_path",
    "--model.pretrained_ckpt_path",
    "--data.data_dir",
    "--seed_everything",
    "--task",
)


def parser() -> Parser:
    parser = Parser("fewshot", __doc__)
    parser.add_checkpoint()
    parser.add_argument("data_dir", help="the published ModelNetFewshot, or any labelled folder")
    parser.add_argument("--way", type=positive, default=5, help="classes a fold (default: 5)")
    parser.add_argument("--shot", type=positive, default=10, help="clouds a class (default: 10)")
    parser.add_argument("--folds", type=positive, default=10, help="folds to run (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="of the episodes and runs (default: 0)")
    parser.add_argument(
        "--frozen", action="store_true", help="fit a standardised SVM on frozen features instead"
    )
    parser.add_argument(
        "--from_scratch", action="store_true", help="use the architecture without its weights"
    )
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="results, saved after each fold; a stopped sweep continues from them "
        "(default: a file under runs/fewshot, named after the settings)",
    )
    return parser


def run(arguments: list[str]) -> None:
    options, overrides = parser().parse_known_args(arguments)
    require(options.way > 1 and options.seed >= 0, "--way must be 2 or more, and --seed 0 or more.")
    for flag in overrides:
        require(
            flag.partition("=")[0] not in _DECIDED_HERE,
            f"{flag} does not apply to fewshot, which takes CHECKPOINT, DATA_DIR and --seed.",
        )
    fixed = ["--model.pretrained_ckpt_path", str(options.checkpoint)]
    cli = RunCLI(
        "fewshot",
        __doc__,
        ["-c", "fewshot", *overrides, *fixed, "--data.data_dir", options.data_dir],
    )
    if cli.layers.pretrained is None or cli.layers.task != "classify":
        raise UserError("A config for fewshot must have task classify, and no ckpt_path.")
    require(
        not (cli.data_config.val_fraction or cli.config.trainer.logger),
        "fewshot has no use for data.val_fraction or trainer.logger.",
    )
    episode = _episodes(cli, options)

    settings = _settings(cli, options, episode(0))
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
    title = f"{options.way}way_{options.shot}shot"
    root = Path(cli.config.trainer.default_root_dir)
    path = options.json or root / "fewshot" / f"{title}-{digest}.json"
    folds = _finished_folds(path, settings)
    if folds:
        print(f"Continuing from {len(folds)} finished fold(s) in {path}")
    for fold in range(len(folds), options.folds):
        score = _probe if options.frozen else _fine_tune
        folds.append(score(cli, episode(fold), options.seed + fold, options.from_scratch))
        write_json(path, {"settings": settings, "summary": _summary(folds), "folds": folds})
        print(
            f"fold {fold}: " + ", ".join(f"{k} {v:.1%}" for k, v in folds[-1].items()), flush=True
        )
    figures = [
        f"{name.replace('_', ' ')} {100 * value['mean']:.1f} ± {100 * value['std']:.1f}"
        for name, value in _summary(folds[: options.folds]).items()
    ]
    print(f"Results: {path}")
    print(f"{options.way:>2}-way {options.shot}-shot, {options.folds} folds: {' | '.join(figures)}")


def _episodes(cli: RunCLI, options: argparse.Namespace) -> Callable[[int], Corpus]:
    way, shot, root = options.way, options.shot, Path(options.data_dir)
    if not episodes.holds_published_episodes(root):
        corpus = assembly.open_data(cli)
        return lambda fold: episodes.draw_episode(corpus, way, shot, [options.seed, fold])
    files = [root / f"{way}way_{shot}shot" / f"{fold}.pkl" for fold in range(options.folds)]
    for file in files:
        require(file.is_file(), f"{file}: this episode is missing.")
    return lambda fold: episodes.read_episode(files[fold], way, cli.data_config.scale)


def _settings(cli: RunCLI, options: argparse.Namespace, first: Corpus) -> dict[str, Any]:
    """Everything that a fold's result depends on. Files count by their content."""
    with options.checkpoint.open("rb") as file:
        weights = hashlib.file_digest(file, "sha256").hexdigest()
    clouds = hashlib.sha256()
    for index in range(len(first.train)):
        clouds.update(first.train.cloud(index)[0].tobytes())
    names = "way", "shot", "seed", "frozen", "from_scratch"
    settings = {name: getattr(options, name) for name in names} | recipe(cli.settings())
    for key in ("model.pretrained_ckpt_path", "data.data_dir", "data.num_workers"):
        del settings[key]
    precision = cli.config.trainer.precision
    return settings | {"checkpoint": weights, "data": clouds.hexdigest(), "precision": precision}


def _finished_folds(path: Path, settings: dict[str, Any]) -> list[Scores]:
    if not path.exists():
        return []
    try:
        earlier = json.loads(path.read_text(encoding="utf-8"))
        different = [
            key for key, value in settings.items() if earlier["settings"].get(key) != value
        ]
        folds = list(earlier["folds"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: holds no few-shot results. Choose another --json.") from error
    require(
        not different,
        f"{path}: holds results for another {', '.join(different)}. Choose another --json.",
    )
    return folds


def _summary(folds: list[Scores]) -> dict[str, Scores]:
    columns = {name: np.array([fold[name] for fold in folds]) for name in folds[0]}
    return {name: {"mean": row.mean(), "std": row.std()} for name, row in columns.items()}


def _fine_tune(cli: RunCLI, episode: Corpus, seed: int, from_scratch: bool) -> Scores:
    task, data = assembly.build_task(cli, episode, seed)
    if not from_scratch and cli.layers.pretrained is not None:
        task.start_from(cli.layers.pretrained)
    unused = Path(cli.config.trainer.default_root_dir) / "fewshot"
    trainer = assembly.build_trainer(cli, unused, False, logger=False, enable_progress_bar=False)
    require(trainer.world_size == 1, "A fold trains on one device: leave --trainer.devices at 1.")
    require(
        trainer.limit_val_batches, "A fold needs its validation: trainer.limit_val_batches is 0."
    )
    trainer.fit(task, datamodule=data)
    return {"last": task.latest["val_acc"], "best_on_test": task.best["val_acc"]}


def _probe(cli: RunCLI, episode: Corpus, seed: int, from_scratch: bool) -> Scores:
    torch.manual_seed(seed)
    encoder = build_encoder(cli.model_config.encoder)
    if not from_scratch and cli.layers.pretrained is not None:
        cli.layers.pretrained.load_into(encoder, "encoder")
    encoder.to(usable_device("cpu" if cli.config.trainer.accelerator == "cpu" else "auto")).eval()
    settings = Preprocessing(cli.model_config.num_points, episode.up_axis, episode.scale)
    train, test = (
        probes.embed_set(encoder, clouds, settings, cli.data_config.eval_batch_size)
        for clouds in probes.probe_splits(episode, "The episode", "test")
    )
    return {"frozen": probes.score("svm_standardised", train, test)}
