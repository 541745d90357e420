"""A table of runs, in which those that differ only in their seed share a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from point2vec.cli.comparison import cells
from point2vec.cli.comparison.lineage import Lineage, counted_settings
from point2vec.cli.comparison.results import Result
from point2vec.train.config_keys import PRETRAINED, recipe
from point2vec.utils.display import Rows
from point2vec.utils.settings import Flat


@dataclass
class SeedGroup:
    settings: Flat
    runs: list[Result]
    label: dict[str, str] = field(default_factory=dict)  # what sets it apart from the others

    @property
    def first(self) -> Result:
        return self.runs[0]

    def takes(self, run: Result, settings: Flat) -> bool:
        """A repeat of a seed is no new sample, and an unfinished run has no result yet."""
        first = self.first
        for member in (run, first):
            if member.seed is None or not member.is_finished:
                return False
        seeds = [member.seed for member in self.runs]
        if run.seed in seeds:
            return False
        if run.scores.keys() != first.scores.keys():
            return False
        return settings == self.settings and run.data == first.data

    def values(self, metric: str) -> list[float]:
        """One for each run, or none if any run lacks the metric."""
        values = []
        for run in self.runs:
            value = run.value(metric)
            if value is None:
                return []
            values.append(value)
        return values


def group_runs(runs: Sequence[Result], lineage: Lineage) -> list[SeedGroup]:
    groups: list[SeedGroup] = []
    for run in runs:
        settings = _experiment(run, lineage)
        for group in groups:
            if group.takes(run, settings):
                group.runs.append(run)
                break
        else:
            groups.append(SeedGroup(settings, [run]))
    _label(groups)
    return groups


def _experiment(run: Result, lineage: Lineage) -> Flat:
    """The settings that the runs of one row share."""
    settings = counted_settings(run)
    trained = run
    parent = lineage.parent(run)
    if run.checkpoint is not None:
        settings["checkpoint"] = str(run.checkpoint)
        if parent is not None and parent.run is not None:
            trained = parent.run
            settings |= _schedule(trained)
            settings["checkpoint"] = run.checkpoint.name
    if run.split is not None:
        settings["split"] = run.split

    start = lineage.parent(trained)
    if settings.get(PRETRAINED) and start is not None and start.run is not None:
        # Fine-tunes from the seeds of one pretraining recipe belong together.
        settings[PRETRAINED] = start.file_name, counted_settings(start.run)
    return settings


def _schedule(trained: Result) -> Flat:
    """How long a model was trained, which the config of its test does not say."""
    counted = counted_settings(trained)
    schedule = {"trainer.max_time": trained.settings.get("trainer.max_time")}
    for key in recipe(counted):
        if not key.startswith(("model.", "data.")):
            schedule[key] = counted[key]
    return schedule


def _label(groups: list[SeedGroup]) -> None:
    keys = cells.differing_keys(group.settings for group in groups)
    has_changed_data = _has_a_folder_changed(groups)
    for group in groups:
        run = group.first
        settings = dict(group.settings)
        settings[PRETRAINED] = run.settings.get(PRETRAINED)
        group.label = cells.label(settings, keys)
        if has_changed_data:
            group.label["data"] = cells.shown(run.data)
    labels = {tuple(group.label.values()) for group in groups}
    if len(labels) < len(groups) or labels == {()}:
        paths = [group.first.path for group in groups]
        names = run_names(paths)
        for group, name in zip(groups, names, strict=True):
            group.label["run"] = name


def _has_a_folder_changed(groups: list[SeedGroup]) -> bool:
    folders = set()
    states = set()
    for group in groups:
        folder = str(group.settings.get("data.data_dir"))
        folders.add(folder)
        if group.first.data:
            states.add((folder, group.first.data))
    return len(states) > len(folders)


def run_names(paths: Sequence[Path]) -> list[str]:
    """Their last parts, unless those repeat, as Lightning's version_0 does."""
    names = [path.absolute().name for path in paths]
    if len(set(names)) < len(set(paths)):
        names = [str(path) for path in paths]
    return [cells.shown(name) for name in names]


def choose_metrics(runs: Sequence[Result], requested: Sequence[str] | None) -> list[str]:
    """By default the scores, or the training loss if there are none."""
    scores: dict[str, object] = {}
    curves: dict[str, object] = {}
    for run in runs:
        scores |= run.scores
        curves |= run.curves
    if requested:
        cells.require_known(requested, scores | curves)
        return list(requested)
    if not scores and "train_loss" in curves:
        return ["train_loss"]
    return list(scores)


def run_table(groups: Sequence[SeedGroup], metrics: Sequence[str], spread_apart: bool) -> Rows:
    has_unfinished = not all(group.first.is_finished for group in groups)
    header: list[object] = []
    for metric in metrics:
        header += cells.score_titles(metric, metric, spread_apart)
    header += ["seeds", *groups[0].label]
    if has_unfinished:
        header.append("note")

    rows = [header]
    for group in groups:
        row: list[object] = []
        for metric in metrics:
            row += cells.score_cells(metric, group.values(metric), spread_apart)
        row += [len(group.runs), *group.label.values()]
        if has_unfinished:
            row.append(progress_note(group.first))
        rows.append(row)
    return rows


def progress_note(run: Result) -> str:
    return "" if run.is_finished else f"unfinished, at step {run.step:,}"
