"""Score a frozen encoder with a linear SVM and kNN, beside the same architecture untrained.

With -o, it also writes a classifier for `predict`, `export` and `load`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from point2vec.checkpoints.stored import Stored
from point2vec.commands.arguments import Parser, load_model, write_json
from point2vec.commands.outputs import Outputs, is_export, require_suffix
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.config import DataConfig
from point2vec.datasets.corpus import Corpus
from point2vec.errors import require
from point2vec.evaluation import probes
from point2vec.evaluation.linear_classifier import with_linear_head
from point2vec.evaluation.probes import Embedded
from point2vec.evaluation.tables import aligned
from point2vec.inference.model import Model, build
from point2vec.nn.classifier import Classifier
from point2vec.nn.transformer_encoder import build_encoder

_TITLES = {"svm": "SVM as in the paper", "svm_standardised": "SVM, standardised", "knn": "1-NN"}


def parser() -> Parser:
    parser = Parser("probe", __doc__)
    parser.add_model()
    parser.add_argument("data_dir", help="a labelled folder or benchmark")
    parser.add_argument("--variant", help="as --data.variant of `fit`")
    parser.add_labels()
    parser.add_columns()
    parser.add_argument(
        "--val_fraction",
        type=float,
        default=0.0,
        help="score this part of the training split, and spare the test split",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the untrained encoder (default: 0)")
    parser.add_argument(
        "-o", "--output", type=Path, help="write a classifier to this .safetensors file"
    )
    parser.add_argument(
        "--fit_on_all", action="store_true", help="fit that classifier on the held-out clouds too"
    )
    parser.add_skipping()
    parser.add_batch_size()
    parser.add_json()
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    outputs = Outputs([options.checkpoint, options.data_dir, options.labels])
    outputs.claim_json(options.json)
    require(options.output or not options.fit_on_all, "--fit_on_all is for the classifier of -o.")
    if options.output is not None:
        require_suffix(options.output, [".safetensors"])
        outputs.claim(options.output, is_export)
    model = load_model(options)
    model.manifest.require_objects("A probe")
    settings = model.manifest.preprocessing
    corpus = DataConfig(
        options.data_dir,
        options.variant,
        up_axis="any" if settings.up_axis == "any" else options.up_axis,
        scale=settings.scale,
        channels=settings.channel_names,
        drop_strays=settings.drop_strays,
        labels=options.labels,
        columns=options.columns,
        val_fraction=options.val_fraction,
        skip_bad_files=options.skip_bad_files,
    ).open(settings.up_axis)
    print(corpus.summary())
    split = "val" if options.val_fraction or corpus.test is None else "test"
    sets = probes.probe_splits(corpus, options.data_dir, split)

    torch.manual_seed(options.seed)
    untrained = build_encoder(model.manifest.encoder, settings.channels)
    untrained.to(next(model.parameters()).device).eval()
    embedded = [probes.embed_set(model.encoder, of, settings, options.batch_size) for of in sets]
    results = {
        "trained": {probe: probes.score(probe, *embedded) for probe in probes.PROBES},
        "untrained": probes.score_encoder(untrained, sets, settings, options.batch_size),
    }

    rows = [
        (title, *(f"{scores[probe]:.1%}" for scores in results.values()))
        for probe, title in _TITLES.items()
    ]
    print(aligned([(f"Accuracy on {len(sets[1]):,} {split} clouds", *results), *rows]))
    write_json(options.json, {"split": split, **results})
    if options.output is not None:
        _write_classifier(model, corpus, embedded, options)


def _write_classifier(
    model: Model, corpus: Corpus[CloudSet], embedded: list[Embedded], options: argparse.Namespace
) -> None:
    train, held_out = embedded
    if options.fit_on_all:
        train = Embedded(*map(np.concatenate, zip(train, held_out, strict=True)))
    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    stored = Stored(options.output, "probe", model.manifest, weights)
    classifier = build(with_linear_head(stored, train, corpus.class_names), up_axis=corpus.up_axis)
    classifier.save(options.output)
    report = f"Wrote {options.output}, a classifier that is fitted on {len(train.labels):,} clouds"
    if not options.fit_on_all:
        assert isinstance(classifier.head, Classifier)
        found = classifier.head.layers(torch.from_numpy(held_out.embeddings)).argmax(1).numpy()
        is_right = (
            np.array(classifier.class_names)[found] == np.array(corpus.class_names)[held_out.labels]
        )
        report += f" and scores {is_right.mean():.1%} on the others"
    print(report)
