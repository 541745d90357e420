"""The manual's Python examples run, and its links lead somewhere."""

import doctest
import re
import shutil
import sys
import types

import pytest

from point2vec.objectives import OBJECTIVES
from point2vec.ops import functional
from point2vec.training import schedule
from tests.support import folders
from tests.support.runs import REPOSITORY, fit

PAGES = [*REPOSITORY.glob("*.md"), *sorted(REPOSITORY.glob("docs/*.md"))]


def run_examples(page, monkeypatch):
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, vars(module))
    return module


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_python_examples(page, workdir, monkeypatch, segmenter):
    for suffix in ("ckpt", "onnx"):
        shutil.copy(
            REPOSITORY / f"tests/promises/format_1/classify.{suffix}", f"classifier.{suffix}"
        )
    shutil.copy(segmenter, "segmenter.ckpt")
    folders.write_cloud(workdir / "chair.xyz", folders.cloud(1, 0, 500))
    assert len(vars(run_examples(page, monkeypatch))) > len(vars(types.ModuleType("empty"))) + 1


def test_the_example_objective_trains(tmp_path, monkeypatch):
    example = run_examples(REPOSITORY / "docs/objectives.md", monkeypatch)
    monkeypatch.setitem(OBJECTIVES, "extent", example.Extent)
    flags = "--model.objective.name", "extent", "--model.objective.power", 1
    losses = fit(tmp_path, "pretrain", *flags, "--model.optimizer.lr", 0.01).column("train_loss")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("module", [functional, schedule])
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
