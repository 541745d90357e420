"""Few-shot accuracy: a full fine-tune for each fold, or a probe on frozen features.

Further arguments (-c OVERLAY, --model.*, --trainer.*) change configs/fewshot.yaml.
"""

import argparse
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cli import MODEL, READING, Parser, positive
from point2vec.cli.files import Outputs
from point2vec.cli.lightning_cli import CLI
from point2vec.cli.tasks import with_defaults
from point2vec.cloud import warn_of_missing
from point2vec.data import episodes
from point2vec.data.benchmarks import find_benchmark
from point2vec.data.config import DataConfig
from point2vec.data.corpus import Splits
from point2vec.data.downloads import how_to_get
from point2vec.data.held_out import without_trained
from point2vec.evaluation import probes
from point2vec.model.loading import ModelFile, read_model_file
from point2vec.model.model import usable_device
from point2vec.train.callbacks import Validations
from point2vec.train.config_keys import recipe
from point2vec.train.datamodule import DataModule, open_splits
from point2vec.train.settings import Settings
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import user_path, write_json

Scores = dict[str, float]
_NOT_FOR_FEWSHOT = (
    "--ckpt_path",
    "--seed_everything",
    "--task",
    "--data",
    "--data.data_dir",
    "--model.pretrained_ckpt_path",
)


def fewshot_parser() -> Parser:
    parser = Parser("fewshot", __doc__)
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


def run_fewshot(arguments: list[str]) -> None:
    options, overrides = fewshot_parser().parse_known_args(arguments)
    require(options.way > 1 and options.seed >= 0, "--way must be 2 or more, and --seed 0 or more.")
    for flag in overrides:
        require(
            flag.partition("=")[0] not in _NOT_FOR_FEWSHOT,
            f"{flag} does not apply to fewshot, which takes CHECKPOINT, DATA_DIR and --seed.",
        )
    # A sweep continues its results, and tells them from other files by itself.
    Outputs([options.checkpoint, options.data_dir], "fewshot", overwrite=True).claim(options.json)
    command = "fewshot --frozen" if options.frozen else "fewshot"
    cli = CLI(command, [*_defaults(options), *overrides, *_as_settings(options)], __doc__)
    protocol = Protocol(
        options.way, options.shot, options.seed, options.frozen, options.from_scratch
    )

    sweep = Sweep(cli, protocol, options.folds, options.json)
    if sweep.finished:
        print(f"Continuing from {len(sweep.finished)} finished fold(s) in {sweep.path}")
    for fold, scores in sweep.run():
        figures = [f"{name} {score:.1%}" for name, score in scores.items()]
        print(f"fold {fold}: {', '.join(figures)}", flush=True)

    figures = []
    for name, score in sweep.summary().items():
        mean = 100 * score["mean"]
        spread = 100 * score["std"]
        figures.append(f"{name.replace('_', ' ')} {mean:.1f} ± {spread:.1f}")
    print(f"Results: {sweep.path}")
    print(f"{options.way:>2}-way {options.shot}-shot, {options.folds} folds: {' | '.join(figures)}")


def _defaults(options: argparse.Namespace) -> list[str]:
    """The recipe leaves a benchmark's clouds whole. A user's are filtered as the model's were."""
    data = DataConfig(options.data_dir)
    if episodes.holds_published_episodes(data.root) or find_benchmark(data.root, data):
        return ["-c", "fewshot"]
    pretrained = read_model_file(options.checkpoint, options.encoder)
    drops_strays = pretrained.manifest.preprocessing.drop_strays
    return ["-c", "fewshot", "--data.drop_strays", json.dumps(drops_strays)]


def _as_settings(options: argparse.Namespace) -> list[str]:
    """The command's own options, as flags of a run."""
    flags = ["--model.pretrained_ckpt_path", str(options.checkpoint)]
    flags += ["--data.data_dir", options.data_dir]
    if options.encoder is not None:
        flags += ["--model.encoder.name", options.encoder]
    parser = fewshot_parser()
    for name in ("up_axis", "drop_strays", "labels", "columns", "skip_bad_files"):
        value = getattr(options, name)
        if value != parser.get_default(name):
            text = json.dumps(value) if isinstance(value, bool) else value
            flags += [f"--data.{name}", text]
    return flags


@dataclass(frozen=True)
class Protocol:
    way: int
    shot: int
    seed: int
    frozen: bool
    from_scratch: bool


class Sweep:
    """Its results are saved after each fold, and a stopped sweep continues from them."""

    def __init__(self, cli: CLI, protocol: Protocol, folds: int, path: Path | None = None) -> None:
        settings = cli.settings
        pretrained = settings.pretrained
        if pretrained is None or settings.task != "classify":
            raise UserError("A config for fewshot must have task classify, and no ckpt_path.")
        data = settings.data_config
        require(
            not (data.val_fraction or data.label_fraction or cli.config.trainer.logger),
            "fewshot has no use for data.val_fraction, data.label_fraction or trainer.logger.",
        )
        require(
            cli.layers.data_class is DataModule,
            "fewshot draws its episodes from DATA_DIR, and not from a DataModule of your own.",
        )
        self._cli = cli
        self._protocol = protocol
        self._folds = folds
        self._layers = pretrained.manifest.layers
        self._episode = _episodes(settings, pretrained, protocol, folds)
        self._identity = _identity(settings, protocol, pretrained.path, self._episode(0))
        self._source = {"checkpoint": str(pretrained.path), "data_dir": data.data_dir}
        if protocol.from_scratch:  # the architecture has been taken from it
            settings.pretrained = None

        digest = hashlib.sha256(json.dumps(self._identity).encode()).hexdigest()[:8]
        self._folder = user_path(cli.config.trainer.default_root_dir) / "fewshot"
        self.path = path or self._folder / f"{protocol.way}way_{protocol.shot}shot-{digest}.json"
        self.finished = _finished_folds(self.path, self._identity)

    def run(self) -> Iterator[tuple[int, Scores]]:
        """Run the folds that are left, and yield each one's number and scores."""
        score = self._probe if self._protocol.frozen else self._fine_tune
        for fold in range(len(self.finished), self._folds):
            scores = score(self._episode(fold), self._protocol.seed + fold)
            self.finished.append(scores)
            results = {
                **self._source,
                "settings": self._identity,
                "summary": _summarise(self.finished),
                "folds": self.finished,
            }
            write_json(self.path, results)
            yield fold, scores

    def summary(self) -> dict[str, Scores]:
        """Each score's mean and standard deviation over the folds that were asked for."""
        return _summarise(self.finished[: self._folds])

    def _fine_tune(self, episode: Splits, seed: int) -> Scores:
        cli = self._cli
        data = DataModule.of_splits(episode, cli.settings.data_config, seed)
        task = cli.instantiate_task(data, seed, "fit")
        validations = Validations()
        trainer = cli.instantiate_trainer(
            self._folder, [validations], seed, logger=False, enable_progress_bar=False
        )
        require(
            trainer.world_size == 1, "A fold trains on one device: leave --trainer.devices at 1."
        )
        require(
            trainer.limit_val_batches,
            "A fold needs its validation: trainer.limit_val_batches is 0.",
        )
        trainer.fit(task, datamodule=data)
        scores = {"last": validations.rows[-1]["val_acc"]}
        if episode.may_choose_on_held_out:
            scores["best_on_test"] = validations.best("val_acc")["val_acc"]
        return scores

    def _probe(self, episode: Splits, seed: int) -> Scores:
        settings = self._cli.settings
        preprocessing = episode.preprocessing
        on_cpu = settings.config.trainer.accelerator == "cpu"
        device = usable_device("cpu" if on_cpu else "auto")
        train_clouds, test_clouds = probes.probe_splits(episode, "The episode", "test")

        config = settings.model_config.encoder
        untrained = probes.untrained_encoders(config, preprocessing, train_clouds, seed, device)
        frozen, stricter = untrained.values()
        if settings.pretrained is not None:
            widened = settings.pretrained.merged().with_channels(preprocessing.channels)
            widened.load_into(frozen, "encoder")
        encoders = {"frozen": frozen, "stricter_control": stricter}

        batch_size = settings.data_config.eval_batch_size
        train = probes.embed_with(encoders, train_clouds, preprocessing, batch_size, self._layers)
        test = probes.embed_with(encoders, test_clouds, preprocessing, batch_size, self._layers)
        return {name: probes.score("svm_standardised", train[name], test[name]) for name in train}


def _episodes(
    settings: Settings, pretrained: ModelFile, protocol: Protocol, folds: int
) -> Callable[[int], Splits]:
    """Maps a fold's number to its episode."""
    config = settings.data_config
    root = Path(str(config.data_dir))
    way = protocol.way
    shot = protocol.shot
    if not episodes.holds_published_episodes(root):
        splits = open_splits(config, settings.preprocessing, seed=0, is_new=True)
        trained = splits.train.fingerprints.union(pretrained.taught)
        splits = without_trained(splits, trained)
        print(f"{root} is {splits.summary()}")
        return lambda fold: episodes.draw_episode(splits, way, shot, [protocol.seed, fold])

    files = [root / f"{way}way_{shot}shot" / f"{fold}.pkl" for fold in range(folds)]
    for file in files:
        require(file.is_file(), f"{file}: this episode is missing.{how_to_get(root, 'fewshot')}")
    config.refuse(("variant", "labels", "columns", "label_column"), "folders, and not episodes")
    warn_of_missing(config.channel_names, (), root)
    preprocessing = config.preprocessing(settings.preprocessing, is_benchmark=True)
    return lambda fold: episodes.read_episode(files[fold], way, preprocessing)


def _identity(
    settings: Settings, protocol: Protocol, checkpoint: Path, first: Splits
) -> dict[str, Any]:
    """Everything that a fold's result depends on. Files count by their content."""
    identity = asdict(protocol) | recipe(settings.flat)
    for key in ("model.pretrained_ckpt_path", "data.data_dir", "data.num_workers"):
        del identity[key]
    with checkpoint.open("rb") as file:
        identity["checkpoint"] = hashlib.file_digest(file, "sha256").hexdigest()
    clouds = hashlib.sha256()
    for index in range(len(first.train)):
        clouds.update(first.train.cloud(index).points.tobytes())
    identity["data"] = clouds.hexdigest()
    identity["precision"] = settings.config.trainer.precision
    return identity


def _finished_folds(path: Path, identity: dict[str, Any]) -> list[Scores]:
    if not path.exists():
        return []
    try:
        earlier = json.loads(path.read_text(encoding="utf-8"))
        saved = with_defaults(earlier["settings"])
        different = [key for key, value in identity.items() if saved.get(key) != value]
        folds = list(earlier["folds"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: holds no few-shot results. Choose another --json.") from error
    require(
        not different,
        f"{path}: holds results for another {', '.join(different)}. Choose another --json.",
    )
    return folds


def _summarise(folds: list[Scores]) -> dict[str, Scores]:
    summary = {}
    for name in folds[0]:
        if all(name in fold for fold in folds):
            scores = np.array([fold[name] for fold in folds])
            summary[name] = {"mean": scores.mean(), "std": scores.std()}
    return summary
