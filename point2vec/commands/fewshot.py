"""Few-shot accuracy: a full fine-tune for each fold, or a probe on frozen features.

Further arguments (-c OVERLAY, --model.*, --trainer.*) change configs/fewshot.yaml.
"""

import argparse
import json
from pathlib import Path

from point2vec.checkpoints.stored import read_stored
from point2vec.commands.arguments import Parser, positive
from point2vec.commands.outputs import Outputs
from point2vec.datasets.episodes import holds_published_episodes
from point2vec.datasets.layouts import is_benchmark
from point2vec.errors import require
from point2vec.nn.transformer_encoder import ENCODERS
from point2vec.runs.assembly import parse_settings
from point2vec.runs.fewshot import Protocol, Sweep

_DECIDED_HERE = (
    "--ckpt_path",
    "--model.pretrained_ckpt_path",
    "--data.data_dir",
    "--seed_everything",
    "--task",
)


def parser() -> Parser:
    parser = Parser("fewshot", __doc__)
    parser.add_checkpoint()
    parser.add_argument("data_dir", help="the published ModelNetFewshot, or any labelled folder")
    parser.add_up_axis()
    parser.add_drop_strays()
    parser.add_labels()
    parser.add_columns()
    parser.add_skipping()
    parser.add_argument("--way", type=positive, default=5, help="classes a fold (default: 5)")
    parser.add_argument("--shot", type=positive, default=10, help="clouds a class (default: 10)")
    parser.add_argument("--folds", type=positive, default=10, help="folds to run (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="of the episodes and runs (default: 0)")
    parser.add_argument(
        "--frozen", action="store_true", help="fit a standardised SVM on frozen features instead"
    )
    parser.add_argument(
        "--from_scratch", action="store_true", help="use the architecture without its weights"
    )
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="results, saved after each fold; a stopped sweep continues from them "
        "(default: a file under runs/fewshot, named after the settings)",
    )
    return parser


def _usual(options: argparse.Namespace) -> list[str]:
    """The recipe leaves a benchmark's clouds whole. A user's are filtered as the model's were."""
    if holds_published_episodes(Path(options.data_dir)) or is_benchmark(options.data_dir):
        return ["-c", "fewshot"]
    stored = read_stored(options.checkpoint, options.encoder and ENCODERS.admit(options.encoder))
    drops = stored.manifest.preprocessing.drop_strays
    return ["-c", "fewshot", "--data.drop_strays", json.dumps(drops)]


def run(arguments: list[str]) -> None:
    options, overrides = parser().parse_known_args(arguments)
    require(options.way > 1 and options.seed >= 0, "--way must be 2 or more, and --seed 0 or more.")
    for flag in overrides:
        require(
            flag.partition("=")[0] not in _DECIDED_HERE,
            f"{flag} does not apply to fewshot, which takes CHECKPOINT, DATA_DIR and --seed.",
        )
    Outputs([options.checkpoint, options.data_dir]).claim_json(options.json)
    fixed = ["--model.pretrained_ckpt_path", str(options.checkpoint)]
    fixed += ["--data.data_dir", options.data_dir]
    if options.encoder is not None:
        fixed += ["--model.encoder.name", options.encoder]
    for name in ("up_axis", "drop_strays", "labels", "columns", "skip_bad_files"):
        if (value := getattr(options, name)) != parser().get_default(name):
            fixed += [f"--data.{name}", json.dumps(value) if isinstance(value, bool) else value]
    command, usual = "fewshot --frozen" if options.frozen else "fewshot", _usual(options)
    settings = parse_settings(command, [*usual, *overrides, *fixed], __doc__)
    protocol = Protocol(
        options.way, options.shot, options.seed, options.frozen, options.from_scratch
    )
    sweep = Sweep(settings, protocol, options.folds, options.json)
    if sweep.finished:
        print(f"Continuing from {len(sweep.finished)} finished fold(s) in {sweep.path}")
    for fold, scores in sweep.run():
        print(f"fold {fold}: " + ", ".join(f"{k} {v:.1%}" for k, v in scores.items()), flush=True)
    figures = [
        f"{name.replace('_', ' ')} {100 * value['mean']:.1f} ± {100 * value['std']:.1f}"
        for name, value in sweep.summary().items()
    ]
    print(f"Results: {sweep.path}")
    print(f"{options.way:>2}-way {options.shot}-shot, {options.folds} folds: {' | '.join(figures)}")
