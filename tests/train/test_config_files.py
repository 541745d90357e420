from pathlib import Path

import pytest
import yaml

from point2vec.train.config_files import read_config
from point2vec.utils.errors import Point2VecWarning, UserError

CLEAN = """task: classify
data:
  data_dir: Küche und Straße/größere Möbel
  probes:
    - a: b
model:
  encoder:
    dim: 8
"""
DOUBLING = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
MERGING = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(25)
)


def read(folder, contents):
    path = folder / "config.yaml"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_config(path)


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r"),
    ],
    ids=["bom", "utf-16", "cr"],
)
def test_a_config_as_people_save_it(tmp_path, contents):
    assert read(tmp_path, contents) == yaml.safe_load(CLEAN)


def test_the_shipped_configs_read_as_plain_yaml():
    paths = list((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    assert paths
    for path in paths:
        assert read_config(path) == yaml.safe_load(path.read_text())


def test_aliases_merges_and_dotted_keys_that_do_not_clash(tmp_path):
    text = "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nb.z: [{k: 1}, {k: 2}]\nc: no\xa0break"
    assert read(tmp_path, text) == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("data: {a: 1}\nmodel: {}\ndata: {b: 2}", "data is given twice, at lines 1 and 3"),
        ("data:\n  scale: 1\n  scale: 2", "data.scale is given twice, at lines 2 and 3"),
        ("data.scale: 1\ndata:\n  scale: 2", "data.scale is given twice, at lines 1 and 3"),
        ("a.b: {c: 1}\na: {b.c: 2}", "a.b.c is given twice"),
        ("callbacks: [{class_path: a, class_path: b}]", "callbacks.class_path is given twice"),
        ("model: &m {encoder: *m}", "alias .* of itself"),
        (DOUBLING, "over 20,000 values"),
        (MERGING, "over 20,000 values|over 32 levels"),
        ("a: " + "[" * 50_000, "over 32 levels"),
        ("- " * 50_000, "over 32 levels"),
        ("#" * 300_000, "over 256 KB"),
        ("data:\n  a: 1\n\tb: 2", r"at line 3: .*character '\\t'"),
        ("data:\n\xa0\xa0a: 1", "line 2 has a no-break space"),
        ("task:\xa0classify", "line 1 has a no-break space"),
        ("```yaml\ntask: classify\n```", "at line 1: .*character '`'"),
        ("a: 1\ndata: {", "not readable YAML at line 2"),
        ("a: 1\n---\nb: 2", "another document"),
        ("a: 2024-13-01", "month must be"),
        ("a: !!python/name:os.getcwd", "not readable YAML at line 1"),
        ("[a]: 1", "line 1 is no name"),
        ("task:classify", "must be a YAML mapping"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, contents, cause):
    with pytest.raises(UserError, match=f"config.yaml: .*({cause})"):
        read(tmp_path, contents)


def test_an_empty_config_warns(tmp_path):
    with pytest.warns(Point2VecWarning, match="no settings"):
        assert read(tmp_path, "# nothing yet\n") == {}
