"""A YAML config, as people type and paste it, by its path or by the name under which it ships."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from point2vec.formats import read_text
from point2vec.model.manifest import upgrade
from point2vec.utils.errors import UserError, did_you_mean, require, warn
from point2vec.utils.files import write_text
from point2vec.utils.settings import flatten

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000  # keys and values, with an alias counted as all that it stands for
MAX_DEPTH = 32
_TOKENS_A_VALUE = 3  # with the marks around it
_TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep."
_TOO_MANY = f"holds over {MAX_VALUES:,} values once its aliases (*name) are written out."
_CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
# What comes before a line's value: the indentation, a list's dash, and the key with its colon.
_LINE_START = re.compile(r"^[^\S\n]*(-[^\S\n]+)?([\w.]+[^\S\n]*:[^\S\n]*)?", re.MULTILINE)
_INDENTATION = re.compile(r"^[ \t]+(?=[^\s#])", re.MULTILINE)
_MERGE = "tag:yaml.org,2002:merge"  # the key `<<`, whose settings may be overridden


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_named_config(name: str) -> dict[str, Any]:
    """Its settings, by their dotted keys."""
    shipped, path = shipped_configs(), Path(name).expanduser()
    if not path.is_file():
        is_as_in_a_clone = name.startswith("configs/") and name.endswith(".yaml")
        short = name.removeprefix("configs/").removesuffix(".yaml") if is_as_in_a_clone else name
        require(
            short in shipped,
            f"{name}: no such config.{did_you_mean(short, shipped)} "
            f"These ship with point2vec: {', '.join(shipped)}.",
        )
        path = shipped[short]
    return upgrade(flatten(read_config(path)))


def read_config(path: Path) -> dict[str, Any]:
    """The file's nested mapping. A key that is given twice, in any spelling, is refused."""
    require(
        not path.is_file() or path.stat().st_size <= MAX_BYTES,
        f"{path}: is over {MAX_BYTES // 1024} KB, which is too large for a config.",
    )
    text = _CODE_FENCE.sub("", re.sub(r"\r\n?", "\n", read_text(path)))
    try:
        settings = _load(_with_plain_spaces(text))
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    if not settings:
        warn(f"{path}: holds no settings.")
    return settings


def write_config(path: Path, settings: dict[str, Any]) -> None:
    """In such a way that `read_config` gives any path back, whatever characters it holds."""
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": MAX_BYTES}
    write_text(path, yaml.dump(settings, Dumper=_Dumper, **options))


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Only double quotes have escapes.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def _with_plain_spaces(text: str) -> str:
    """YAML takes neither tabs nor a web page's no-break spaces as indentation or separators."""
    text = _LINE_START.sub(lambda start: re.sub(r"[^\S\t]", " ", start[0]), text)
    indents = list(_INDENTATION.finditer(text))
    tabbed = [indent for indent in indents if "\t" in indent[0]]
    if tabbed and any(" " in indent[0] for indent in indents):
        line = text.count("\n", 0, tabbed[0].start()) + 1
        raise UserError(
            f"line {line} is indented with a tab, but the file also indents with spaces, so its "
            "level is unclear. Indent with spaces only."
        )
    return _LINE_START.sub(lambda start: start[0].replace("\t", "  "), text)


def _load(text: str) -> dict[str, Any]:
    """Check the tree of nodes before it becomes values: by then a repeated key is lost."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return {}
        for count, _ in enumerate(_expanded(root, ()), 1):
            require(count <= MAX_VALUES, _TOO_MANY)
        _check_keys(root, "", {})
        settings = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, [error.context, error.problem]))
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"is not readable YAML{line}: {cause}.") from error
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # `!!bool x` and such
        cause = re.split(r"[;\n]", str(error))[0]  # without advice for programmers
        raise UserError(f"is not readable YAML, as it holds a bad value: {cause}.") from error
    require(
        isinstance(settings, dict | None), "a config must be a YAML mapping, of lines `key: value`."
    )
    return settings or {}


class _Loader(yaml.SafeLoader):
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
    if isinstance(node, yaml.CollectionNode):
        is_mapping = isinstance(node, yaml.MappingNode)
        for child in (part for pair in node.value for part in pair) if is_mapping else node.value:
            yield from _expanded(child, (*parents, node))


def _check_keys(node: yaml.Node, prefix: str, settings: dict[str, int]) -> None:
    """`settings` gathers each dotted name's line, since `a.b: 1` and `a: {b: 2}` clash too."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, prefix, {})
    elif isinstance(node, yaml.MappingNode):
        own_keys: dict[str, int] = {}
        for key, value in node.value:
            require(isinstance(key, yaml.ScalarNode), f"the key at line {_line(key)} is no name.")
            name = prefix + key.value
            is_group = isinstance(value, yaml.MappingNode)
            for seen in [own_keys] if is_group else [own_keys, settings]:
                require(
                    name not in seen,
                    f"{name} is given twice, at lines {seen.get(name)} and {_line(key)}. "
                    "Merge the two, or delete one.",
                )
                seen[name] = _line(key)
            if key.tag == _MERGE:
                _check_keys(value, prefix, {})
            else:
                _check_keys(value, f"{name}.", settings)


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
