"""The manual's links and names lead somewhere. test_manual_commands.py runs its examples."""

import doctest
import importlib
import re
from operator import attrgetter

import pytest

from point2vec import Pretrain, ops
from point2vec.train import schedule
from tests.support.manual import PAGES
from tests.support.runs import REPOSITORY


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


@pytest.mark.parametrize(
    "page", [*PAGES, REPOSITORY / "data/README.md"], ids=lambda p: str(p.relative_to(REPOSITORY))
)
def test_links(page):
    assert [target for target, _ in links(page) if not target.exists()] == []
    assert [(to.name, at) for to, at in links(page) if at and anchors(to).count(at) != 1] == []


def test_the_readme_links_every_page():
    readme = REPOSITORY / "README.md"
    linked = {target for target, _ in links(readme)}
    assert [page.name for page in PAGES if page.resolve() not in linked | {readme.resolve()}] == []


def test_the_files_that_are_named_exist():
    text = "".join(page.read_text() for page in PAGES)
    named = re.findall(r"\b(?:scripts|tests|examples)/[\w/]+\.\w+", text)
    assert named
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


def test_the_architecture_names_what_is_there():
    package, page = REPOSITORY / "point2vec", prose(REPOSITORY / "docs/development.md")
    files = re.findall(r"`(?!tests/|scripts/)([\w/]+\.py)`", page)
    assert files
    assert [file for file in files if not (package / file).exists()] == []

    sources = [*package.rglob("*.py"), REPOSITORY / "tests/ops/contract.py"]
    sources.append(REPOSITORY / "tests/formats/forms.py")
    words = set(re.findall(r"\w+", " ".join(source.read_text() for source in sources)))
    names = re.findall(r"`([\w.]+)[`(]", page.partition("## The layers")[0])
    assert [name for name in names if not words.issuperset(name.split("."))] == []


def test_the_method_page_leads_to_its_settings_and_code():
    page = prose(REPOSITORY / "docs/method.md")
    places = re.findall(r"`([\w.]+)` in \[?`([\w/]+)\.py`", page)
    assert len(places) >= 9
    for name, file in places:
        module = importlib.import_module("point2vec." + file.replace("/", "."))
        assert callable(attrgetter(name)(module))

    key_cells = re.findall(r"^\|[^|]+\| (`[^|]+) \|.*\.py", page, re.MULTILINE)
    keys = re.findall(r"`([\w.]+)`", " ".join(key_cells))
    assert len(keys) >= 9
    config = Pretrain.from_config("demo").config
    for key in keys:
        attrgetter(key)(config)  # raises if the key is unknown


@pytest.mark.parametrize("module", [ops, schedule])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert failed == 0 < attempted
