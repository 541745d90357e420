"""What `validate` and `test` do, each on its split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pytorch_lightning import Trainer

from point2vec.data.batches import evaluation_batches
from point2vec.data.corpus import CloudSet
from point2vec.evaluation.corruptions import LEVELS, Corruptions, summary_rows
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
from point2vec.train.ranks import dying_with_launcher
from point2vec.train.tasks.classify import Classify
from point2vec.utils.display import Rows, aligned, as_percentages
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import write_csv, write_json


@dataclass(frozen=True)
class EvaluationReport:
    split: str
    count: int
    items: str  # what was counted, such as clouds
    metrics: dict[str, float]
    classes: Rows
    corruptions: dict[str, Any] | None
    folder: Path

    def __str__(self) -> str:
        lines = [f"On {self.count:,} {self.split} {self.items}: {describe(self.metrics)}"]
        if self.classes:
            lines.append(aligned(as_percentages(self.classes)))
        if self.corruptions:
            lines.append(f"Corruptions: {self.corruptions['source']}")
            lines.append(aligned(as_percentages(_corruption_table(self.corruptions))))
        return "\n".join([*lines, f"Results: {self.folder}"])


@dying_with_launcher()
def evaluate(
    command: Literal["validate", "test"], settings: Settings, corruptions: Corruptions | None = None
) -> EvaluationReport | None:
    """Only rank 0 reports."""
    if settings.checkpoint is None:
        raise UserError(f"`point2vec {command}` needs --ckpt_path, the model to evaluate.")
    require(
        not corruptions or settings.task == "classify",
        "--corruptions is for classifiers. For a pretrained encoder, add it to `point2vec probe`.",
    )
    corpus, stage = open_data(settings), "val" if command == "validate" else "test"
    task, data = build_task(settings, corpus, settings.config.seed_everything)
    probes, clouds = build_probes(task, settings.data_config), corpus.to_evaluate(stage)
    if corruptions:
        corruptions.check(len(task.manifest.class_names), task.preprocessing)
    split, batch_size = "val" if clouds is corpus.val else "test", data.config.eval_batch_size
    with run_folder(settings, command) as folder:
        trainer = build_trainer(settings, folder, probes)
        require_enough_batches(trainer, data, stage)
        save_config(settings, trainer, folder)
        getattr(trainer, command)(task, datamodule=data, verbose=False)
        metrics = evaluation_metrics(trainer.callback_metrics)
        if not trainer.is_global_zero or not metrics:
            return None
        task.write_details(folder, clouds)
        count, scores = len(task.results), None
        results = {
            "split": split,
            **metrics,
            "checkpoint": str(settings.checkpoint.path.absolute()),
        }
        if corruptions:
            assert isinstance(task, Classify)
            assert isinstance(clouds, CloudSet)
            sets = corruptions.sets(clouds.subset(range(count)), task.preprocessing)
            scores = corruptions.scores([_accuracy(task, trainer, of, batch_size) for of in sets])
            results["corruptions"] = scores
            write_csv(folder / "corruptions.csv", _corruption_table(scores))
        write_json(folder / "results.json", results)
        classes = task.class_table()
        return EvaluationReport(split, count, task.evaluates, metrics, classes, scores, folder)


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
