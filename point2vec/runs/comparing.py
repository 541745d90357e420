"""Runs side by side. Those that differ only in their seed become one row."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from point2vec.configuration.choices import REGISTRIES, Flat
from point2vec.configuration.remembered import recipe
from point2vec.configuration.sources import PRETRAINED
from point2vec.configuration.tasks import TASK_CONFIGS
from point2vec.datasets.config import DataConfig
from point2vec.errors import did_you_mean, require
from point2vec.evaluation.tables import Rows
from point2vec.runs.records import RunSummary, read_settings, run_of
from point2vec.settings import flatten

SEED = "seed_everything"
_WITHOUT_EFFECT = (  # on the scores
    *(SEED, "data.num_workers", "data.eval_batch_size", "data.probes"),
    *("trainer.log_every_n_steps", "trainer.check_val_every_n_epoch", "trainer.val_check_interval"),
)
_ALSO_COUNTED = ("trainer.precision", "trainer.limit_test_batches", "trainer.max_time")
_PERCENTAGES = ("acc", "miou", "svm", "svm_standardised")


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
    """A setting that is younger than the run was at its default."""
    usual = {"data": asdict(DataConfig())}
    if config := TASK_CONFIGS.get(str(settings.get("task"))):
        usual["model"] = asdict(config())
    defaults = json.loads(json.dumps(flatten(usual)))
    for group, registry in REGISTRIES.items():
        if settings.get(registry.key) != registry.default:
            defaults = {k: v for k, v in defaults.items() if not k.startswith(f"model.{group}.")}
    counted = defaults | recipe(settings)
    counted |= {key: settings[key] for key in (*_ALSO_COUNTED, "checkpoint") if key in settings}
    if counted["data.batch_size"]:  # the global batch then depends on them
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
            value = (
                group.runs[0].settings.get(key) if key == PRETRAINED else group.settings.get(key)
            )
            group.label[_shortest_name(key, differing)] = _shown(value)
    labels = [tuple(group.label.values()) for group in groups]
    if len(set(labels)) < len(labels) or not differing:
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
    rows: list[list[object]] = [[*groups[0].label, "seeds", *titles, *["note"] * has_unfinished]]
    for group in groups:
        row: list[object] = [*group.label.values(), len(group.runs)]
        for name in metrics:
            mean, spread = _mean_and_spread(group, name)
            row += [mean, spread] if spread_apart else [_formatted(name, mean, spread)]
        first = group.runs[0]
        note = "" if first.is_finished else f"unfinished, at step {first.step:,}"
        rows.append(row + [note] * has_unfinished)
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
