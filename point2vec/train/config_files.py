"""A YAML config, by its path or by the name under which it ships."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from point2vec.formats import read_text
from point2vec.train.config_keys import dotted_settings
from point2vec.utils.errors import UserError, did_you_mean, require, warn
from point2vec.utils.files import write_text
from point2vec.utils.settings import Flat

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000  # keys and values, with an alias counted as all that it stands for
MAX_DEPTH = 32
_TOKENS_A_VALUE = 3  # with the marks around it
_TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep."
_TOO_MANY = f"holds over {MAX_VALUES:,} values once its aliases (*name) are written out."
_NO_BREAK_SPACE = re.compile(r"^[ -]*([\w.]+: *)?\xa0", re.MULTILINE)  # before a key or a value
_MERGE = "tag:yaml.org,2002:merge"  # the key `<<`, whose settings may be overridden


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs"
    if not folder.is_dir():  # in a clone
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_named_config(name: str) -> Flat:
    """Its settings, by their dotted keys."""
    path = Path(name).expanduser()
    if not path.is_file():
        path = _shipped_config(name)
    config = read_config(path)
    try:
        return dotted_settings(config)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def is_shipped(name: str) -> bool:
    """Of a config that has been read."""
    path = Path(name).expanduser()
    shipped = [file.resolve() for file in shipped_configs().values()]
    return not path.is_file() or path.resolve() in shipped


def _shipped_config(name: str) -> Path:
    shipped = shipped_configs()
    as_in_a_clone = re.fullmatch(r"configs/(.*)\.yaml", name)
    short_name = as_in_a_clone[1] if as_in_a_clone else name
    require(
        short_name in shipped,
        f"{name}: no such config.{did_you_mean(short_name, shipped)} "
        f"These ship with point2vec: {', '.join(shipped)}.",
    )
    return shipped[short_name]


def read_config(path: Path, loader_class: "type[ConfigLoader] | None" = None) -> dict[str, Any]:
    """The file's nested mapping."""
    require(
        not path.is_file() or path.stat().st_size <= MAX_BYTES,
        f"{path}: is over {MAX_BYTES // 1024} KB, which is too large for a config.",
    )
    text = read_text(path)
    try:
        config = parse_config(text, loader_class)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    if not config:
        warn(f"{path}: holds no settings.")
    return config


def write_config(path: Path, config: dict[str, Any]) -> None:
    """In such a way that `read_config` gives any path back, whatever characters it holds."""
    text = yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)
    write_text(path, text)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if not value.isprintable():
            style = '"'  # only double quotes have escapes
        return super().represent_scalar(tag, value, style)


def parse_config(text: str, loader_class: "type[ConfigLoader] | None" = None) -> dict[str, Any]:
    """The tree of nodes is checked before it becomes values, where a repeated key is lost."""
    no_break_space = _NO_BREAK_SPACE.search(text)
    if no_break_space:
        line = text.count("\n", 0, no_break_space.start()) + 1
        raise UserError(
            f"line {line} has a no-break space, as text from a web page does. YAML takes it for a "
            "letter, so replace it with a plain space."
        )
    try:
        loader = (loader_class or ConfigLoader)(text)
        root = loader.get_single_node()
        if root is None:
            return {}
        for count, _ in enumerate(_expanded(root, ()), start=1):
            require(count <= MAX_VALUES, _TOO_MANY)
        _check_keys(root, "", {})
        config = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"is not readable YAML{place}: {cause}.") from error
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # `!!bool x` and such
        cause = re.split(r"[;\n]", str(error))[0]  # without advice for programmers
        raise UserError(f"is not readable YAML, as it holds a bad value: {cause}.") from error
    if config is None:
        return {}
    require(isinstance(config, dict), "a config must be a YAML mapping, of lines `key: value`.")
    return config


class ConfigLoader(yaml.SafeLoader):
    def fetch_more_tokens(self) -> None:
        # The scanner is slow, and its time grows with the square of the depth: check on the way.
        require(self.tokens_taken <= _TOKENS_A_VALUE * MAX_VALUES, _TOO_MANY)
        require(self.flow_level + len(self.indents) <= MAX_DEPTH, _TOO_DEEP)
        super().fetch_more_tokens()


def _expanded(node: yaml.Node, parents: tuple[yaml.Node, ...]) -> Iterator[yaml.Node]:
    """Every node, as often as aliases repeat it."""
    if node in parents:
        raise UserError(f"the value at line {_line(node)} holds an alias (*name) of itself.")
    require(len(parents) <= MAX_DEPTH, _TOO_DEEP)
    yield node
    parents = (*parents, node)
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _expanded(item, parents)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield from _expanded(key, parents)
            yield from _expanded(value, parents)


def _check_keys(node: yaml.Node, prefix: str, setting_lines: dict[str, int]) -> None:
    """`setting_lines` gathers each dotted name's line, since `a.b: 1` and `a: {b: 2}` clash too."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, prefix, {})
    if not isinstance(node, yaml.MappingNode):
        return
    key_lines: dict[str, int] = {}
    for key, value in node.value:
        line = _line(key)
        require(isinstance(key, yaml.ScalarNode), f"the key at line {line} is no name.")
        name = prefix + key.value
        _note_once(name, line, key_lines)
        if not isinstance(value, yaml.MappingNode):
            _note_once(name, line, setting_lines)
        if key.tag == _MERGE:
            _check_keys(value, prefix, {})
        else:
            _check_keys(value, f"{name}.", setting_lines)


def _note_once(name: str, line: int, lines: dict[str, int]) -> None:
    require(
        name not in lines,
        f"{name} is given twice, at lines {lines.get(name)} and {line}. "
        "Merge the two, or delete one.",
    )
    lines[name] = line


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
