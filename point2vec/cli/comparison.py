"""Finished runs side by side, as a table and as curves. Reading their folders imports nothing."""

import csv
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cli.tasks import with_defaults
from point2vec.model.loading import load_restricted
from point2vec.model.manifest import RUN_KEY
from point2vec.train.config_files import read_config
from point2vec.train.config_keys import PRETRAINED, dotted_settings, recipe
from point2vec.utils.display import Rows
from point2vec.utils.errors import UserError, did_you_mean, require
from point2vec.utils.settings import Flat

_CONFIG = "config.yaml"
SEED = "seed_everything"
_WITHOUT_EFFECT = (  # on the scores
    *(SEED, "data.num_workers", "data.eval_batch_size", "data.probes"),
    *("trainer.log_every_n_steps", "trainer.check_val_every_n_epoch", "trainer.val_check_interval"),
)
_ALSO_COUNTED = ("trainer.precision", "trainer.limit_test_batches", "trainer.max_time")
_PERCENTAGES = ("acc", "miou", "svm", "svm_standardised")
_PANELS_A_ROW = 3


@dataclass(frozen=True)
class RunSummary:
    folder: Path
    settings: Flat
    scores: dict[str, float]  # of the last evaluation
    curves: dict[str, np.ndarray]  # (rows, 2): steps and values
    is_finished: bool
    split: str | None = None  # that was evaluated
    checkpoint: Path | None = None  # that `test` or `validate` evaluated
    data: str | None = None  # a digest of the clouds and their labels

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
    return dotted_settings(read_config(folder / _CONFIG))


def read_summary(folder: Path) -> RunSummary:
    settings, file = read_settings(folder), folder / "results.json"
    require("seed_everything" in settings, f"{folder / _CONFIG}: was not written by a run.")
    try:
        curves = _curves(folder / "metrics.csv")
        if not file.is_file():
            is_finished = _ended_without_validation(folder, curves)
            return RunSummary(folder, settings, {}, curves, is_finished)
        results = json.loads(file.read_text(encoding="utf-8"))
        split = results.get("validated_on", results.get("split"))
        checkpoint = Path(results["checkpoint"]) if "checkpoint" in results else None
        scores, data = _scores(results), results.get("data")
        return RunSummary(folder, settings, scores, curves, True, split, checkpoint, data)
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


# Runs that differ only in their seed become one row.


@dataclass
class SeedGroup:
    settings: Flat
    runs: list[RunSummary] = field(default_factory=list)
    label: dict[str, str] = field(default_factory=dict)  # what sets it apart from the others

    def takes(self, run: RunSummary, settings: Flat) -> bool:
        """A repeat of a seed is no new sample, and an unfinished run has no result yet."""
        return (
            settings == self.settings
            and all(one.is_finished for one in (run, *self.runs))
            and all(one.settings[SEED] != run.settings[SEED] for one in self.runs)
            and run.scores.keys() == self.runs[0].scores.keys()
            and run.data == self.runs[0].data
        )


def group_runs(runs: Sequence[RunSummary]) -> list[SeedGroup]:
    groups: list[SeedGroup] = []
    for run in runs:
        settings = _settings_that_count(run)
        group = next((group for group in groups if group.takes(run, settings)), None)
        if group is None:
            groups.append(group := SeedGroup(settings))
        group.runs.append(run)
    _label(groups)
    return groups


def _settings_that_count(run: RunSummary) -> Flat:
    settings = run.settings
    if run.checkpoint and (trained := run_of(run.checkpoint)):  # a test forgets the schedule
        then = read_settings(trained)
        schedule = {k: v for k, v in recipe(then).items() if not k.startswith(("model.", "data."))}
        settings = settings | schedule | {"trainer.max_time": then.get("trainer.max_time")}
        settings["checkpoint"] = run.checkpoint.name
    elif run.checkpoint:
        settings = settings | {"checkpoint": str(run.checkpoint)}
    counted = _counted(settings) | {"split": run.split}
    if (start := counted.get(PRETRAINED)) and (pretraining := run_of(Path(start))):
        # Fine-tunes from the seeds of one pretraining recipe belong together.
        counted[PRETRAINED] = Path(start).name, _counted(read_settings(pretraining))
    return counted


def _counted(settings: Flat) -> Flat:
    counted = with_defaults(recipe(settings))
    counted |= {key: settings[key] for key in (*_ALSO_COUNTED, "checkpoint") if key in settings}
    if counted.get("data.batch_size"):  # the global batch then depends on them
        counted |= {key: settings.get(key) for key in ("trainer.devices", "trainer.num_nodes")}
    return {key: value for key, value in counted.items() if key not in _WITHOUT_EFFECT}


def _label(groups: list[SeedGroup]) -> None:
    """A setting that only some tasks or objectives have counts among those that have it."""
    values = defaultdict(list)
    for group in groups:
        for key, value in group.settings.items():
            if key != "split" or value is not None:
                values[key].append(value)
    differing = [key for key, own in values.items() if any(value != own[0] for value in own)]
    for group in groups:
        for key in differing:
            settings = group.runs[0].settings if key == PRETRAINED else group.settings
            group.label[_shortest_name(key, differing)] = _shown(settings.get(key))
    states = {(group.settings.get("data.data_dir"), group.runs[0].data) for group in groups}
    if len({state for state in states if state[1]}) > len({folder for folder, _ in states}):
        for group in groups:  # a folder has changed between runs
            group.label["data"] = _shown(group.runs[0].data)
    labels = [tuple(group.label.values()) for group in groups]
    if len(set(labels)) < len(labels) or not labels[0]:
        for group in groups:
            group.label["run"] = group.runs[0].folder.name


def _shortest_name(key: str, keys: Sequence[str]) -> str:
    """`lr` for `model.optimizer.lr`, unless that would be unclear."""
    words = key.split(".")
    for count in range(2 if words[-1] in ("name", "kind", "weight") else 1, len(words)):
        name = ".".join(words[-count:])
        if sum(f".{other}".endswith(f".{name}") for other in keys) == 1:
            return name
    return key


def _shown(value: object) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def choose_metrics(groups: Sequence[SeedGroup], asked: Sequence[str] | None) -> list[str]:
    runs = [run for group in groups for run in group.runs]
    scored = list(dict.fromkeys(name for run in runs for name in run.scores))
    known = list(dict.fromkeys([*scored, *(name for run in runs for name in run.curves)]))
    for name in asked or ():
        require(
            name in known,
            f"No run has the metric {name}.{did_you_mean(name, known)} "
            f"They have {', '.join(known)}.",
        )
    return list(asked or scored or {"train_loss"} & {*known})


def table(groups: Sequence[SeedGroup], metrics: Sequence[str], spread_apart: bool = False) -> Rows:
    """`spread_apart` gives numbers, with the standard deviation in a column of its own."""
    has_unfinished = not all(group.runs[0].is_finished for group in groups)
    titles = [name + " (%)" * name.endswith(_PERCENTAGES) for name in metrics]
    if spread_apart:
        titles = [title + suffix for title in titles for suffix in ("", " std")]
    rows: list[list[object]] = [[*titles, "seeds", *groups[0].label, *["note"] * has_unfinished]]
    for group in groups:
        row: list[object] = []
        for name in metrics:
            mean, spread = _mean_and_spread(group, name)
            row += [mean, spread] if spread_apart else [_formatted(name, mean, spread)]
        first = group.runs[0]
        note = "" if first.is_finished else f"unfinished, at step {first.step:,}"
        rows.append([*row, len(group.runs), *group.label.values(), *[note] * has_unfinished])
    return rows


def _mean_and_spread(group: SeedGroup, name: str) -> tuple[float | None, float | None]:
    """The spread is the sample's standard deviation, which one run does not have."""
    if not all(name in run.scores or name in run.curves for run in group.runs):
        return None, None
    values = [
        run.scores[name] if name in run.scores else run.curves[name][-1, 1] for run in group.runs
    ]
    scaled = np.array(values) * (100 if name.endswith(_PERCENTAGES) else 1)
    return float(scaled.mean()), float(scaled.std(ddof=1)) if len(values) > 1 else None


def _formatted(name: str, *numbers: float | None) -> str:
    digits = 1 if name.endswith(_PERCENTAGES) else 3
    return " ± ".join(f"{number:.{digits}f}" for number in numbers if number is not None) or "-"


# Curves


def plotted_metrics(groups: Sequence[SeedGroup], metrics: Sequence[str]) -> list[str]:
    """A run of `test` or `validate` has no curves."""
    runs = [run for group in groups for run in group.runs if "train_loss" in run.curves]
    names = dict.fromkeys(["train_loss", *metrics])
    return [name for name in names if any(name in run.curves for run in runs)]


def save_curves(groups: Sequence[SeedGroup], metrics: Sequence[str], path: Path) -> None:
    """A line for each group's mean, in a band of one standard deviation."""
    from matplotlib.figure import Figure  # slow to import

    columns, rows = min(len(metrics), _PANELS_A_ROW), -(-len(metrics) // _PANELS_A_ROW)
    size = max(3.6 * columns, 6), 2.8 * rows + 0.25 * len(groups)
    figure = Figure(figsize=size, layout="constrained")
    lines = {}
    for place, name in enumerate(metrics, 1):
        panel = figure.add_subplot(rows, columns, place, xlabel="step")
        panel.set_title(name, parse_math=False)
        for number, group in enumerate(groups):
            if all(name in run.curves for run in group.runs):
                curves, colour = [run.curves[name] for run in group.runs], f"C{number}"
                steps = reduce(np.intersect1d, [curve[:, 0] for curve in curves])
                values = np.array([np.interp(steps, *curve.T) for curve in curves])
                mean, style = values.mean(0), "-" if group.runs[0].is_finished else ":"
                style += "o" if len(steps) < 10 else ""
                (lines[number],) = panel.plot(steps, mean, style, color=colour, markersize=3)
                if len(curves) > 1:
                    spread = values.std(0, ddof=1)
                    band = mean - spread, mean + spread
                    panel.fill_between(steps, *band, color=colour, alpha=0.2, linewidth=0)
    titles = [_title(groups[number]) for number in lines]
    legend = figure.legend(lines.values(), titles, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a path may hold dollar signs
    figure.savefig(path, dpi=150, bbox_inches="tight")


def _title(group: SeedGroup) -> str:
    title = ", ".join(f"{name} {value}" for name, value in group.label.items())
    return title if group.runs[0].is_finished else f"{title} (unfinished)"
