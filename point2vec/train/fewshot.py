"""A few-shot sweep: for each fold a full fine-tune, or a probe on frozen features."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cloud import warn_of_missing
from point2vec.data import episodes
from point2vec.data.corpus import Splits
from point2vec.data.downloads import how_to_get
from point2vec.data.held_out import without_trained
from point2vec.evaluation import probes
from point2vec.model.model import usable_device
from point2vec.train.callbacks import Validations
from point2vec.train.config import Settings
from point2vec.train.config_layers import recipe
from point2vec.train.config_schema import with_defaults
from point2vec.train.fit import build_task, build_trainer, open_data
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import write_json

Scores = dict[str, float]


@dataclass(frozen=True)
class Protocol:
    way: int
    shot: int
    seed: int
    frozen: bool
    from_scratch: bool


class Sweep:
    """Its results are saved after each fold, and a stopped sweep continues from them."""

    def __init__(
        self, settings: Settings, protocol: Protocol, folds: int, path: Path | None = None
    ) -> None:
        if settings.pretrained is None or settings.task != "classify":
            raise UserError("A config for fewshot must have task classify, and no ckpt_path.")
        data = settings.data_config
        require(
            not (data.val_fraction or data.label_fraction or settings.config.trainer.logger),
            "fewshot has no use for data.val_fraction, data.label_fraction or trainer.logger.",
        )
        self._settings, self._protocol, self._folds = settings, protocol, folds
        self._episode = _episodes(settings, protocol, folds)
        self._identity = _identity(settings, protocol, settings.pretrained.path, self._episode(0))
        if protocol.from_scratch:  # the architecture has been taken from it
            settings.pretrained = None

        digest = hashlib.sha256(json.dumps(self._identity).encode()).hexdigest()[:8]
        self._folder = Path(settings.config.trainer.default_root_dir) / "fewshot"
        self.path = path or self._folder / f"{protocol.way}way_{protocol.shot}shot-{digest}.json"
        self.finished = _finished_folds(self.path, self._identity)

    def run(self) -> Iterator[tuple[int, Scores]]:
        """Run the folds that are left, and yield each one's number and scores."""
        score = self._probe if self._protocol.frozen else self._fine_tune
        for fold in range(len(self.finished), self._folds):
            self.finished.append(score(self._episode(fold), self._protocol.seed + fold))
            summary = _summarise(self.finished)
            results = {"settings": self._identity, "summary": summary, "folds": self.finished}
            write_json(self.path, results)
            yield fold, self.finished[-1]

    def summary(self) -> dict[str, Scores]:
        """Each score's mean and standard deviation over the folds that were asked for."""
        return _summarise(self.finished[: self._folds])

    def _fine_tune(self, episode: Splits, seed: int) -> Scores:
        task, data = build_task(self._settings, episode, seed)
        validations = Validations()
        quiet = {"logger": False, "enable_progress_bar": False}
        trainer = build_trainer(self._settings, self._folder, [validations], **quiet)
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
        settings = self._settings
        start, how = settings.pretrained, episode.preprocessing
        on_cpu = settings.config.trainer.accelerator == "cpu"
        device, config = usable_device("cpu" if on_cpu else "auto"), settings.model_config.encoder
        sets = probes.probe_splits(episode, "The episode", "test")
        frozen, stricter = probes.untrained_encoders(config, how, sets[0], seed, device).values()
        if start is not None:
            start.merged().with_channels(how.channels).load_into(frozen, "encoder")
        encoders = {"frozen": frozen, "stricter_control": stricter}
        size = settings.data_config.eval_batch_size
        train, test = (probes.embed_with(encoders, clouds, how, size) for clouds in sets)
        return {name: probes.score("svm_standardised", train[name], test[name]) for name in train}


def _episodes(settings: Settings, protocol: Protocol, folds: int) -> Callable[[int], Splits]:
    way, shot, root = protocol.way, protocol.shot, Path(str(settings.data_config.data_dir))
    if not episodes.holds_published_episodes(root):
        corpus = open_data(settings)
        assert settings.pretrained is not None
        taught = np.r_[corpus.train.fingerprints, settings.pretrained.taught]
        corpus = without_trained(corpus, taught)
        print(f"{root} is {corpus.summary()}")
        return lambda fold: episodes.draw_episode(corpus, way, shot, [protocol.seed, fold])
    files = [root / f"{way}way_{shot}shot" / f"{fold}.pkl" for fold in range(folds)]
    for file in files:
        require(file.is_file(), f"{file}: this episode is missing.{how_to_get(root, 'fewshot')}")
    config = settings.data_config
    config.refuse(("variant", "labels", "columns", "label_column"), "folders, and not episodes")
    warn_of_missing(config.channel_names, (), root)
    how = config.preprocessing(settings.preprocessing, is_benchmark=True)
    return lambda fold: episodes.read_episode(files[fold], way, how)


def _identity(
    settings: Settings, protocol: Protocol, checkpoint: Path, first: Splits
) -> dict[str, Any]:
    """Everything that a fold's result depends on. Files count by their content."""
    with checkpoint.open("rb") as file:
        weights = hashlib.file_digest(file, "sha256").hexdigest()
    clouds = hashlib.sha256()
    for index in range(len(first.train)):
        clouds.update(first.train.cloud(index).points.tobytes())
    values = asdict(protocol) | recipe(settings.flat)
    for key in ("model.pretrained_ckpt_path", "data.data_dir", "data.num_workers"):
        del values[key]
    precision = settings.config.trainer.precision
    return values | {"checkpoint": weights, "data": clouds.hexdigest(), "precision": precision}


def _finished_folds(path: Path, identity: dict[str, Any]) -> list[Scores]:
    if not path.exists():
        return []
    try:
        earlier = json.loads(path.read_text(encoding="utf-8"))
        then = with_defaults(earlier["settings"])
        different = [key for key, value in identity.items() if then.get(key) != value]
        folds = list(earlier["folds"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: holds no few-shot results. Choose another --json.") from error
    require(
        not different,
        f"{path}: holds results for another {', '.join(different)}. Choose another --json.",
    )
    return folds


def _summarise(folds: list[Scores]) -> dict[str, Scores]:
    names = [name for name in folds[0] if all(name in fold for fold in folds)]
    columns = {name: np.array([fold[name] for fold in folds]) for name in names}
    return {name: {"mean": row.mean(), "std": row.std()} for name, row in columns.items()}
