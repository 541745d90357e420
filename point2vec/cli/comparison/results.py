"""Finds runs, probes and few-shot sweeps, and reads each into one form."""

import csv
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from point2vec.cli.comparison import run_files
from point2vec.cli.comparison.run_files import CONFIG, HPARAMS, METRICS, RESULTS, Curves
from point2vec.train.logging import EVALUATION_PREFIXES
from point2vec.utils.errors import UserError, require
from point2vec.utils.settings import Flat

SEED = "seed_everything"
BEST_ON_TEST = "best_on_test_"  # before the name of a score
MAIN_SCORES = ("acc", "category_miou", "instance_miou", "miou", "r2", "mean_error")
_PROBE_SETTINGS = ("weights", "layers", "knn")
_PROBE_DATA = ("data_dir", "variant", "target")
_SWEEP_SCORES = {"last": "acc", "best_on_test": f"{BEST_ON_TEST}acc", "frozen": "svm_standardised"}
_MAX_JSON_BYTES = 1_000_000


@dataclass(frozen=True)
class Result:
    """What one command has left behind. A "stock" run is one of Lightning's own Trainer."""

    path: Path  # a run's folder, or a JSON file
    kind: Literal["fit", "test", "stock", "probe", "fewshot"]
    settings: Flat
    seed: object = None  # None keeps a run from being averaged with others
    scores: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    curves: Curves = field(default_factory=dict)
    is_finished: bool = True
    split: str | None = None  # that was evaluated
    checkpoint: Path | None = None  # that was evaluated
    data: str | None = None  # a digest of the clouds and their labels
    other_settings: Flat = field(default_factory=dict)  # that no config of ours has
    folds: dict[str, list[float]] = field(default_factory=dict)  # a sweep's scores

    @property
    def is_run(self) -> bool:
        return self.kind not in ("probe", "fewshot")

    @property
    def step(self) -> int:
        last_steps = [curve[-1, 0] for curve in self.curves.values()]
        return int(max(last_steps, default=0))

    def value(self, metric: str) -> float | None:
        """A score, or else the last value of a curve."""
        if metric in self.scores:
            return self.scores[metric]
        if metric in self.curves:
            return float(self.curves[metric][-1, 1])
        return None


def find_results(paths: Sequence[Path]) -> list[Path]:
    """Each path is a JSON file of results, a run's folder, a file in a run, or a folder of such."""
    by_real_path = {}
    for path in paths:
        require(path.exists(), f"{path}: does not exist.")
        matches = _results_at(path)
        require(
            matches,
            f"{path}: holds no run. A run's folder has a {CONFIG} or {HPARAMS}, and results. "
            "The JSON files of `probe --json` and `fewshot` count too.",
        )
        for match in matches:
            by_real_path[match.resolve()] = match
    return list(by_real_path.values())


def _results_at(path: Path) -> list[Path]:
    if _is_report(path):
        return [path]
    runs: list[Path] = []
    for folder in _possible_runs(path):
        is_nested = any(parent in runs for parent in folder.parents)  # as a user's own logger is
        if not is_nested and run_files.is_run(folder):
            runs.append(folder)
    reports = [file for file in sorted(path.rglob("*.json")) if _is_report(file)]
    if runs or reports:
        return runs + reports
    enclosing_run = run_files.run_of(path)
    return [enclosing_run] if enclosing_run else []


def _possible_runs(root: Path) -> list[Path]:
    files = [*root.rglob(CONFIG), *root.rglob(METRICS)]
    return sorted({file.parent for file in files})


def _is_report(file: Path) -> bool:
    """Whether `probe` or `fewshot` wrote it. By its words, so that a damaged one is reported."""
    if not file.is_file() or file.stat().st_size > _MAX_JSON_BYTES:
        return False
    text = file.read_bytes()
    is_probe = b'"trained":' in text and b'"stricter_control":' in text
    is_sweep = b'"way":' in text and b'"from_scratch":' in text
    return text.lstrip().startswith(b"{") and (is_probe or is_sweep)


def read_result(path: Path) -> Result:
    if path.is_dir():
        with _reporting_damage(f"{path}: its {RESULTS} or {METRICS} is damaged"):
            return _read_run(path)
    with _reporting_damage(f"{path}: is damaged or incomplete"):
        report = _read_json(path)
        if "trained" in report:
            return _read_probe(path, report)
        return _read_sweep(path, report)


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text(encoding="utf-8"))


@contextmanager
def _reporting_damage(message: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, csv.Error) as error:
        raise UserError(f"{message} ({error}).") from error


def _read_run(folder: Path) -> Result:
    settings = run_files.read_settings(folder / CONFIG)
    curves = run_files.read_curves(folder)
    if "task" not in settings:
        return _read_stock_run(folder, settings, curves)
    require(SEED in settings, f"{folder / CONFIG}: was not written by a run.")
    run = Result(folder, "fit", settings, settings[SEED], curves=curves)
    file = folder / RESULTS
    if not file.is_file():
        is_finished = run_files.ended_without_validation(folder, curves)
        return replace(run, is_finished=is_finished)

    results = _read_json(file)
    run = replace(run, scores=_run_scores(results), data=results.get("data"))
    if "checkpoint" in results:
        return replace(
            run, kind="test", split=results["split"], checkpoint=Path(results["checkpoint"])
        )
    return replace(run, split=results.get("validated_on", results.get("split")))


def _run_scores(results: dict[str, Any]) -> dict[str, float]:
    best = results.get("best_on_test", {})
    scores = {}
    for name, value in results.get("last", results).items():
        if not isinstance(value, float):
            continue
        scores[name] = value
        if name in best and name.removeprefix("val_") in MAIN_SCORES:
            scores[BEST_ON_TEST + name] = float(best[name])
    return scores | _corruption_scores(results.get("corruptions"))


def _corruption_scores(corruptions: dict[str, Any] | None) -> dict[str, float]:
    if not corruptions:
        return {}
    scores = {"corrupted_acc": float(corruptions["mean"])}
    if "mCE" in corruptions:
        scores["mCE"] = float(corruptions["mCE"])
    return scores


def _read_stock_run(folder: Path, config: Flat, curves: Curves) -> Result:
    """CSVLogger's folder. It has a config.yaml only if a LightningCLI started the run."""
    hparams = run_files.read_settings(folder / HPARAMS)
    run = Result(folder, "stock", config | hparams, curves=curves)
    scores = {}
    for name, curve in curves.items():
        if name.startswith(EVALUATION_PREFIXES):
            scores[name] = float(curve[-1, 1])

    # Nothing records the planned length, so runs that end at different steps are kept apart.
    other_settings: Flat = {"steps": run.step}
    for key, value in hparams.items():
        if key != SEED and not key.startswith(("model.", "data.")):
            other_settings[key] = value
    knows_its_data = config or hparams.get("data.data_dir")
    seed = None
    if knows_its_data:
        seed = run.settings.get(SEED)
    return replace(run, seed=seed, scores=scores, other_settings=other_settings)


def _read_probe(file: Path, report: dict[str, Any]) -> Result:
    settings = {name: report.get(name) for name in _PROBE_SETTINGS}
    for name in _PROBE_DATA:
        settings[f"data.{name}"] = report.get(name)
    scores = {name: float(score) for name, score in report["trained"].items()}
    for fraction, accuracies in report.get("label_fractions", {}).items():
        percent = 100 * float(fraction)
        scores[f"{percent:g}% of labels, svm_standardised"] = float(accuracies["trained"])
    if "corruptions" in report:
        scores |= _corruption_scores(report["corruptions"]["trained"])
    return Result(
        file,
        "probe",
        settings,
        report.get("seed"),
        scores,
        split=report["split"],
        checkpoint=Path(report["checkpoint"]),
        data=report.get("data"),
    )


def _read_sweep(file: Path, report: dict[str, Any]) -> Result:
    settings = dict(report["settings"])
    seed = settings.pop("seed")
    del settings["checkpoint"], settings["data"]  # digests of the model and of the first episode
    settings["data.data_dir"] = report["data_dir"]
    settings["folds"] = len(report["folds"])
    folds = {}
    scores = {}
    for key, name in _SWEEP_SCORES.items():
        if key in report["summary"]:
            values = [fold[key] for fold in report["folds"]]
            folds[name] = values
            scores[name] = fmean(values)
    checkpoint = None
    if not settings.pop("from_scratch"):
        checkpoint = Path(report["checkpoint"])
    return Result(file, "fewshot", settings, seed, scores, checkpoint=checkpoint, folds=folds)
