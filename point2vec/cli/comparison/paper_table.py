"""A table as in a paper: a row for each pretrained model, and a column for each evaluation.

The seeds of one pretraining recipe share a row. A cell averages only over seeds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from point2vec.cli.comparison import cells
from point2vec.cli.comparison.evaluations import PROTOCOL, Evaluation, evaluations_of
from point2vec.cli.comparison.lineage import Lineage, Parent, counted_settings, is_origin
from point2vec.cli.comparison.results import Result
from point2vec.cli.comparison.run_table import progress_note, run_names
from point2vec.utils.display import Rows
from point2vec.utils.settings import Flat

_FROM_SCRATCH = "from scratch"
_ORDER = ("probe", "fit", "stock", "test", "fewshot")  # of the columns
_OF_THE_ENCODER = ("model.encoder.", "earlier.model.encoder.")


@dataclass
class _Row:
    identity: object
    origin: Parent | None  # the first of its pretrained models
    evaluations: list[Evaluation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def titled(self, title: str) -> list[Evaluation]:
        return [evaluation for evaluation in self.evaluations if evaluation.title == title]


@dataclass
class _Column:
    metric: str
    is_over_folds: bool
    samples: dict[int, dict[object, Result]] = field(default_factory=dict)  # by row, then by seeds

    def values(self, row_number: int) -> list[float]:
        values = []
        for result in self.samples.get(row_number, {}).values():
            value = result.value(self.metric)
            assert value is not None
            values += result.folds.get(self.metric, [value])
        return values


class PaperTable:
    def __init__(
        self, results: Sequence[Result], lineage: Lineage, metrics: list[str] | None
    ) -> None:
        self._rows: list[_Row] = []
        self._columns: dict[str, _Column] = {}
        titles = []
        for result in sorted(results, key=_place):
            titles += self._add_result(result, lineage, metrics)
        for title in dict.fromkeys(titles):
            self._add_columns(title)

    def _add_result(self, result: Result, lineage: Lineage, metrics: list[str] | None) -> list[str]:
        """Put its evaluations into the row of its pretrained model, and return their titles."""
        origin, fine_tunes = _descent(result, lineage)
        row = self._row_of(origin)
        if not result.is_finished:
            name = cells.shown(result.path.name)
            row.notes.append(f"{name} is {progress_note(result)}")
            return []
        evaluations = evaluations_of(result, origin, fine_tunes, metrics)
        row.evaluations += evaluations
        return [evaluation.title for evaluation in evaluations]

    def _row_of(self, origin: Parent | None) -> _Row:
        identity = _identity(origin)
        for row in self._rows:
            if row.identity == identity:
                return row
        self._rows.append(_Row(identity, origin))
        return self._rows[-1]

    def _add_columns(self, title: str) -> None:
        """A setting that varies within a row gets columns. One that varies between rows, a note."""
        all_settings = []
        varying_in_a_row = set(PROTOCOL)
        for row in self._rows:
            settings = [evaluation.settings for evaluation in row.titled(title)]
            varying_in_a_row.update(cells.differing_keys(settings))
            all_settings += settings
        column_keys = []
        noted_keys = []
        for key in cells.differing_keys(all_settings):
            if key in varying_in_a_row:
                column_keys.append(key)
            elif not key.startswith(_OF_THE_ENCODER):
                noted_keys.append(key)

        for number, row in enumerate(self._rows):
            for evaluation in row.titled(title):
                heading = title
                if column_keys:
                    variant = _describe(evaluation.settings, column_keys)
                    heading += f" ({variant})"
                if noted_keys:
                    recipe = _describe(evaluation.settings, noted_keys)
                    row.notes.append(f"{title} with {recipe}")
                self._add_scores(heading, number, evaluation)

    def _add_scores(self, heading: str, number: int, evaluation: Evaluation) -> None:
        result = evaluation.result
        row = self._rows[number]
        for score_title, metric in evaluation.scores.items():
            title = f"{heading}: {score_title}"
            if title not in self._columns:
                self._columns[title] = _Column(metric, is_over_folds=bool(result.folds))
            column = self._columns[title]
            samples = column.samples.setdefault(number, {})
            first = samples.setdefault(evaluation.seeds, result)
            if first.value(metric) != result.value(metric):
                name = cells.shown(str(result.path))
                row.notes.append(f"{name} repeats a seed, and is left out")

    def rows(self, spread_apart: bool) -> Rows:
        has_notes = any(row.notes for row in self._rows)
        header: list[object] = ["model"]
        for title, column in self._columns.items():
            header += cells.score_titles(title, column.metric, spread_apart)
        header.append("seeds")
        if has_notes:
            header.append("note")

        table = [header]
        names = _names(self._rows)
        for number, row in enumerate(self._rows):
            line: list[object] = [names[number]]
            for column in self._columns.values():
                ddof = 0 if column.is_over_folds else 1  # as `fewshot` and the papers do
                values = column.values(number)
                line += cells.score_cells(column.metric, values, spread_apart, ddof)
            line.append(self._seed_count(number))
            if has_notes:
                distinct_notes = dict.fromkeys(row.notes)
                line.append("; ".join(distinct_notes))
            table.append(line)
        return table

    def _seed_count(self, number: int) -> str:
        counts = []
        for column in self._columns.values():
            if number in column.samples:
                counts.append(len(column.samples[number]))
        fewest = min(counts, default=0)
        most = max(counts, default=0)
        return str(most) if fewest == most else f"{fewest} to {most}"


def _place(result: Result) -> int:
    if is_origin(result):
        return -1
    return _ORDER.index(result.kind)


def _descent(result: Result, lineage: Lineage) -> tuple[Parent | None, list[Parent]]:
    """The pretrained model, if there is one, and the fine-tunes between it and the result."""
    if is_origin(result):
        return Parent.end_of(result), []
    ancestors = lineage.ancestors(result)
    if ancestors:
        oldest = ancestors[-1]
        if oldest.run is None or is_origin(oldest.run):
            return oldest, ancestors[:-1]
    return None, ancestors


def _identity(origin: Parent | None) -> object:
    """Models share a row if these are equal."""
    if origin is None:
        return _FROM_SCRATCH
    run = origin.run
    if run is None:
        return Path(origin.name)
    if run.seed is None or not run.is_finished:
        return origin.file_name, run.path.resolve()
    return _recipe(origin)


def _recipe(origin: Parent) -> Flat:
    if origin.run is None:
        return {}
    recipe = counted_settings(origin.run)
    recipe["checkpoint"] = origin.file_name
    if origin.run.data is not None:
        recipe["data"] = origin.run.data
    return recipe


def _names(rows: list[_Row]) -> list[str]:
    """A file's name, or the settings in which a pretraining run differs from the others."""
    origins = [row.origin for row in rows if row.origin is not None]
    recipes = [_recipe(origin) for origin in origins]
    keys = cells.differing_keys(recipes)
    if "data.data_dir" in keys and "data" in keys:
        keys.remove("data")
    paths = []
    for origin in origins:
        if origin.run is None:
            paths.append(Path(origin.name))
        else:
            paths.append(origin.run.path)
    short_names = run_names(paths)
    descriptions = [_describe(recipe, keys) for recipe in recipes]

    names = []
    for description, short_name in zip(descriptions, short_names, strict=True):
        if not description:
            names.append(short_name)
        elif descriptions.count(description) > 1:
            names.append(f"{description}, run {short_name}")
        else:
            names.append(description)
    for number, row in enumerate(rows):
        if row.origin is None:
            names.insert(number, _FROM_SCRATCH)
    return names


def _describe(settings: Flat, keys: list[str]) -> str:
    """Of these keys, those that the settings have."""
    values = cells.label(settings, keys)
    present = {}
    for key, name in zip(keys, values, strict=True):
        if key in settings:
            present[name] = values[name]
    return cells.label_text(present)
