"""The manual's examples run as they stand, but for their length and placeholders.

Commands that need the benchmarks, hours or several devices have their arguments checked.
"""

import importlib
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import point2vec
from point2vec.cli import COMMANDS
from point2vec.model.loading import shipped_models
from point2vec.plugins import View
from point2vec.train.settings import Settings
from tests.support import folders, scenes
from tests.support.manual import PAGES, run_commands, run_examples, script_of
from tests.support.runs import REPOSITORY, Run, cli, fit
from tests.support.settings import parsed

pytestmark = pytest.mark.slow

SHORT = ["--trainer.max_steps", 2, "--trainer.limit_val_batches", 1, "--data.global_batch_size", 4]
FEW_SHAPES = "generated:2"
TOO_LARGE_TO_RUN = {"download", "fewshot", "pretrain", "finetune_modelnet40", "--trainer.devices"}


def run(command, *flags):
    if command.startswith("scripts/"):
        with mock.patch.object(sys, "argv", [command, *flags]):
            runpy.run_path(str(REPOSITORY / command), run_name="__main__")
    elif TOO_LARGE_TO_RUN & {command, *flags}:
        check(command, *flags)
    elif command == "fit":
        demo = ["--data.data_dir", FEW_SHAPES, "--data.probes", "[]"] if "demo" in flags else []
        cli(command, *flags, *SHORT, *demo)
    else:
        cli(command, *flags)


def check(command, *flags):
    """Parse its arguments, which refuses any that are unknown or out of range."""
    if command == "scripts/benchmark.py":
        with mock.patch.object(sys, "argv", [command, *flags]):
            return runpy.run_path(str(REPOSITORY / command))["parse_options"]()
    if command.startswith("scripts/"):
        return run(command, *flags)
    if command in ("fit", "test"):
        return parsed(command, list(flags))
    parser = getattr(
        importlib.import_module(f"point2vec.cli.{COMMANDS[command][0]}"), f"{command}_parser"
    )()
    if command == "fewshot":
        return parsed(command, ["-c", "fewshot", *parser.parse_known_args(flags)[1]])
    return parser.parse_args(flags)


def write_objects(root, classes=folders.CLASSES, names=range(5)):
    for label, name in enumerate(classes):
        for seed in names:
            points = folders.cloud(label, seed, 200)
            halves = [[*point, point[1] > 0] for point in points]
            folders.write_cloud(Path(root, name, f"{seed}.xyz"), halves, fmt="%.4f %.4f %.4f %d")
    return root


def add_an_earlier_run(checkpoint):
    """It stands in for a run that is only checked, so that `runs` and `last` name something."""
    folder = Path("runs/20200101-000000-pretrain/checkpoints")
    folder.mkdir(parents=True)
    shutil.copy(checkpoint, folder / "last.ckpt")


@pytest.fixture
def objects(workdir):
    folders.write_cloud(workdir / "chair.xyz", folders.cloud(1, 0, 500))
    return write_objects("objects")


def test_no_page_is_left_out():
    shown = [page for page in PAGES if script_of(page) or "```python" in page.read_text()]
    names = [f"test_{page.stem.lower().replace('-', '_')}" for page in shown]
    assert [name for name in names if name not in globals()] == []


@pytest.mark.usefixtures("small_scans")
def test_readme(objects, pretrained, monkeypatch):
    add_an_earlier_run(pretrained)
    for seed, path in enumerate(["tiles/train/a.laz", "tiles/val/b.laz", "tile.laz"]):
        scenes.write(Path(path), scenes.scene(seed))
    run_commands("README.md", run)
    assert Path("adapted.laz").exists()
    assert run_examples("README.md", monkeypatch).vectors.shape == (1, 1920)
    assert point2vec.load("mine.safetensors").task == "pretrain"


def test_objects(objects):
    write_objects("urban_lidar", ["car", "tree"], range(100, 600, 100))
    shutil.copytree("objects/mug", "mugs")
    rows = [f"{path},{1 + n / 7}" for n, path in enumerate(Path("urban_lidar").glob("*/*"))]
    Path("sizes.csv").write_text("\n".join(["file,height", *rows]))
    shutil.copy("mugs/0.xyz", "mug.xyz")
    run_commands("docs/objects.md", run)
    assert Path("heights.csv").exists()
    assert len(Path("labels/mug.xyz.labels.txt").read_text().split()) == 200


@pytest.mark.usefixtures("small_scans")
def test_scenes(workdir):
    for _ in range(2):
        run_commands("docs/scenes.md", run, **{"py tiles": "py tiles --side 30"})
    assert "confidence" in point2vec.read_cloud("classified.laz").attributes
    assert Path("classes.png").stat().st_size > 10_000


def test_deliveries(workdir, tiles):
    shutil.copytree(tiles, "tiles")
    for _ in range(2):
        run_commands("docs/deliveries.md", run)
    assert Path("report.json").read_text().count("skipped") == 3


def test_data(objects, monkeypatch):
    shutil.copytree(objects, "scans")
    rows = [f"{path.relative_to(objects)},{path.parent.name}" for path in Path(objects).glob("*/*")]
    Path("labels.csv").write_text("\n".join(rows))
    run_commands("docs/data.md", run, FOLDER=objects)
    assert len(list(Path("runs").iterdir())) == 3
    assert run_examples("docs/data.md", monkeypatch).points.shape == (500, 3)


def test_training(workdir, pretrained):
    add_an_earlier_run(pretrained)
    run_commands("docs/training.md", run)
    configs = [path.read_text() for path in Path("runs").glob("*/config.yaml")]
    assert sorted("torch.optim.SGD" in config for config in configs) == [False, True]


def test_lightning(workdir):
    Path("examples").symlink_to(REPOSITORY / "examples")

    def shortened(command, *flags):
        if command == "fit":
            flags += "--trainer.max_steps", 2, "--data.probes", "[]"
            if not any("examples" in str(flag) for flag in flags):
                flags += "--data.data_dir", "generated:3"
            cli(command, *flags)
        else:
            with mock.patch.object(sys, "argv", [command, *flags]):
                runpy.run_path(command, run_name="__main__")

    run_commands("docs/lightning.md", shortened)
    assert len(list(Path("runs").glob("*/checkpoints/last.ckpt"))) == 4


def test_commands(objects, classifier, segmenter):
    shutil.copy("objects/chair/0.xyz", "query.xyz")
    shutil.copy(scenes.write(Path("tiles/a.laz"), scenes.scene()), "tile.laz")
    models = {"CKPT": classifier, "CLASSIFIER": classifier, "SEGMENTER": segmenter}
    paths = {"FOLDER": objects, "PATH": "objects/chair", "generated:8": objects}
    run_commands("docs/commands.md", run, **models, **paths, **{"in 0 1 2": "in 0 1"})
    assert Path("nearest.png").exists()
    assert point2vec.load("probed.safetensors").class_names == sorted(folders.CLASSES)
    assert Path("table.tex").read_text().count(r"\pm") >= 2


def test_python(objects, segmenter, monkeypatch):
    for suffix in ("ckpt", "onnx"):
        shutil.copy(
            REPOSITORY / f"tests/promises/format_1/classify.{suffix}", f"classifier.{suffix}"
        )
    shutil.copy(segmenter, "segmenter.ckpt")
    run_commands("docs/python.md", run)
    example = run_examples("docs/python.md", monkeypatch)  # which has assertions of its own
    assert example.patches.shape == (32, 64, 32)
    assert point2vec.load("saved/last.ckpt").task == "pretrain"


def test_extending(objects, monkeypatch):
    module = run_examples("docs/extending.md", monkeypatch, "my_module")
    run_commands("docs/extending.md", run, **{"generated:8": objects})
    assert "my_module.Gist" in (Run.only("runs").folder / "config.yaml").read_text()

    flags = "--model.objective.name", "my_module.Gist", "--model.objective.visible", 6
    flags += "--model.encoder.name", "my_module.Small", "--model.augment.name", "my_module.Jitter"
    trained = fit("all", "pretrain", *flags, "--model.optimizer.lr", 0.01)
    losses = trained.column("train_loss")
    assert losses[-1] < losses[0]
    assert len(trained.column("train_accuracy")) == len(losses)
    assert 0 <= trained.column("val_accuracy")[-1] <= 1

    encoder = module.Small(module.Small.Config(num_patches=8, patch_size=8, dim=16))
    points = torch.randn(2, 64, 3)
    patches = encoder.group(points)
    features = module.feature_of_each_patch(encoder, encoder.tokenize(patches), patches.centres)
    assert features.shape == (2, 8, 16)
    weightless = View(points, points, {"weight": torch.zeros(2)})
    assert module.Gist(module.GistConfig(), encoder)(encoder, [weightless]).loss == 0


@pytest.mark.usefixtures("small_scans")
def test_models(workdir):
    run_commands("docs/models.md", run)
    for name in shipped_models().keys() - {"point2vec-airborne-0.3"}:
        assert point2vec.load(f"{name}.safetensors").manifest == point2vec.load(name).manifest


def test_results(objects, classifier, monkeypatch):
    Path("examples").symlink_to(REPOSITORY / "examples")
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    names = {"MODELNET": objects, "VESSELS": objects, "CHECKPOINT": classifier, "FLAGS": ""}
    results = run_commands("docs/results.md", check, **names)
    tasks = {settings.task for settings in results if isinstance(settings, Settings)}
    assert tasks == {"pretrain", "classify", "segment", "segment_scenes"}


def test_from_the_original(workdir, classifier):
    names = {"PRE": "point2vec-small", "CHECKPOINT": classifier}
    results = run_commands("docs/from-the-original.md", check, **names)
    tasks = {settings.task for settings in results if isinstance(settings, Settings)}
    assert tasks == {"pretrain", "classify", "segment"}
