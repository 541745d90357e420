"""Score a frozen encoder with a linear SVM and kNN, beside the same architecture untrained.

With -o, it also writes a classifier for `predict`, `export` and `load`.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from point2vec.cli import MODEL, Parser, share, whole
from point2vec.cli.files import Outputs, load_model, require_suffix
from point2vec.data.config import DataConfig
from point2vec.data.corpus import Corpus, open_objects
from point2vec.data.held_out import without_trained
from point2vec.data.packing import CloudSet
from point2vec.evaluation import probes
from point2vec.evaluation.corruptions import Corruptions, summary_rows
from point2vec.evaluation.probes import Embedded
from point2vec.model.model import Model
from point2vec.model.seen import Seen
from point2vec.utils.display import aligned, as_percentages
from point2vec.utils.errors import require
from point2vec.utils.files import write_json

_TITLES = {"svm": "SVM as in the paper", "svm_standardised": "SVM, standardised", "knn": "1-NN"}
_COLUMNS = "trained", "untrained", "stricter control"
_FRACTIONS = [0.01, 0.1, 1.0]


def probe_parser() -> Parser:
    parser = Parser("probe", __doc__)
    parser.add_shared(
        *MODEL,
        "--device",
        "--variant",
        "--labels",
        "--columns",
        "--corruptions",
        "--skip_bad_files",
        "--batch_size",
        "--json",
        "--overwrite",
    )
    parser.add_argument("data_dir", help="a labelled folder or benchmark")
    parser.add_argument(
        "--val_fraction",
        type=float,
        default=0.0,
        help="score this part of the training split, and spare the test split",
    )
    parser.add_argument(
        "--label_fractions",
        type=share,
        nargs="*",
        metavar="SHARE",
        help="also fit on these shares of the labels (without numbers: 0.01 0.1 1)",
    )
    parser.add_argument(
        "--seed",
        type=whole,
        default=0,
        help="of the untrained encoder, the shares and the corruptions (default: 0)",
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="write a classifier to this .safetensors file"
    )
    parser.add_argument(
        "--fit_on_all", action="store_true", help="fit that classifier on the held-out clouds too"
    )
    parser.set_defaults(batch_size=32)
    return parser


def run_probe(arguments: list[str]) -> None:
    options = probe_parser().parse_args(arguments)
    inputs = [options.checkpoint, options.data_dir, options.labels]
    outputs = Outputs(inputs, "probe", options.overwrite)
    outputs.claim(options.json)
    require(options.output or not options.fit_on_all, "--fit_on_all is for the classifier of -o.")
    if options.output is not None:
        require_suffix(options.output, [".safetensors"])
        data = str(Path(options.data_dir).expanduser().resolve()), options.variant, options.labels
        outputs.claim_model(options.output, options.checkpoint, *data)
    model = load_model(options)
    model.manifest.require_objects("A probe")
    opened = _open(model, options)
    taught = Seen(model.seen.trained) if model.head else Seen()  # pretraining shows no labels
    seen = taught.after(
        opened.train.fingerprints, opened.val.fingerprints if opened.val else taught.validated
    )
    how, corpus = opened.preprocessing, without_trained(opened, seen.trained)
    print(corpus.summary())
    split = "val" if options.val_fraction or opened.test is None else "test"
    train, test = probes.probe_splits(corpus, options.data_dir, split)
    if corruptions := Corruptions.asked_for(options.corruptions, options.seed):
        corruptions.check(len(corpus.class_names), how)

    device = next(model.parameters()).device
    controls = probes.untrained_encoders(model.manifest.encoder, how, train, options.seed, device)
    encoders = {"trained": model.encoder, **controls}
    fitted, scored = (
        probes.embed_with(encoders, of, how, options.batch_size) for of in (train, test)
    )
    results: dict[str, Any] = {
        name: {probe: probes.score(probe, fitted[name], scored[name]) for probe in probes.PROBES}
        for name in encoders
    }
    rows = [
        (title, *(f"{results[name][probe]:.1%}" for name in encoders))
        for probe, title in _TITLES.items()
    ]
    print(aligned([(f"Accuracy on {len(test):,} {split} clouds", *_COLUMNS), *rows]))

    if options.label_fractions is not None:
        shares = options.label_fractions or _FRACTIONS
        found = {one: probes.score_on_share(fitted, scored, one, options.seed) for one in shares}
        results["label_fractions"] = {f"{one:g}": scores for one, scores in found.items()}
        of_shares = [
            (f"{100 * one:g}% of the labels ({own['clouds']:,})", *(own[name] for name in encoders))
            for one, own in found.items()
        ]
        print(f"\n{aligned([('SVM, standardised', *_COLUMNS), *as_percentages(of_shares)])}")
    if corruptions:
        sets = corruptions.sets(test, how)
        accuracies = probes.score_on_each(encoders, fitted, sets, how, options.batch_size)
        results["corruptions"] = {name: corruptions.scores(own) for name, own in accuracies.items()}
        columns = map(summary_rows, results["corruptions"].values())
        table = [
            (cells[0][0], *(cell[1] for cell in cells)) for cells in zip(*columns, strict=True)
        ]
        print(f"\nCorruptions: {corruptions.source}")
        print(aligned([("SVM, standardised", *_COLUMNS), *as_percentages(table)]))
    if options.json:
        write_json(options.json, {"split": split, **results})
    if options.output is not None:
        labelled = [fitted["trained"]]
        if options.fit_on_all:
            rest = [of for of in (corpus.val, corpus.test) if of is not None and of is not test]
            embed = partial(probes.embed_with, {"trained": model.encoder})
            labelled += [embed(of, how, options.batch_size)["trained"] for of in rest]
            labelled.append(scored["trained"])
            seen = seen.after(
                np.concatenate([of.fingerprints for of in (*rest, test)]), seen.validated
            )
        everything = Embedded(*map(np.concatenate, zip(*labelled, strict=True)))
        _write_classifier(model, corpus, everything, scored["trained"], seen, options)


def _open(model: Model, options: argparse.Namespace) -> Corpus[CloudSet]:
    config = DataConfig(
        options.data_dir,
        options.variant,
        up_axis=options.up_axis,
        labels=options.labels,
        columns=options.columns,
        val_fraction=options.val_fraction,
        skip_bad_files=options.skip_bad_files,
    )
    return open_objects(config, model.manifest.preprocessing)


def _write_classifier(
    model: Model,
    corpus: Corpus[CloudSet],
    train: Embedded,
    held_out: Embedded,
    seen: Seen,
    options: argparse.Namespace,
) -> None:
    classifier = probes.with_linear_head(model, train, corpus, seen)
    classifier.save(options.output)
    report = f"Wrote {options.output}, a classifier that is fitted on {len(train.labels):,} clouds"
    if not options.fit_on_all:
        found = classifier.head.layers(torch.from_numpy(held_out.embeddings)).argmax(1).numpy()
        is_right = (
            np.array(classifier.class_names)[found] == np.array(corpus.class_names)[held_out.labels]
        )
        report += f" and scores {is_right.mean():.1%} on the others"
    print(report)
