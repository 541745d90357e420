"""Sorts results into the columns of a paper's table: one for each evaluation and data set."""

import re
from dataclasses import dataclass
from pathlib import Path

from point2vec.cli.comparison import cells
from point2vec.cli.comparison.lineage import Parent, counted_settings, is_origin
from point2vec.cli.comparison.results import BEST_ON_TEST, MAIN_SCORES, Result
from point2vec.train.config_keys import DATA_CLASS, PRETRAINED
from point2vec.utils.settings import Flat

_SHOWN_BY_DEFAULT = (*MAIN_SCORES, "corrupted_acc", "mCE")
_PROBE_IN_TRAINING = re.compile(r"probe_(.+?)_(svm|svm_standardised)")
_SPLIT_PREFIX = re.compile(r"^(val|test)_")
# These say what was measured, so results that differ in them never share a column.
PROTOCOL = (
    "data",
    "data.data_dir",
    "data.label_fraction",
    "data.labels_per_class",
    "model.votes",
    "trainer.limit_val_batches",
    "trainer.limit_test_batches",
    "checkpoint",
    "weights",
    "layers",
    "knn",
    "folds",
)


@dataclass(frozen=True)
class Evaluation:
    """The scores of one model on one data set."""

    title: str
    result: Result
    scores: dict[str, str]  # the metrics' names, by the titles of their columns
    settings: Flat
    seeds: str  # of the pretraining, of any fine-tunes and of the evaluation


def evaluations_of(
    result: Result, origin: Parent | None, fine_tunes: list[Parent], metrics: list[str] | None
) -> list[Evaluation]:
    """`fine_tunes` lie between the pretrained model and the result, the nearest first."""
    scores_by_title: dict[str, dict[str, str]] = {}
    for metric in _chosen_metrics(result, metrics):
        probe = _PROBE_IN_TRAINING.fullmatch(metric)
        if probe:
            title = f"{probe[1]}, probe in training"
            score_title = probe[2]
        else:
            title = _title(result, fine_tunes)
            score_title = _score_title(result, fine_tunes, metric)
        scores_by_title.setdefault(title, {})[score_title] = metric

    settings = _settings(result, fine_tunes)
    seeds = _seeds(result, [origin, *fine_tunes])
    evaluations = []
    for title, scores in scores_by_title.items():
        evaluations.append(Evaluation(title, result, scores, settings, seeds))
    return evaluations


def _seeds(result: Result, ancestors: list[Parent | None]) -> str:
    seeds = []
    for parent in ancestors:
        if parent is not None and parent.run is not None:
            seeds.append(parent.run.seed)
    # Without folds, a probe's seed is for its controls, and another one gives no new sample.
    if result.kind != "probe" or result.split == "folds":
        seeds.append(result.seed)
    return repr(seeds)


def _chosen_metrics(result: Result, requested: list[str] | None) -> list[str]:
    if requested:
        return [metric for metric in requested if result.value(metric) is not None]
    if not result.is_run:
        return list(result.scores)
    metrics = []
    for metric in result.scores:
        name = _SPLIT_PREFIX.sub("", metric.removeprefix(BEST_ON_TEST))
        if name in _SHOWN_BY_DEFAULT or _PROBE_IN_TRAINING.fullmatch(metric):
            metrics.append(metric)
    return metrics


def _title(result: Result, fine_tunes: list[Parent]) -> str:
    settings = result.settings
    if result.kind == "fewshot":
        method = f"{settings['way']}-way {settings['shot']}-shot"
        if settings["frozen"]:
            method += ", frozen"
    elif result.kind in ("probe", "test"):
        method = result.kind
    elif is_origin(result):
        method = "training"
    else:
        method = "fine-tuning"
    if result.split == "val":
        method += " on val"
    elif result.split == "folds":
        method += " in folds"

    data_name = _data_name(settings)
    for position, parent in enumerate(fine_tunes):
        trained_on = _data_name(parent.run.settings) if parent.run else ""
        is_implied = result.kind == "test" and position == 0 and trained_on == data_name
        if not is_implied:
            method += f" after fine-tuning on {trained_on}"
    return f"{data_name}, {method}"


def _data_name(settings: Flat) -> str:
    folder = settings.get("data.data_dir")
    name = settings.get(DATA_CLASS) or "unnamed data"
    if folder:
        name = Path(str(folder)).name
    for key in ("data.variant", "data.target"):
        if settings.get(key):
            name += f" {settings[key]}"
    return cells.shown(name)


def _score_title(result: Result, fine_tunes: list[Parent], metric: str) -> str:
    name = metric.removeprefix(BEST_ON_TEST)
    title = name
    if result.kind != "stock":  # whose one log may have scores of both splits
        title = _SPLIT_PREFIX.sub("", name)
    if name != metric or _is_of_best_on_test(result, fine_tunes):
        return f"{title}, best on test"
    if BEST_ON_TEST + name in result.scores:
        return f"{title}, last"
    return title


def _is_of_best_on_test(result: Result, fine_tunes: list[Parent]) -> bool:
    """Whether it tests a checkpoint that was chosen on a test split."""
    if result.kind != "test" or not fine_tunes:
        return False
    parent = fine_tunes[0]
    if parent.run is None or parent.file_name != "best.ckpt":
        return False
    return any(name.startswith(BEST_ON_TEST) for name in parent.run.scores)


def _settings(result: Result, fine_tunes: list[Parent]) -> Flat:
    """Those of the evaluation, and those of the fine-tunes that led to it."""
    if is_origin(result):  # its settings belong to the row
        return {}
    settings = _without_start(result)
    for position, parent in enumerate(fine_tunes):
        assert parent.run is not None
        earlier = _without_start(parent.run)
        earlier["checkpoint"] = parent.file_name
        is_tested_model = result.kind == "test" and position == 0
        prefix = "earlier." * (position + 1)
        for key, value in earlier.items():
            if not is_tested_model:
                settings[prefix + key] = value
            elif _is_forgotten_by_test(key):
                settings[key] = value
    return settings


def _is_forgotten_by_test(key: str) -> bool:
    return not key.startswith(("model.", "data", "trainer.limit_", "trainer.precision"))


def _without_start(result: Result) -> Flat:
    settings = counted_settings(result)
    settings.pop(PRETRAINED, None)
    if result.data is not None:  # the digest tells data apart, wherever it lay
        settings.pop("data.data_dir", None)
        settings["data"] = result.data
    if result.kind == "stock" and result.seed is None:
        settings["run"] = str(result.path)
    return settings
