"""The manual's Python examples run, and its links lead somewhere."""

import doctest
import importlib.util
import re
import shutil
import sys

import pytest

from point2vec import ops
from point2vec.train import schedule
from tests.support import folders
from tests.support.runs import REPOSITORY, fit

PAGES = [*REPOSITORY.glob("*.md"), *sorted(REPOSITORY.glob("docs/*.md"))]


def run_examples(page, folder, monkeypatch):
    """As a module with a file, since the command line reads a config's help from its source."""
    file = folder / "example.py"
    file.write_text("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    spec = importlib.util.spec_from_file_location("example", file)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "example", module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
@pytest.mark.slow
def test_python_examples(page, workdir, monkeypatch, segmenter):
    for suffix in ("ckpt", "onnx"):
        shutil.copy(
            REPOSITORY / f"tests/promises/format_1/classify.{suffix}", f"classifier.{suffix}"
        )
    shutil.copy(segmenter, "segmenter.ckpt")
    folders.write_cloud(workdir / "chair.xyz", folders.cloud(1, 0, 500))
    assert any(name[0] != "_" for name in vars(run_examples(page, workdir, monkeypatch)))


def test_the_example_plugins_train(tmp_path, monkeypatch):
    example = run_examples(REPOSITORY / "docs/extending.md", tmp_path, monkeypatch)
    flags = "--model.objective.name", f"{example.__name__}.Gist", "--model.objective.visible", 6
    flags += "--model.encoder.name", f"{example.__name__}.Small"
    flags += "--model.augment.name", f"{example.__name__}.Jitter"
    run = fit(tmp_path / "runs", "pretrain", *flags, "--model.optimizer.lr", 0.01)
    losses = run.column("train_loss")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("module", [ops, schedule])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert failed == 0 < attempted


def test_links():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
    assert {p.name for p in REPOSITORY.glob("docs/*.md")} <= {
        link.split("/")[-1] for p, link in links if p.name == "README.md"
    }
