"""What `validate` and `test` do, each on its split."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from point2vec.atomic import write_text
from point2vec.configuration.settings import Settings
from point2vec.errors import require
from point2vec.evaluation.tables import Rows, aligned, as_percentages
from point2vec.runs import assembly
from point2vec.training.datamodule import held_out
from point2vec.training.logging import describe, evaluation_metrics
from point2vec.training.ranks import dying_with_launcher


@dataclass(frozen=True)
class EvaluationReport:
    split: str
    count: int
    items: str  # what was counted, such as clouds
    metrics: dict[str, float]
    classes: Rows
    folder: Path

    def __str__(self) -> str:
        summary = f"On {self.count:,} {self.split} {self.items}: {describe(self.metrics)}"
        table = [aligned(as_percentages(self.classes))] if self.classes else []
        return "\n".join([summary, *table, f"Results: {self.folder}"])


@dying_with_launcher()
def evaluate(command: Literal["validate", "test"], settings: Settings) -> EvaluationReport | None:
    """Only rank 0 reports."""
    require(settings.checkpoint, f"`point2vec {command}` needs --ckpt_path, the model to evaluate.")
    corpus, stage = assembly.open_data(settings), "val" if command == "validate" else "test"
    task, data = assembly.build_task(settings, corpus, settings.config.seed_everything)
    probes = assembly.build_probes(task, settings.data_config)
    split = "val" if held_out(corpus, stage) is corpus.val else "test"
    with assembly.run_folder(settings, command) as folder:
        trainer = assembly.build_trainer(settings, folder, probes)
        assembly.require_enough_batches(trainer, corpus, data.config.eval_batch_size, stage, None)
        assembly.save_config(settings, trainer, folder)
        getattr(trainer, command)(task, datamodule=data, verbose=False)
        metrics = evaluation_metrics(trainer.callback_metrics)
        if not trainer.is_global_zero or not metrics:
            return None
        write_text(
            folder / "results.json", json.dumps({"split": split, **metrics}, indent=1) + "\n"
        )
        task.write_details(folder)
        count, classes = len(task.results), task.class_table()
        return EvaluationReport(split, count, task.evaluates, metrics, classes, folder)
