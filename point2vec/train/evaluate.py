"""What `validate` and `test` do, each on its split."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer

from point2vec.data.batches import evaluation_batches
from point2vec.data.corpus import Splits
from point2vec.data.held_out import with_classes_of
from point2vec.data.packing import CloudSet
from point2vec.evaluation.corruptions import LEVELS, Corruptions, summary_rows
from point2vec.formats import read_cloud
from point2vec.model.loading import ModelFile
from point2vec.model.model import build
from point2vec.model.seen import spread_out
from point2vec.train.config import Settings
from point2vec.train.fit import (
    build_probes,
    build_task,
    build_trainer,
    open_data,
    require_enough_batches,
    run_folder,
    save_config,
)
from point2vec.train.logging import describe, evaluation_metrics
from point2vec.train.ranks import dying_with_launcher, say
from point2vec.train.tasks.classify import Classify
from point2vec.utils.display import Rows, aligned, as_percentages
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import write_csv, write_json


@dying_with_launcher()
def evaluate(command: str, settings: Settings, corruptions: Corruptions | None = None) -> None:
    if settings.checkpoint is None:
        raise UserError(f"`point2vec {command}` needs --ckpt_path, the model to evaluate.")
    require(
        not corruptions or settings.task == "classify",
        "--corruptions is for classifiers. For a pretrained encoder, add it to `point2vec probe`.",
    )
    stage, stored = "val" if command == "validate" else "test", settings.checkpoint
    if len(stored.seen.trained) and "data.val_fraction" not in settings.sources.given_flags:
        settings.data_config = replace(settings.data_config, val_fraction=0)  # `seen` knows them
    labels = stored.manifest.class_names, stored.manifest.parts
    corpus = with_classes_of(open_data(settings), *labels)
    task, data = build_task(settings, corpus, settings.config.seed_everything, trains=False)
    corpus = data.corpus
    say(f"{data.config.data_dir} is {corpus.summary()}")
    probes, clouds = build_probes(task, data.config), corpus.to_evaluate(stage)
    if isinstance(task, Classify) and not corpus.is_benchmark:
        _check_up_axis(stored, settings, corpus, clouds)
    if corruptions:
        corruptions.check(len(task.manifest.class_names), task.preprocessing)
    with run_folder(settings, command) as folder:
        trainer = build_trainer(settings, folder, probes)
        require_enough_batches(trainer, data, stage)
        save_config(settings, trainer, folder)
        getattr(trainer, command)(task, datamodule=data, verbose=False)
        metrics = evaluation_metrics(trainer.callback_metrics)
        if not trainer.is_global_zero or not metrics:
            return
        task.write_details(folder, clouds)
        split, count = "val" if clouds is corpus.val else "test", len(task.results)
        scores = describe(metrics, 0 if corpus.is_benchmark else count)
        print(f"On {count:,} {split} {task.evaluates}: {scores}")
        if classes := task.class_table():
            print(aligned(as_percentages(classes)))
        checkpoint = str(stored.path.absolute())
        results: dict[str, Any] = {"split": split, **metrics, "checkpoint": checkpoint}
        results["data"] = corpus.digest
        if corruptions:
            assert isinstance(task, Classify)
            sets = corruptions.sets(clouds.subset(range(count)), task.preprocessing)
            accuracies = [_accuracy(task, trainer, of, data.config.eval_batch_size) for of in sets]
            results["corruptions"] = corruptions.scores(accuracies)
            table = _corruption_table(results["corruptions"])
            write_csv(folder / "corruptions.csv", table)
            print(f"Corruptions: {corruptions.source}\n{aligned(as_percentages(table))}")
        write_json(folder / "results.json", results)
        print(f"Results: {folder}")


def _check_up_axis(stored: ModelFile, settings: Settings, corpus: Splits, clouds: CloudSet) -> None:
    """As `predict` does, unless these lie beside the training files and are read alike."""
    axis, config = corpus.preprocessing.up_axis, settings.data_config
    is_as_trained = axis == stored.manifest.preprocessing.up_axis
    is_known = np.isin(corpus.train.fingerprints, stored.seen.trained).any()
    if not is_as_trained or not (is_known or "data.up_axis" in settings.sources.given_flags):
        files = [clouds.source(index)[0] for index in spread_out(range(len(clouds)))]
        model = build(stored, None if is_as_trained else axis, config.drop_strays)
        model.check_up_axis(read_cloud(file, columns=config.columns) for file in files)


@torch.no_grad()
def _accuracy(task: Classify, trainer: Trainer, clouds: CloudSet, batch_size: int) -> float:
    """On this rank alone."""
    device, batches = trainer.strategy.root_device, clouds.batches(task.config.num_points)
    task.to(device).eval()
    results = []
    with trainer.precision_plugin.forward_context():
        for indices in evaluation_batches(len(clouds), batch_size, 0, 1):
            task.check_labels(batch := batches[indices])
            results += task.predictions(batch.to(device), task.config.votes)
    return task.summarise(results)["acc"]


def _corruption_table(scores: dict[str, Any]) -> Rows:
    blank = [""] * len(LEVELS)
    rows = [(*row, *scores["levels"].get(row[0], blank)) for row in summary_rows(scores)]
    return [("corruption", "accuracy", *(f"level {level}" for level in LEVELS)), *rows]
