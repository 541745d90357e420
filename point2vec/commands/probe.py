"""Score a frozen encoder with a linear SVM and kNN, beside the same architecture untrained."""

import torch

from point2vec.commands.arguments import Parser, load_model, write_json
from point2vec.commands.outputs import Outputs
from point2vec.datasets.config import DataConfig
from point2vec.evaluation import probes
from point2vec.evaluation.tables import aligned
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
    parser.add_skipping()
    parser.add_batch_size()
    parser.add_json()
    return parser


def run(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    Outputs([options.checkpoint, options.data_dir, options.labels]).claim_json(options.json)
    model = load_model(options)
    model.manifest.require_objects("A probe")
    settings = model.manifest.preprocessing
    corpus = DataConfig(
        options.data_dir,
        options.variant,
        up_axis=options.up_axis,
        scale=settings.scale,
        channels=settings.channel_names,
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
    results = {
        name: probes.score_encoder(encoder, sets, settings, options.batch_size)
        for name, encoder in (("trained", model.encoder), ("untrained", untrained))
    }

    rows = [
        (title, *(f"{scores[probe]:.1%}" for scores in results.values()))
        for probe, title in _TITLES.items()
    ]
    print(aligned([(f"Accuracy on {len(sets[1]):,} {split} clouds", *results), *rows]))
    write_json(options.json, {"split": split, **results})
