"""What a run's folder says about it. Reading it builds nothing and imports nothing."""

import csv
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.checkpoints.manifest import RUN_KEY
from point2vec.checkpoints.stored import load_restricted
from point2vec.config_files import read_config
from point2vec.configuration.choices import Flat
from point2vec.errors import UserError, require
from point2vec.settings import flatten

_CONFIG = "config.yaml"


@dataclass(frozen=True)
class RunSummary:
    folder: Path
    settings: Flat
    scores: dict[str, float]  # of the last evaluation
    curves: dict[str, np.ndarray]  # (rows, 2): steps and values
    is_finished: bool
    split: str | None = None  # that was evaluated
    checkpoint: Path | None = None  # that `test` or `validate` evaluated

    @property
    def step(self) -> int:
        return int(max((curve[-1, 0] for curve in self.curves.values()), default=0))


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Each path is a run's folder, a file in one, or a folder with runs in or below it."""
    folders: dict[Path, Path] = {}
    for path in paths:
        require(path.exists(), f"{path}: does not exist.")
        found = [config.parent for config in sorted(path.rglob(_CONFIG)) if _is_run(config.parent)]
        runs = [one for one in found if not any(above in found for above in one.parents)]
        runs = runs or [*filter(None, [run_of(path)])]
        require(runs, f"{path}: holds no run. A run's folder has a {_CONFIG} and results.")
        folders |= {folder.resolve(): folder for folder in runs}
    return list(folders.values())


def run_of(file: Path) -> Path | None:
    """The folder of the run that wrote a file, such as a checkpoint."""
    folder = file.parents[1] if file.parent.name == "checkpoints" else file.parent
    return folder if _is_run(folder) else None


def _is_run(folder: Path) -> bool:
    """Users have files of their own called config.yaml."""
    outputs = "metrics.csv", "results.json", "checkpoints"
    return (folder / _CONFIG).is_file() and any((folder / name).exists() for name in outputs)


def read_settings(folder: Path) -> Flat:
    return flatten(read_config(folder / _CONFIG))


def read_summary(folder: Path) -> RunSummary:
    settings, file = read_settings(folder), folder / "results.json"
    require("seed_everything" in settings, f"{folder / _CONFIG}: was not written by a run.")
    try:
        curves = _curves(folder / "metrics.csv")
        if not file.is_file():
            return RunSummary(
                folder, settings, {}, curves, _ended_without_validation(folder, curves)
            )
        results = json.loads(file.read_text(encoding="utf-8"))
        split = results.get("validated_on", results.get("split"))
        checkpoint = Path(results["checkpoint"]) if "checkpoint" in results else None
        return RunSummary(folder, settings, _scores(results), curves, True, split, checkpoint)
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
        raise UserError(
            f"{folder}: its results.json or metrics.csv is damaged ({error})."
        ) from error


def _scores(results: dict[str, Any]) -> dict[str, float]:
    scores = {k: v for k, v in results.get("last", results).items() if isinstance(v, float)}
    if corruptions := results.get("corruptions"):
        scores["corrupted_acc"] = corruptions["mean"]
        scores |= {"mCE": corruptions["mCE"]} if "mCE" in corruptions else {}
    return scores


def _curves(file: Path) -> dict[str, np.ndarray]:
    if not file.is_file():
        return {}
    points = defaultdict(list)
    with file.open(newline="", encoding="utf-8") as rows:
        for row in csv.DictReader(rows):
            step = row.pop("step")
            for name, value in row.items():
                if value and name != "epoch":
                    points[name].append((float(step), float(value)))
    return {name: np.array(own) for name, own in points.items()}


def _ended_without_validation(folder: Path, curves: dict[str, np.ndarray]) -> bool:
    """Such a run writes no results, and so only its checkpoint tells."""
    last = folder / "checkpoints" / "last.ckpt"
    if not last.is_file() or any(name.startswith("val_") for name in curves):
        return False
    contents = load_restricted(last)
    run = json.loads(contents[RUN_KEY])
    return contents["global_step"] >= run["total_steps"] and not run.get("validates")
