"""The tables that `probe` prints, with a column for the encoder and for each of its controls."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.evaluation import metrics, probes
from point2vec.evaluation.corruptions import Corruptions, summary_rows
from point2vec.evaluation.regression import fit_line, save_scatter
from point2vec.utils.display import aligned
from point2vec.utils.files import replacing

_COLUMNS = "trained", "untrained", "stricter control", "descriptor"
_STANDARDISED = "SVM, standardised"
Results = dict[str, Any]
Trials = dict[str, list[probes.Trial]]  # those of each encoder


@dataclass(frozen=True)
class Tables:
    """Each method scores the trials, prints one table, and returns its figures."""

    count: int
    scored: str  # such as "test clouds"
    has_intervals: bool

    def classes(self, trials: Trials, papers_trials: Trials, k: int) -> Results:
        titles = {"svm": "SVM as in the paper", "svm_standardised": _STANDARDISED, "knn": f"{k}-NN"}
        results: Results = {}
        rows: dict[str, list[float]] = {}
        for name in trials:
            results[name] = {}
            for probe, title in titles.items():
                chosen = papers_trials if probe == "svm" else trials
                accuracy = probes.score_trials(probe, chosen[name], k)
                results[name][probe] = accuracy
                rows.setdefault(title, []).append(accuracy)
        heading = f"Accuracy on {self.count:,} {self.scored}"
        self._print(heading, rows, "%")
        if self.has_intervals:
            print("In brackets: the 95% interval. Scores whose intervals overlap may be equal.")
            results["intervals"] = self._intervals(results)
        return results

    def _intervals(self, results: Results) -> Results:
        intervals: Results = {}
        for name, accuracies in results.items():
            intervals[name] = {}
            for probe, accuracy in accuracies.items():
                intervals[name][probe] = metrics.interval(accuracy, self.count)
        return intervals

    def label_fractions(self, trials: Trials, fractions: list[float], seed: int) -> Results:
        results = {}
        rows = {}
        for fraction in fractions:
            accuracies = {}
            for name, encoder_trials in trials.items():
                reduced = [trial.with_fraction(fraction, seed) for trial in encoder_trials]
                accuracies[name] = probes.score_trials("svm_standardised", reduced)
            clouds = len(reduced[0].fitted.labels)  # the same for each encoder
            results[f"{fraction:g}"] = {"clouds": clouds, **accuracies}
            title = f"{100 * fraction:g}% of the labels ({clouds:,})"
            rows[title] = list(accuracies.values())
        print()
        self._print(_STANDARDISED, rows)
        return results

    def corruptions(self, corruptions: Corruptions, accuracies: dict[str, list[float]]) -> Results:
        results = {}
        rows: dict[str, list[Any]] = {}
        for name, encoder_accuracies in accuracies.items():
            scores = corruptions.scores(encoder_accuracies)
            results[name] = scores
            for title, figure in summary_rows(scores):
                rows.setdefault(str(title), []).append(figure)
        print(f"\nCorruptions: {corruptions.source}")
        self._print(_STANDARDISED, rows)
        return results

    def numbers(self, trials: Trials, target: str, plot: Path | None) -> Results:
        results = {}
        heading = f"{target} of {self.count:,} {self.scored}"
        header = [heading, *_COLUMNS]
        r2_row = ["R2"]
        error_row = ["mean error"]
        for name, encoder_trials in trials.items():
            truth, predicted = _predict_numbers(encoder_trials)
            scores = metrics.regression_scores(truth, predicted)
            results[name] = scores
            r2_row.append(f"{scores['r2']:.3f}")
            error_row.append(f"{scores['mean_error']:.3g}")
            if plot and name == "trained":
                with replacing(plot) as temp_path:
                    save_scatter(truth, predicted, target, temp_path)
        print(aligned([header, r2_row, error_row]))
        if plot:
            print(f"Wrote {plot}")
        return results

    def _print(self, title: str, rows: dict[str, list[Any]], sign: str = "") -> None:
        table = [[title, *_COLUMNS]]
        for name, figures in rows.items():
            cells = [self._cell(figure, sign) for figure in figures]
            table.append([name, *cells])
        print(aligned(table))

    def _cell(self, figure: float | str, sign: str) -> str:
        if isinstance(figure, str):  # no accuracy, such as the mCE
            return figure
        return accuracy_text(figure, self.count, self.has_intervals, sign)


def _predict_numbers(trials: list[probes.Trial]) -> tuple[np.ndarray, np.ndarray]:
    """The true and the predicted numbers of the scored clouds of all trials."""
    truths = []
    predictions = []
    for fitted, scored in trials:
        line = fit_line(fitted.embeddings, fitted.labels)
        truths.append(scored.labels)
        predictions.append(line.predict(scored.embeddings))
    return np.concatenate(truths), np.concatenate(predictions)


def accuracy_text(accuracy: float, count: int, has_interval: bool, sign: str = "%") -> str:
    text = f"{100 * accuracy:.1f}{sign}"
    if has_interval:
        text += " " + metrics.interval_text(accuracy, count)
    return text
