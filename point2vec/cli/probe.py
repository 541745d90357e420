"""Score a frozen encoder on classes or numbers, beside controls that have learnt nothing.

With -o, it also writes a model for `predict`, `export` and `load`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from point2vec.cli import FEATURES, MODEL, READING, Parser, fraction, positive, whole
from point2vec.cli.files import Outputs, chosen_layers, feature_flags, load_model, require_suffix
from point2vec.cli.probe_tables import Results, Tables, Trials, accuracy_text
from point2vec.cloud import SIZE, SIZE_WIDTH
from point2vec.data.config import DataConfig
from point2vec.data.copies import groups_of
from point2vec.data.corpus import Splits, open_objects
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.held_out import without_trained
from point2vec.data.packing import CloudSet
from point2vec.evaluation import probes
from point2vec.evaluation.classifiers import Embedded
from point2vec.evaluation.corruptions import Corruptions
from point2vec.evaluation.linear_head import with_linear_head
from point2vec.model.model import Model
from point2vec.model.seen import TrainingRecord
from point2vec.nn.features import layers_text, layers_to_probe
from point2vec.utils.errors import require
from point2vec.utils.files import write_json

_DEFAULT_FRACTIONS = [0.01, 0.1, 1.0]
_CONFLICTS = {
    "target": ["corruptions", "label_fractions", "knn"],
    "folds": ["corruptions", "val_fraction"],
}


def probe_parser() -> Parser:
    parser = Parser("probe", __doc__)
    parser.add_shared(*MODEL, "--device", "--variant", "--labels", *READING, "--corruptions")
    parser.add_shared(*FEATURES, "--batch_size", "--json", "--overwrite")
    parser.add_argument("data_dir", help="a labelled folder or benchmark")
    parser.add_argument(
        "--target", metavar="COLUMN", help="predict this column of numbers in --labels"
    )
    parser.add_argument(
        "--with_size", action="store_true", help="let an object's size count for its class"
    )
    parser.add_argument(
        "--knn",
        type=positive,
        metavar="K",
        help="neighbours of the k-NN probe, whose votes are weighted as in DINO (default: 1)",
    )
    parser.add_argument(
        "--folds", type=positive, metavar="K", help="score every cloud, by K-fold cross-validation"
    )
    parser.add_argument(
        "--val_fraction",
        type=float,
        default=0.0,
        help="score this part of the training split, and spare the test split",
    )
    parser.add_argument(
        "--label_fractions",
        type=fraction,
        nargs="*",
        metavar="FRACTION",
        help="also fit on these fractions of the labels (without numbers: 0.01 0.1 1)",
    )
    parser.add_argument(
        "--seed", type=whole, default=0, help="of the controls and of all draws (default: 0)"
    )
    parser.add_argument("-o", "--output", type=Path, help="write a model to this .safetensors file")
    parser.add_argument(
        "--fit_on_all", action="store_true", help="fit that model on the held-out clouds too"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="PNG", help="--target against the truth (default: beside -o)"
    )
    parser.set_defaults(batch_size=32)
    return parser


def run_probe(arguments: list[str]) -> None:
    options = probe_parser().parse_args(arguments)
    _check_options(options)
    _claim_outputs(options)
    model = load_model(options)
    model.manifest.require_objects("A probe")
    probe = _Probe(model, options)
    results = probe.score()
    if options.json:
        write_json(options.json, probe.describe() | results)
    if options.output is not None:
        probe.write_model(options.output)


def _check_options(options: argparse.Namespace) -> None:
    require(options.output or not options.fit_on_all, "--fit_on_all is for the model of -o.")
    require(options.target or not options.plot, "--plot is for --target.")
    require(options.folds != 1, "--folds must be 2 or more.")
    for flag, conflicts in _CONFLICTS.items():
        if not getattr(options, flag):
            continue
        for conflict in conflicts:
            is_absent = getattr(options, conflict) in (None, 0)
            require(is_absent, f"--{conflict} does not go with --{flag}.")


def _claim_outputs(options: argparse.Namespace) -> None:
    inputs = [options.checkpoint, options.data_dir, options.labels]
    outputs = Outputs(inputs, "probe", options.overwrite)
    if options.output is not None:
        require_suffix(options.output, [".safetensors"])
        data_dir = Path(options.data_dir).expanduser().resolve()
        sources = [str(data_dir), options.variant, options.labels]
        if options.target:
            sources.append(options.target)
        sources += feature_flags(options)
        outputs.claim_model(options.output, options.checkpoint, *sources)
        if options.target and not options.plot:
            options.plot = options.output.with_suffix(".png")
    if options.plot:
        require_suffix(options.plot, [".png"])
    outputs.claim(options.json, options.plot)


class _Probe:
    """A labelled data set, embedded by a model's encoder and by its controls."""

    def __init__(self, model: Model, options: argparse.Namespace) -> None:
        self.options = options
        self.layers = chosen_layers(model, options)
        self.has_default_layers = options.layers is None
        if self.has_default_layers and self.layers is None:
            self.layers = layers_to_probe(model.encoder)
        self.knn = options.knn or 1
        # Noted first, since the encoder ignores a size channel that is only added here.
        self.sees_size = model.manifest.preprocessing.shows_size
        all_splits = _open(model, options)
        self.preprocessing = all_splits.preprocessing
        self.model = model.with_channels(self.preprocessing.channels)

        self.trained_fingerprints = Fingerprints()  # pretraining shows no labels
        if model.head is not None:
            self.trained_fingerprints = model.seen.trained
        self.seen = _record_after_fitting(self.trained_fingerprints, all_splits)
        self.splits = without_trained(all_splits, self.seen.trained)
        print(self.splits.summary())

        uses_validation = options.val_fraction or all_splits.test is None
        self.scored_split = "val" if uses_validation else "test"
        self.sets = self._sets_to_embed()  # the one to fit on, the one to score, and any others
        self.embedded: list[dict[str, Embedded]] = []  # of each set, by each encoder

    def _sets_to_embed(self) -> list[CloudSet]:
        options = self.options
        splits = self.splits
        train, test = probes.probe_splits(splits, options.data_dir, self.scored_split)
        sets = [train, test]
        if options.fit_on_all or (options.folds and not splits.is_benchmark):
            for clouds in (splits.val, splits.test):
                if clouds is not None and clouds is not test:
                    sets.append(clouds)
        return sets

    def describe(self) -> Results:
        """What was scored, so that results can be told apart and compared."""
        options = self.options
        description = {
            "checkpoint": _full_name(options.checkpoint, Path.is_file),
            "weights": "teacher" if options.teacher else "student",
            "layers": layers_text(self.layers, self.model.encoder),
            "data_dir": _full_name(options.data_dir, Path.is_dir),
            "variant": options.variant,
            "data": self.splits.digest,
            "seed": options.seed,
        }
        if options.target:
            return description | {"target": options.target}
        return description | {"knn": self.knn}

    def score(self) -> Results:
        """Embed the clouds, print the tables, and return their figures."""
        options = self.options
        train, test = self.sets[:2]
        corruptions = Corruptions.asked_for(options.corruptions, options.seed)
        if corruptions:
            corruptions.check(len(self.splits.class_names), self.preprocessing)
        if not options.folds:
            _require_neighbours(self.knn, len(train))
        encoders = self._embed()
        trials = self._trials()

        count = 0
        for trial in trials["trained"]:
            count += len(trial.scored.labels)
        results: Results = {"split": self.scored_split, "clouds": count}
        scored = f"{self.scored_split} clouds"
        if options.folds:
            results["split"] = "folds"
            scored = f"clouds in {options.folds} folds"
        tables = Tables(count, scored, has_intervals=not self.splits.is_benchmark)
        self._print_features()
        if options.target:
            results |= tables.numbers(trials, options.target, options.plot)
        else:
            results |= tables.classes(trials, self._for_the_paper(trials), self.knn)
        if options.label_fractions is not None:
            fractions = options.label_fractions or _DEFAULT_FRACTIONS
            results["label_fractions"] = tables.label_fractions(trials, fractions, options.seed)
        if corruptions:
            corrupted = corruptions.sets(test, self.preprocessing)
            accuracies = probes.score_on_each(
                encoders,
                self.embedded[0],
                corrupted,
                self.preprocessing,
                options.batch_size,
                self.layers,
            )
            results["corruptions"] = tables.corruptions(corruptions, accuracies)
        return results

    def _for_the_paper(self, trials: Trials) -> Trials:
        """The paper's SVM reads the last layer alone, unless the user has chosen the layers."""
        encoder = self.model.encoder
        layers = self.layers
        if not self.has_default_layers or layers is None or layers[-1] != len(encoder.blocks):
            return trials
        sizes = SIZE_WIDTH if SIZE in self.preprocessing.channel_names else 0
        columns = 2 * encoder.width + sizes
        narrowed = dict(trials)
        for name in trials.keys() - {"descriptor"}:
            narrowed[name] = [trial.with_last_columns(columns) for trial in trials[name]]
        return narrowed

    def _embed(self) -> dict[str, probes.Embedder]:
        """Fill `embedded`, and return the encoders: the trained one and its controls."""
        model = self.model
        device = next(model.parameters()).device
        controls = probes.controls(
            model.manifest.encoder, self.preprocessing, self.sets[0], self.options.seed, device
        )
        encoders = {"trained": model.encoder, **controls}
        batch_size = self.options.batch_size
        for clouds in self.sets:
            embedded = probes.embed_with(
                encoders, clouds, self.preprocessing, batch_size, self.layers
            )
            self.embedded.append(embedded)
        return encoders

    def _print_features(self) -> None:
        if self.layers is not None or self.options.teacher:
            print("Weights: {weights}. Layers: {layers}.".format_map(self.describe()))

    def _trials(self) -> Trials:
        if self.options.folds:
            return self._folds()
        fitted, scored = self.embedded[:2]
        trials = {}
        for name in fitted:
            trial = probes.Trial(fitted[name], scored[name])
            trials[name] = [trial]
        return trials

    def _folds(self) -> Trials:
        options = self.options
        # A benchmark's test split is for one final score, so it stays out of the folds.
        set_count = 1 if self.splits.is_benchmark else len(self.sets)
        fingerprints = self._fingerprints(set_count)
        was_trained = fingerprints.are_among(self.trained_fingerprints)
        require(
            not was_trained.any(),
            f"{options.checkpoint}: was trained on labels of these clouds, so folds of them would "
            "score too well. Probe the encoder that it started from.",
        )
        groups = fingerprints.hashes[groups_of(self.sets[:set_count])]
        trials = {}
        for name in self.embedded[0]:
            clouds = self._joined(name, set_count)
            trials[name] = probes.folds_of(clouds, groups, options.folds, options.seed)
        for trial in trials["trained"]:
            _require_neighbours(self.knn, len(trial.fitted.labels))
        return trials

    def _fingerprints(self, set_count: int) -> Fingerprints:
        sets = self.sets[:set_count]
        return Fingerprints.joined([clouds.fingerprints for clouds in sets])

    def _joined(self, encoder_name: str, set_count: int) -> Embedded:
        parts = [embedded[encoder_name] for embedded in self.embedded[:set_count]]
        return probes.joined(parts)

    def write_model(self, path: Path) -> None:
        options = self.options
        set_count = len(self.sets) if options.fit_on_all else 1
        sets = self.sets[:set_count]
        clouds = self._joined("trained", set_count)
        seen = self.seen.after(self._fingerprints(set_count), self.seen.validated)
        model = with_linear_head(
            self.model, sets, clouds, self.splits, seen, self.sees_size, self.layers
        )
        model.save(path)

        kind = f"a model of {options.target}" if options.target else "a classifier"
        count = len(clouds.labels)
        report = f"Wrote {path}, {kind} that is fitted on {count:,} clouds"
        if not options.fit_on_all and not options.target:
            report += f" and scores {self._held_out_accuracy(model)} on the others"
        print(report)

    def _held_out_accuracy(self, classifier: Model) -> str:
        embeddings, labels = self.embedded[1]["trained"]
        logits = classifier.head.layers(torch.from_numpy(embeddings))
        best = logits.argmax(1).numpy()
        # By name, since the classifier lacks any class that has no training clouds.
        predicted = np.array(classifier.class_names)[best]
        truth = np.array(self.splits.class_names)[labels]
        accuracy = np.mean(predicted == truth)
        return accuracy_text(accuracy, len(truth), has_interval=not self.splits.is_benchmark)


def _open(model: Model, options: argparse.Namespace) -> Splits[CloudSet]:
    config = DataConfig(
        options.data_dir,
        variant=options.variant,
        up_axis=options.up_axis,
        labels=options.labels,
        columns=options.columns,
        val_fraction=options.val_fraction,
        skip_bad_files=options.skip_bad_files,
        target=options.target,
        with_size=options.with_size,
    )
    return open_objects(config, model.manifest.preprocessing)


def _record_after_fitting(trained: Fingerprints, splits: Splits[CloudSet]) -> TrainingRecord:
    """The clouds whose labels a head on these splits knows, with those that the encoder knows."""
    record = TrainingRecord(trained)
    validated = splits.val.fingerprints if splits.val else record.validated
    return record.after(splits.train.fingerprints, validated)


def _require_neighbours(k: int, fitted_clouds: int) -> None:
    require(k <= fitted_clouds, f"--knn {k} is more than the {fitted_clouds:,} clouds to fit on.")


def _full_name(name: str | Path, exists: Callable[[Path], bool]) -> str:
    """The absolute path, or else the name of a model or of data that is built in."""
    path = Path(name).expanduser()
    if exists(path):
        return str(path.absolute())
    return str(name)
