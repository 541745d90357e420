"""Score a frozen encoder on classes or numbers, beside the same architecture untrained.

With -o, it also writes a model for `predict`, `export` and `load`.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from point2vec.cli import MODEL, READING, Parser, positive, share, whole
from point2vec.cli.files import Outputs, load_model, require_suffix
from point2vec.data.config import DataConfig
from point2vec.data.corpus import Splits, open_objects
from point2vec.data.held_out import without_trained
from point2vec.data.packing import CloudSet
from point2vec.evaluation import metrics, probes
from point2vec.evaluation.corruptions import Corruptions, summary_rows
from point2vec.evaluation.linear_head import with_linear_head
from point2vec.evaluation.probes import Embedded, Trial
from point2vec.evaluation.regression import fit_line, save_scatter
from point2vec.model.model import Model
from point2vec.model.seen import TrainingRecord
from point2vec.utils.display import aligned
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_json

_TITLES = {"svm": "SVM as in the paper", "svm_standardised": "SVM, standardised", "knn": "1-NN"}
_COLUMNS = "trained", "untrained", "stricter control"
_FRACTIONS = [0.01, 0.1, 1.0]
_RIVALS = {"target": ["corruptions", "label_fractions"], "folds": ["corruptions", "val_fraction"]}
Results = dict[str, Any]


def probe_parser() -> Parser:
    parser = Parser("probe", __doc__)
    parser.add_shared(*MODEL, "--device", "--variant", "--labels", *READING, "--corruptions")
    parser.add_shared("--batch_size", "--json", "--overwrite")
    add = parser.add_argument
    add("data_dir", help="a labelled folder or benchmark")
    add("--target", metavar="COLUMN", help="predict this column of numbers in --labels")
    add("--with_size", action="store_true", help="let an object's size count for its class")
    add("--folds", type=positive, metavar="K", help="score every cloud, by K-fold cross-validation")
    add(
        "--val_fraction",
        type=float,
        default=0.0,
        help="score this part of the training split, and spare the test split",
    )
    add(
        "--label_fractions",
        type=share,
        nargs="*",
        metavar="SHARE",
        help="also fit on these shares of the labels (without numbers: 0.01 0.1 1)",
    )
    add("--seed", type=whole, default=0, help="of the controls and of all draws (default: 0)")
    add("-o", "--output", type=Path, help="write a model to this .safetensors file")
    add("--fit_on_all", action="store_true", help="fit that model on the held-out clouds too")
    add("--plot", type=Path, metavar="PNG", help="--target against the truth (default: beside -o)")
    parser.set_defaults(batch_size=32)
    return parser


def run_probe(arguments: list[str]) -> None:
    options = probe_parser().parse_args(arguments)
    _claim_outputs(options)
    model = load_model(options)
    model.manifest.require_objects("A probe")
    opened = _open(model, options)
    sees_size = model.manifest.preprocessing.shows_size  # it ignores a channel that is added here
    model = model.with_channels(opened.preprocessing.channels)
    taught = (
        TrainingRecord(model.seen.trained) if model.head else TrainingRecord()
    )  # pretraining shows no labels
    validated = opened.val.fingerprints if opened.val else taught.validated
    seen = taught.after(opened.train.fingerprints, validated)
    how, corpus = opened.preprocessing, without_trained(opened, seen.trained)
    print(corpus.summary())
    split = "val" if options.val_fraction or opened.test is None else "test"
    train, test = probes.probe_splits(corpus, options.data_dir, split)
    if corruptions := Corruptions.asked_for(options.corruptions, options.seed):
        corruptions.check(len(corpus.class_names), how)

    device = next(model.parameters()).device
    controls = probes.untrained_encoders(model.manifest.encoder, how, train, options.seed, device)
    encoders = {"trained": model.encoder, **controls}
    sets = [train, test]
    if options.fit_on_all or (options.folds and not corpus.is_benchmark):
        sets += [of for of in (corpus.val, corpus.test) if of is not None and of is not test]
    embedded = [probes.embed_with(encoders, of, how, options.batch_size) for of in sets]
    trials = {name: [Trial(embedded[0][name], embedded[1][name])] for name in encoders}
    if options.folds:
        pooled = slice(1 if corpus.is_benchmark else None)  # its test split is for one final score
        twins = np.concatenate([of.fingerprints for of in sets[pooled]])
        require(
            not np.isin(twins, taught.trained).any(),
            f"{options.checkpoint}: was trained on labels of these clouds, so folds of them would "
            "score too well. Probe the encoder that it started from.",
        )
        for name in encoders:
            everything = probes.joined([of[name] for of in embedded[pooled]])
            trials[name] = probes.folds_of(everything, twins, options.folds, options.seed)

    count = sum(len(trial.scored.labels) for trial in trials["trained"])
    of_what = f"clouds in {options.folds} folds" if options.folds else f"{split} clouds"
    table = _Tables(count, of_what, has_intervals=not corpus.is_benchmark)
    results: Results = {"split": "folds" if options.folds else split, "clouds": count}
    results |= table.numbers(trials, options) if options.target else table.classes(trials)
    if options.label_fractions is not None:
        results["label_fractions"] = table.shares(trials, options)
    if corruptions:
        damaged = corruptions.sets(test, how)
        found = probes.score_on_each(encoders, embedded[0], damaged, how, options.batch_size)
        results["corruptions"] = {name: corruptions.scores(own) for name, own in found.items()}
        print(f"\nCorruptions: {corruptions.source}")
        table.corruptions(results["corruptions"])
    if options.json:
        write_json(options.json, results)
    if options.output is not None:
        used = slice(None if options.fit_on_all else 1)
        seen = seen.after(np.concatenate([of.fingerprints for of in sets[used]]), seen.validated)
        fitted = probes.joined([of["trained"] for of in embedded[used]])
        made = with_linear_head(model, sets[used], fitted, corpus, seen, sees_size)
        made.save(options.output)
        kind = f"a model of {options.target}" if options.target else "a classifier"
        report = f"Wrote {options.output}, {kind} that is fitted on {len(fitted.labels):,} clouds"
        if not (options.fit_on_all or options.target):
            report += f" and scores {_accuracy(made, embedded[1]['trained'], corpus)} on the others"
        print(report)


def _claim_outputs(options: argparse.Namespace) -> None:
    require(options.output or not options.fit_on_all, "--fit_on_all is for the model of -o.")
    require(options.target or not options.plot, "--plot is for --target.")
    require(options.folds != 1, "--folds must be 2 or more.")
    for flag, rivals in _RIVALS.items():
        for rival in rivals if getattr(options, flag) else ():
            require(getattr(options, rival) in (None, 0), f"--{rival} does not go with --{flag}.")
    inputs = [options.checkpoint, options.data_dir, options.labels]
    outputs = Outputs(inputs, "probe", options.overwrite)
    if options.output is not None:
        require_suffix(options.output, [".safetensors"])
        data = [str(Path(options.data_dir).expanduser().resolve()), options.variant, options.labels]
        data += filter(None, [options.target])
        outputs.claim_model(options.output, options.checkpoint, *data)
        if options.target and not options.plot:
            options.plot = options.output.with_suffix(".png")
    if options.plot:
        require_suffix(options.plot, [".png"])
    outputs.claim(options.json, options.plot)


def _open(model: Model, options: argparse.Namespace) -> Splits[CloudSet]:
    names = "up_axis", "labels", "columns", "val_fraction", "skip_bad_files", "target", "with_size"
    config = DataConfig(options.data_dir, options.variant, **{x: vars(options)[x] for x in names})
    return open_objects(config, model.manifest.preprocessing)


@dataclass(frozen=True)
class _Tables:
    """Each method prints one, with a column for each encoder, and returns its scores."""

    count: int
    of_what: str
    has_intervals: bool

    def classes(self, trials: dict[str, list[Trial]]) -> Results:
        results: Results = {
            name: {probe: probes.score_trials(probe, own) for probe in _TITLES}
            for name, own in trials.items()
        }
        rows = {title: [own[probe] for own in results.values()] for probe, title in _TITLES.items()}
        self._print(f"Accuracy on {self.count:,} {self.of_what}", rows, "%")
        if self.has_intervals:
            print("In brackets: the 95% interval. Scores whose intervals overlap may be equal.")
            results["intervals"] = {
                name: {probe: metrics.interval(one, self.count) for probe, one in own.items()}
                for name, own in results.items()
            }
        return results

    def shares(self, trials: dict[str, list[Trial]], options: argparse.Namespace) -> Results:
        results, rows = Results(), dict[str, list[float]]()
        for one in options.label_fractions or _FRACTIONS:
            few = {
                x: [of.with_fraction(one, options.seed) for of in own] for x, own in trials.items()
            }
            scores = {x: probes.score_trials("svm_standardised", own) for x, own in few.items()}
            clouds = len(few["trained"][0].fitted.labels)
            results[f"{one:g}"] = {"clouds": clouds, **scores}
            rows[f"{100 * one:g}% of the labels ({clouds:,})"] = [*scores.values()]
        print()
        self._print("SVM, standardised", rows)
        return results

    def corruptions(self, scores: Results) -> None:
        columns = zip(*map(summary_rows, scores.values()), strict=True)
        self._print("SVM, standardised", {str(x[0][0]): [one[1] for one in x] for x in columns})

    def numbers(self, trials: dict[str, list[Trial]], options: argparse.Namespace) -> Results:
        truth, results = np.concatenate([of.scored.labels for of in trials["trained"]]), Results()
        for name, own in trials.items():
            found = np.concatenate([fit_line(*x.fitted).predict(x.scored.embeddings) for x in own])
            results[name] = metrics.regression_scores(truth, found)
            if options.plot and name == "trained":
                with replacing(options.plot) as draft:
                    save_scatter(truth, found, options.target, draft)
        header = f"{options.target} of {self.count:,} {self.of_what}", *_COLUMNS
        r2 = "R2", *(f"{own['r2']:.3f}" for own in results.values())
        errors = "mean error", *(f"{own['mean_error']:.3g}" for own in results.values())
        print(aligned([header, r2, errors]) + (f"\nWrote {options.plot}" if options.plot else ""))
        return results

    def _print(self, title: str, rows: dict[str, list[Any]], sign: str = "") -> None:
        def cell(figure: float | str) -> str:
            if isinstance(figure, str):  # no accuracy, such as the mCE
                return figure
            return f"{100 * figure:.1f}{sign}{_bounds(figure, self.count, self.has_intervals)}"

        print(aligned([(title, *_COLUMNS), *((x, *map(cell, row)) for x, row in rows.items())]))


def _bounds(accuracy: float, count: int, is_wanted: bool) -> str:
    return f" {metrics.interval_text(accuracy, count)}" if is_wanted else ""


def _accuracy(classifier: Model, held_out: Embedded, corpus: Splits[CloudSet]) -> str:
    found = classifier.head.layers(torch.from_numpy(held_out.embeddings)).argmax(1).numpy()
    truth = np.array(corpus.class_names)[held_out.labels]
    accuracy = np.mean(np.array(classifier.class_names)[found] == truth)
    return f"{accuracy:.1%}{_bounds(accuracy, len(truth), not corpus.is_benchmark)}"
