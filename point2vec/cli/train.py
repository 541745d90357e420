"""The commands that need Lightning: fit, validate, test and fewshot."""

import argparse
import json
import warnings
from pathlib import Path

from point2vec.cli import MODEL, READING, Parser, positive
from point2vec.cli.files import Outputs
from point2vec.data.benchmarks import find_benchmark
from point2vec.data.config import DataConfig
from point2vec.data.episodes import holds_published_episodes
from point2vec.evaluation.corruptions import Corruptions
from point2vec.model.loading import read_model_file
from point2vec.train.config import Settings
from point2vec.train.evaluate import evaluate
from point2vec.train.fewshot import Protocol, Sweep
from point2vec.train.fit import fit
from point2vec.train.ranks import is_main_process
from point2vec.train.trainer import quieten_lightning
from point2vec.utils.errors import Point2VecWarning, require

_TEST = """Evaluate a checkpoint on the test split.

A classifier can vote (--model.votes 10), and be scored on ModelNet-C's corruptions: drawn for your
own data with --corruptions, or from the published files with --corruptions FOLDER.
"""
_FEWSHOT = """Few-shot accuracy: a full fine-tune for each fold, or a probe on frozen features.

Further arguments (-c OVERLAY, --model.*, --trainer.*) change configs/fewshot.yaml.
"""
_NOT_FOR_FEWSHOT = "--ckpt_path", "--seed_everything", "--task"


def _settings(command: str, arguments: list[str], description: str) -> Settings:
    quieten_lightning()
    if not is_main_process():  # rank 0 gives the same warnings
        warnings.simplefilter("ignore", Point2VecWarning)
    return Settings(command, arguments, description)


def run_fit(arguments: list[str]) -> None:
    require(arguments, "Nothing to fit: give a config, as in `point2vec fit -c demo`.")
    fit(_settings("fit", arguments, "Pretrain or fine-tune."))


def run_validate(arguments: list[str]) -> None:
    description = "Evaluate a checkpoint on the val split, or on the test split if there is none."
    evaluate("validate", _settings("validate", arguments, description))


def test_parser() -> Parser:
    """For what is not a setting of a run."""
    parser = Parser("test", _TEST, add_help=False)
    parser.add_shared("--corruptions")
    return parser


def run_test(arguments: list[str]) -> None:
    options, others = test_parser().parse_known_args(arguments)
    settings = _settings("test", others, _TEST)
    corruptions = Corruptions.asked_for(options.corruptions, settings.config.seed_everything)
    evaluate("test", settings, corruptions)


def fewshot_parser() -> Parser:
    parser = Parser("fewshot", _FEWSHOT)
    parser.add_shared(*MODEL, "--labels", *READING)
    add = parser.add_argument
    add("data_dir", help="the published ModelNetFewshot, or any labelled folder")
    add("--way", type=positive, default=5, help="classes a fold (default: 5)")
    add("--shot", type=positive, default=10, help="clouds a class (default: 10)")
    add("--folds", type=positive, default=10, help="folds to run (default: 10)")
    add("--seed", type=int, default=0, help="of the episodes and runs (default: 0)")
    add("--frozen", action="store_true", help="fit a standardised SVM on frozen features instead")
    add("--from_scratch", action="store_true", help="use the architecture without its weights")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="results, saved after each fold; a stopped sweep continues from them "
        "(default: a file under runs/fewshot, named after the settings)",
    )
    return parser


def _usual(options: argparse.Namespace) -> list[str]:
    """The recipe leaves a benchmark's clouds whole. A user's are filtered as the model's were."""
    data = DataConfig(options.data_dir)
    if holds_published_episodes(data.root) or find_benchmark(data.root, data):
        return ["-c", "fewshot"]
    stored = read_model_file(options.checkpoint, options.encoder)
    drops = stored.manifest.preprocessing.drop_strays
    return ["-c", "fewshot", "--data.drop_strays", json.dumps(drops)]


def run_fewshot(arguments: list[str]) -> None:
    options, overrides = fewshot_parser().parse_known_args(arguments)
    require(options.way > 1 and options.seed >= 0, "--way must be 2 or more, and --seed 0 or more.")
    fixed = ["--model.pretrained_ckpt_path", str(options.checkpoint)]
    fixed += ["--data.data_dir", options.data_dir]
    for flag in overrides:
        require(
            flag.partition("=")[0] not in (*_NOT_FOR_FEWSHOT, *fixed[::2]),
            f"{flag} does not apply to fewshot, which takes CHECKPOINT, DATA_DIR and --seed.",
        )
    # A sweep continues its results, and tells them from other files by itself.
    Outputs([options.checkpoint, options.data_dir], "fewshot", overwrite=True).claim(options.json)
    if options.encoder is not None:
        fixed += ["--model.encoder.name", options.encoder]
    for name in ("up_axis", "drop_strays", "labels", "columns", "skip_bad_files"):
        if (value := getattr(options, name)) != fewshot_parser().get_default(name):
            fixed += [f"--data.{name}", json.dumps(value) if isinstance(value, bool) else value]
    command, usual = "fewshot --frozen" if options.frozen else "fewshot", _usual(options)
    settings = _settings(command, [*usual, *overrides, *fixed], _FEWSHOT)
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
