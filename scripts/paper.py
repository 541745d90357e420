"""Download, pretrain, fine-tune and evaluate as the paper does, and set the scores beside its own.

Run it again with the same options, and it goes on from where it stopped.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from point2vec import UserError, cli
from point2vec.cli import positive
from point2vec.cli.comparison.results import read_result
from point2vec.cli.inspect import check
from point2vec.data.downloads import DOWNLOADS
from point2vec.model.loading import locate, read_model_file
from point2vec.utils.display import as_markdown, progress
from point2vec.utils.errors import require
from point2vec.utils.files import write_json, write_text

# The stages whose results come from each data set.
FINE_TUNING_STAGES = {
    "modelnet40": ["modelnet40", "voting_last", "voting_best"],
    "scanobjectnn": ["scanobjectnn"],
    "fewshot": ["fewshot"],
    "shapenetpart": ["parts"],
}
# Abou Zeid et al., 2023: the mean and standard deviation by way and shot, in percent.
PAPERS_FEW_SHOT = {
    (5, 10): (97.0, 2.8),
    (5, 20): (98.7, 1.2),
    (10, 10): (93.9, 4.1),
    (10, 20): (95.8, 3.1),
}


class Size(NamedTuple):
    """How far the paper's recipes are cut. Lengths are in steps, so any data takes as long."""

    pretraining: str  # configs and flags
    fine_tuning: str = ""
    steps: dict[str, int] | None = None  # by stage
    folds: int = 10
    votes: int = 10


SIZES = {
    "paper": Size("-c pretrain"),
    "small": Size(
        "-c pretrain_cpu",
        "--model.num_points 512 --model.encoder.num_patches 32 --model.optimizer.lr 1e-3",
        {"pretrain": 1000, "modelnet40": 1200, "scanobjectnn": 400, "fewshot": 40, "parts": 600},
        folds=3,
    ),
    "tiny": Size(  # shows that every stage runs, and no more
        "-c demo --model.encoder.depth 1 --data.global_batch_size 8",
        "--model.num_points 32 --model.encoder.num_patches 8 --data.global_batch_size 8",
        dict.fromkeys(["pretrain", "modelnet40", "scanobjectnn", "fewshot", "parts"], 4),
        folds=1,
        votes=2,
    ),
}


@dataclass
class Row:
    """Scores are in percent. Those over folds also have a standard deviation."""

    benchmark: str
    metric: str
    last_epoch: float
    best_on_test: float
    paper: float
    last_epoch_std: float | None = None
    best_on_test_std: float | None = None
    paper_std: float | None = None


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/paper.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("--devices", type=positive, default=1, help="to train on (default: 1)")
    parser.add_argument("--pretrained", metavar="CHECKPOINT", help="in place of pretraining")
    parser.add_argument(
        "--data", type=Path, default=Path("data"), help="the data sets' folder (default: data)"
    )
    parser.add_argument(
        "--size",
        choices=SIZES,
        default="paper",
        help="small suits a CPU, and tiny only shows that everything runs (default: paper)",
    )
    parser.add_argument(
        "--output", type=Path, help="for the runs and the table (default: runs/paper-SIZE)"
    )
    parser.add_argument("--accept_terms", action="store_true", help="as for `point2vec download`")
    parser.add_argument(
        "--from", dest="origin", metavar="FOLDER_OR_URL", help="as for `point2vec download`"
    )
    options = parser.parse_args()
    options.output = options.output or Path(f"runs/paper-{options.size}")
    return options


def point2vec(*arguments: object, devices: int = 1) -> None:
    words = [str(word) for word in arguments]
    print(f"\n$ point2vec {' '.join(words)}", flush=True)
    if devices == 1:
        cli.main(words)
        return
    # Lightning starts the other devices by repeating its process's command line.
    with subprocess.Popen([sys.executable, "-m", "point2vec", *words]) as process:
        signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
        signal.signal(signal.SIGINT, lambda *_: None)  # it gets Ctrl-C too, and saves first
        code = process.wait()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if code:
        sys.exit(code if code > 0 else 128 - code)


class Experiment:
    """Each stage has a folder, with a run in it for each time that it was started."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.size = SIZES[options.size]

    def data(self, name: str) -> Path:
        return self.options.data / DOWNLOADS[name].target

    def latest(self, stage: str, file: str) -> Path | None:
        return max((self.options.output / stage).glob(f"*/{file}"), default=None)

    def checkpoint(self, stage: str, which: str = "last") -> Path:
        path = self.latest(stage, f"checkpoints/{which}.ckpt")
        if path is None:
            raise UserError(
                f"{self.options.output / stage}: has lost its {which}.ckpt. "
                "Delete that folder, and the stage runs again."
            )
        return path

    def run(self, command: str, stage: str, *arguments: object) -> Path:
        """Run or continue a stage unless it is finished, and return the folder of its results."""
        if not self.latest(stage, "results.json"):
            if stopped := self.latest(stage, "checkpoints/last.ckpt"):
                arguments = ("--ckpt_path", stopped)
            where = "--trainer.default_root_dir", self.options.output / stage
            devices = self.options.devices
            point2vec(command, *arguments, *where, "--trainer.devices", devices, devices=devices)
        results = self.latest(stage, "results.json")
        assert results is not None
        return results.parent

    def cut(self, stage: str) -> list[object]:
        if self.size.steps is None:
            return []
        return ["--trainer.max_epochs", -1, "--trainer.max_steps", self.size.steps[stage]]

    def pretrain(self) -> Path:
        probed = [str(self.data(name)) for name in ("modelnet40", "scanobjectnn")]
        probes = probed if self.size.steps is None else []
        data = "--data.data_dir", self.data("shapenet55"), "--data.probes", json.dumps(probes)
        self.run("fit", "pretrain", *self.size.pretraining.split(), *data, *self.cut("pretrain"))
        return self.checkpoint("pretrain")

    def shrunk(self, stage: str, start: Path) -> list[object]:
        """A short run has no time for a frozen start or a long warm-up."""
        if self.size.steps is None:
            return []
        patch_size = read_model_file(start).manifest.encoder.patch_size
        return [
            *self.size.fine_tuning.split(),
            *("--model.encoder.patch_size", patch_size, "--model.frozen_epochs", 0),
            *("--model.optimizer.warmup_epochs", "null", *self.cut(stage)),
            *("--trainer.check_val_every_n_epoch", "null"),
            *("--trainer.val_check_interval", self.size.steps[stage] // 4),
        ]

    def fine_tune(
        self, stage: str, config: str, data: str, metric: str, start: Path
    ) -> tuple[float, float]:
        """The last epoch's score, and the best."""
        flags = "--data.data_dir", self.data(data), "--model.pretrained_ckpt_path", start
        run = read_result(self.run("fit", stage, "-c", config, *flags, *self.shrunk(stage, start)))
        last = run.scores[metric]
        return 100 * last, 100 * max(last, *run.curves[metric][:, 1])

    def vote(self, which: str) -> float:
        flags = "--ckpt_path", self.checkpoint("modelnet40", which)
        folder = self.run("test", f"voting_{which}", *flags, "--model.votes", self.size.votes)
        return 100 * read_result(folder).scores["test_acc"]

    def few_shot(self, way: int, shot: int, start: Path) -> Row:
        file = self.options.output / "fewshot" / f"{way}way_{shot}shot.json"
        if not file.exists() or len(json.loads(file.read_text())["folds"]) < self.size.folds:
            setting = "--way", way, "--shot", shot, "--folds", self.size.folds, "--json", file
            where = "--trainer.default_root_dir", self.options.output
            shrunk = self.shrunk("fewshot", start)
            point2vec("fewshot", start, self.data("fewshot"), *setting, *where, *shrunk)
        summary = json.loads(file.read_text())["summary"]
        paper_mean, paper_std = PAPERS_FEW_SHOT[way, shot]
        return Row(
            f"Few-shot, {way}-way {shot}-shot",
            "accuracy",
            last_epoch=100 * summary["last"]["mean"],
            best_on_test=100 * summary["best_on_test"]["mean"],
            paper=paper_mean,
            last_epoch_std=100 * summary["last"]["std"],
            best_on_test_std=100 * summary["best_on_test"]["std"],
            paper_std=paper_std,
        )

    def rows(self, start: Path) -> list[Row]:
        scores = self.fine_tune("modelnet40", "finetune_modelnet40", "modelnet40", "val_acc", start)
        rows = [Row("ModelNet40", "accuracy", *scores, 94.65)]
        votes = self.vote("last"), self.vote("best")
        rows.append(Row("ModelNet40, with voting", "accuracy", *votes, 94.77))
        name = "scanobjectnn"
        scores = self.fine_tune(name, "finetune_scanobjectnn", name, "val_acc", start)
        rows.append(Row("ScanObjectNN, PB-T50-RS", "accuracy", *scores, 87.47))
        rows += [self.few_shot(way, shot, start) for way, shot in product((5, 10), (10, 20))]
        metric = "val_category_miou"
        scores = self.fine_tune("parts", "segment_shapenetpart", "shapenetpart", metric, start)
        return [*rows, Row("ShapeNetPart", "category mIoU", *scores, 84.59)]


def require_same_options(options: argparse.Namespace, start: Path | None) -> None:
    """Or the table would mix the stages of two experiments."""
    current: dict[str, Any] = {"size": options.size, "data": str(options.data.resolve())}
    current["pretrained"] = None if start is None else file_digest(start)
    file = options.output / "options.json"
    if file.exists() and any(options.output.glob("*/*")):
        saved = json.loads(file.read_text())
        changed = [f"--{name}" for name in current if saved.get(name) != current[name]]
        require(
            not changed,
            f"{options.output}: was begun with another {' and '.join(changed)}. "
            "Choose another --output.",
        )
    write_json(file, current)


def require_same_data(experiment: Experiment, names: list[str]) -> None:
    """Or the table would give an earlier copy's scores as those of the data that is there now."""
    output = experiment.options.output
    file = output / "data.json"
    saved = json.loads(file.read_text()) if file.exists() else {}
    current = {name: folder_digest(experiment.data(name)) for name in names}
    changed = []
    stale = []
    for name in names:
        stages = [stage for stage in stages_that_need(name) if any((output / stage).glob("*"))]
        if stages and saved.get(name) != current[name]:
            changed.append(str(experiment.data(name)))
            stale += stages
    require(
        not stale,
        f"{', '.join(changed)}: is not the data that {output} was begun with. Delete the folders "
        f"{', '.join(dict.fromkeys(stale))} in it, and those stages run again. "
        "Or choose another --output.",
    )
    write_json(file, current)


def stages_that_need(name: str) -> list[str]:
    if name in FINE_TUNING_STAGES:
        return FINE_TUNING_STAGES[name]
    return ["pretrain", *chain.from_iterable(FINE_TUNING_STAGES.values())]


def folder_digest(root: Path) -> str:
    """Of its files' names and contents. Hidden files, which file managers add, do not count."""
    files = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    digest = hashlib.sha256()
    for file in progress(sorted(files), f"Checking {root.name}"):
        digest.update(os.fsencode(file.relative_to(root)))
        digest.update(file_digest(file).encode())
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def caveats(experiment: Experiment, names: list[str]) -> list[str]:
    """Each way in which this is not the paper's experiment."""
    options = experiment.options
    notes = []
    if options.size != "paper":
        notes.append(f"Not the paper's size: these are short runs (--size {options.size}).")
    for name in names:
        with contextlib.redirect_stdout(io.StringIO()):
            differences = DOWNLOADS[name].differences(check(experiment.data(name)))
        if differences:
            notes.append(f"Not the paper's data: {DOWNLOADS[name].target} has {differences}.")
    if options.pretrained:
        notes.append(f"The encoder was not pretrained here, but is {options.pretrained}.")
    return notes


def markdown(rows: list[Row], notes: list[str]) -> str:
    def as_text(mean: float, std: float | None) -> str:
        return f"{mean:.2f}" if std is None else f"{mean:.1f} ± {std:.1f}"

    cells = [("Benchmark", "Metric (%)", "Last epoch", "Best on test", "Paper (best on test)")]
    for row in rows:
        last = as_text(row.last_epoch, row.last_epoch_std)
        best = as_text(row.best_on_test, row.best_on_test_std)
        paper = as_text(row.paper, row.paper_std)
        cells.append((row.benchmark, row.metric, last, best, paper))
    method = (
        "The best epoch is chosen on the test set, as in the paper, and so flatters a model. "
        "Our voting is one round; the paper's is the best of 300."
    )
    paragraphs = [f"**{note}**" for note in notes]
    paragraphs += [as_markdown(cells), method]
    return "\n\n".join(paragraphs) + "\n"


def main(options: argparse.Namespace) -> None:
    experiment = Experiment(options)
    start = locate(options.pretrained) if options.pretrained else None
    if start is not None:
        read_model_file(start).manifest.require_objects("The paper's table")
    require_same_options(options, start)

    names = list(FINE_TUNING_STAGES)
    if start is None:
        names.insert(0, "shapenet55")
    origin = ["--from", options.origin] if options.origin else []
    terms = ["--accept_terms"] if options.accept_terms else []
    point2vec("download", *names, "--to", options.data, *origin, *terms)
    require_same_data(experiment, names)
    notes = caveats(experiment, names)
    rows = experiment.rows(start or experiment.pretrain())

    table = {"size": options.size, "caveats": notes, "rows": [asdict(row) for row in rows]}
    write_json(options.output / "table.json", table)
    write_text(options.output / "table.md", markdown(rows, notes))
    print(f"\n{markdown(rows, notes)}\nWrote table.md and table.json to {options.output}")


if __name__ == "__main__":
    chosen = parse_options()
    try:
        with FileLock(chosen.output / "lock", timeout=0):
            main(chosen)
    except Timeout:
        sys.exit(f"error: {chosen.output} is in use by another scripts/paper.sh.")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
