"""What `validate` and `test` do, each on its split."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, Trainer

from point2vec.cli import Parser
from point2vec.cli.lightning_cli import CLI, require_enough_batches
from point2vec.data import shards
from point2vec.data.corpus import Splits
from point2vec.data.held_out import with_classes_of
from point2vec.data.loaders import evaluation_batches
from point2vec.data.packing import CloudSet
from point2vec.evaluation.corruptions import LEVELS, Corruptions, summary_rows
from point2vec.formats import read_cloud
from point2vec.model.loading import ModelFile
from point2vec.model.model import build
from point2vec.model.up_axis import spread_out
from point2vec.train import ranks
from point2vec.train.datamodule import DataModule
from point2vec.train.logging import describe, evaluation_metrics
from point2vec.train.settings import Settings
from point2vec.train.tasks import Classify, Task
from point2vec.train.tasks.whole_clouds import WholeCloudTask
from point2vec.utils.display import Rows, aligned, as_percentages
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import write_csv, write_json

_VALIDATE = "Evaluate a checkpoint on the val split, or on the test split if there is none."
_TEST = """Evaluate a checkpoint on the test split.

A classifier can vote (--model.votes 10), and be scored on ModelNet-C's corruptions: drawn for your
own data with --corruptions, or from the published files with --corruptions FOLDER.
"""


def run_validate(arguments: list[str]) -> None:
    evaluate(CLI("validate", arguments, _VALIDATE))


def test_parser() -> Parser:
    """For what is not a setting of a run."""
    parser = Parser("test", _TEST, add_help=False)
    parser.add_shared("--corruptions")
    return parser


def run_test(arguments: list[str]) -> None:
    options, others = test_parser().parse_known_args(arguments)
    cli = CLI("test", others, _TEST)
    evaluate(cli, Corruptions.asked_for(options.corruptions, cli.config.seed_everything))


@ranks.dying_with_launcher()
def evaluate(cli: CLI, corruptions: Corruptions | None = None) -> None:
    command = cli.command
    checkpoint = cli.settings.checkpoint
    if checkpoint is None:
        raise UserError(f"`point2vec {command}` needs --ckpt_path, the model to evaluate.")
    stage = "val" if command == "validate" else "test"
    seed = cli.config.seed_everything

    data = cli.instantiate_data()
    if isinstance(data, DataModule):
        _open_as_the_model_knows_it(cli, data, checkpoint)
    else:
        _require_loader(data, stage)
    task = cli.instantiate_task(data, seed, command)
    clouds = None
    split = stage
    if isinstance(data, DataModule):
        ranks.say(f"{data.config.data_dir or 'The data'} is {data.splits.summary()}")
        clouds = data.splits.to_evaluate(stage)
        split = "val" if clouds is data.splits.val else "test"
        is_own_folder = data.config.data_dir and not data.splits.is_benchmark
        if isinstance(task, WholeCloudTask) and is_own_folder:
            _check_up_axis(checkpoint, cli.settings, data.splits, clouds)
    if corruptions:
        _check_corruptions(corruptions, task, data)
    probes = cli.instantiate_probes(task)

    with cli.run_folder(command) as folder:
        precision = cli.config.trainer.precision or "32-true"  # that of `predict`, on a GPU too
        trainer = cli.instantiate_trainer(folder, probes, seed, precision=precision)
        if isinstance(data, DataModule):
            require_enough_batches(trainer, data, stage)
        cli.save_config(trainer, folder)
        getattr(trainer, command)(task, datamodule=data, verbose=False)
        metrics = evaluation_metrics(trainer.callback_metrics)
        for name, value in trainer.callback_metrics.items():  # of a user's own step
            metrics.setdefault(name, value.item())
        if not metrics:
            ranks.say(f"`{command}` has logged no metric.")
        if not trainer.is_global_zero or not metrics:
            return
        if task.results:
            task.write_details(folder, clouds)
        results = _report(task, data, split, metrics)
        results["checkpoint"] = str(checkpoint.path.absolute())
        if corruptions:
            results["corruptions"] = _score_corruptions(corruptions, trainer, clouds, folder)
        write_json(folder / "results.json", results)
        print(f"Results: {folder}")


def _open_as_the_model_knows_it(cli: CLI, data: DataModule, checkpoint: ModelFile) -> None:
    """With the model's own validation clouds, and its own numbers for the classes."""
    knows_its_clouds = len(checkpoint.seen.trained) and data.config.data_dir
    if knows_its_clouds and "data.val_fraction" not in cli.layers.flag_keys:
        data.config = replace(data.config, val_fraction=0)
    cli.open_data(data)
    manifest = checkpoint.manifest
    data.use(with_classes_of(data.splits, manifest.class_names, manifest.parts))


def _require_loader(data: LightningDataModule, stage: str) -> None:
    method = f"{stage}_dataloader"
    require(
        getattr(type(data), method) is not getattr(LightningDataModule, method),
        f"{type(data).__name__} has no {method}. Write one, or give --data.data_dir a folder.",
    )


def _check_up_axis(
    checkpoint: ModelFile, settings: Settings, splits: Splits[Any], clouds: CloudSet
) -> None:
    """As `predict` does, unless these clouds lie beside the training files and are read alike."""
    up_axis = splits.preprocessing.up_axis
    is_as_trained = up_axis == checkpoint.manifest.preprocessing.up_axis
    is_known = splits.train.are_among(checkpoint.seen.trained).any()
    is_chosen = "data.up_axis" in settings.layers.flag_keys
    if is_as_trained and (is_known or is_chosen):
        return
    config = settings.data_config
    sources = [clouds.source(index) for index in spread_out(range(len(clouds)))]
    model = build(checkpoint, None if is_as_trained else up_axis, config.drop_strays)
    if splits.name == shards.LAYOUT:
        model.check_up_axis(shards.cloud_at(file, position) for file, position in sources)
    else:
        model.check_up_axis(read_cloud(file, columns=config.columns) for file, _ in sources)


def _report(
    task: Task[Any], data: LightningDataModule, split: str, metrics: dict[str, float]
) -> dict[str, Any]:
    """Print the scores, and return what results.json holds."""
    count = len(task.results)
    digest = None
    has_intervals = True
    if isinstance(data, DataModule):
        digest = data.splits.digest
        has_intervals = not data.splits.is_benchmark
    scores = describe(metrics, count if has_intervals else 0)
    scored = f"{count:,} {split} {task.evaluates}" if count else split
    print(f"On {scored}: {scores}")
    classes = task.class_table() if count else []
    if classes:
        print(aligned(as_percentages(classes)))
    return {"split": split, **metrics, "data": digest}


# Corruptions


def _check_corruptions(corruptions: Corruptions, task: Task[Any], data: object) -> None:
    require(
        isinstance(task, Classify),
        "--corruptions is for classifiers. For a pretrained encoder, add it to `point2vec probe`.",
    )
    require(isinstance(data, DataModule), "--corruptions needs a folder: give --data.data_dir.")
    corruptions.check(len(task.manifest.class_names), task.preprocessing)


def _score_corruptions(
    corruptions: Corruptions, trainer: Any, clouds: Any, folder: Path
) -> dict[str, Any]:
    task = trainer.lightning_module
    batch_size = trainer.datamodule.config.eval_batch_size
    scored = clouds.subset(range(len(task.results)))
    accuracies = []
    for corrupted in corruptions.sets(scored, task.preprocessing):
        accuracies.append(_accuracy(task, trainer, corrupted, batch_size))
    scores = corruptions.scores(accuracies)
    table = _corruption_table(scores)
    write_csv(folder / "corruptions.csv", table)
    print(f"Corruptions: {corruptions.source}\n{aligned(as_percentages(table))}")
    return scores


@torch.no_grad()
def _accuracy(task: Classify, trainer: Trainer, clouds: CloudSet, batch_size: int) -> float:
    """On this rank alone."""
    device = trainer.strategy.root_device
    batches = clouds.batches(task.config.num_points)
    task.to(device).eval()
    results = []
    with trainer.precision_plugin.forward_context():
        for indices in evaluation_batches(len(clouds), batch_size, rank=0, world_size=1):
            batch = batches[indices]
            task.check_labels(batch)
            results += task.predictions(batch.to(device), task.config.votes)
    return task.summarise(results)["acc"]


def _corruption_table(scores: dict[str, Any]) -> Rows:
    levels = [f"level {level}" for level in LEVELS]
    rows: list[tuple[object, ...]] = [("corruption", "accuracy", *levels)]
    blanks = [""] * len(LEVELS)
    for name, accuracy in summary_rows(scores):
        rows.append((name, accuracy, *scores["levels"].get(name, blanks)))
    return rows
