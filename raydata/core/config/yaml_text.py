"""YAML as people write it, with the line of every key and the folder of every string."""

import re
import warnings
from typing import Any

import yaml

from raydata.core.errors import ConfigError
from raydata.core.io import storage
from raydata.core.io.inputs import guess_encoding, is_unicode

MAX_CONFIG_BYTES = 4 << 20
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 200_000

Lines = dict[tuple[str | int, ...], int]

# YAML 1.2's plain scalars. PyYAML's own would read `no` as false, `010` as 8 and `1e-3` as text.
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?\d)*)")
_FLOAT = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False, ".inf": float("inf")}


class Located(str):
    """A string from a config file. If it is a relative path, it starts at `folder`."""

    folder: str


def read_yaml(uri: str) -> tuple[Any, Lines]:
    file = storage.stat(uri)
    if file is None:
        raise ConfigError(f"{uri}: no such config file. Check the path.")
    if file.size > MAX_CONFIG_BYTES:
        raise ConfigError(
            f"{uri} has {file.size:,} bytes, and a config may have {MAX_CONFIG_BYTES:,}. "
            "Pass the YAML config here, and name the data in it."
        )
    data = storage.read_bytes(uri)
    encoding = guess_encoding(data) or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise ConfigError(f"{uri} is not text. Pass a YAML config.") from error
    if not is_unicode(encoding):
        warnings.warn(f"{uri} was read as {encoding}, a guess. Save it as UTF-8.", stacklevel=1)
    return parse_yaml(text, uri, storage.parent(uri))


def parse_yaml(text: str, origin: str, folder: str | None = None) -> tuple[Any, Lines]:
    builder = _ValueBuilder(origin, folder)
    try:
        _check_depth(text, builder)
        nodes = yaml.compose_all(text, yaml.BaseLoader)
        documents = [builder.build(node, ()) for node in nodes]
    except yaml.MarkedYAMLError as error:
        tabs = "'\\t'" in (error.problem or "")
        remedy = "Use spaces, not tabs." if tabs else "Check the indentation and the quotes."
        raise builder.error(error.problem_mark, f"{error.problem}. {remedy}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin} is not YAML: {error}") from error
    values = [document for document in documents if document is not None]
    if len(values) > 1:
        raise ConfigError(f"{origin} holds {len(values)} YAML documents. Keep one in a file.")
    return (values[0] if values else None), builder.lines


def _check_depth(text: str, builder: "_ValueBuilder") -> None:
    """Refuse deep nesting from the event stream, since composing it would exhaust the stack."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        builder.check_depth(depth, event.start_mark)


class _ValueBuilder:
    def __init__(self, origin: str, folder: str | None) -> None:
        self.origin = origin
        self.folder = folder
        self.lines: Lines = {}
        self._values = 0

    def error(self, mark: Any, message: str) -> ConfigError:
        return ConfigError(f"{self.origin}, line {mark.line + 1}: {message}")

    def check_depth(self, depth: int, mark: Any) -> None:
        if depth > MAX_CONFIG_DEPTH:
            raise self.error(mark, f"nested more than {MAX_CONFIG_DEPTH} deep. Flatten it.")

    def build(self, node: yaml.Node, path: tuple[str | int, ...]) -> Any:
        self.check_depth(len(path), node.start_mark)
        self._values += 1
        if self._values > MAX_CONFIG_VALUES:
            raise self.error(
                node.start_mark,
                f"more than {MAX_CONFIG_VALUES:,} values. Move long lists to a file of their own.",
            )
        if "python/" in node.tag:
            raise self.error(node.start_mark, "Python tags are not read. Write plain values.")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node)

    def _mapping(self, node: yaml.MappingNode, path: tuple[str | int, ...]) -> dict[str, Any]:
        written: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            mark = key_node.start_mark
            if not isinstance(key, str):
                raise self.error(mark, "a key must be plain text.")
            if key in written:
                raise self.error(mark, f"{key!r} is given twice. Keep one.")
            value = self.build(value_node, (*path, key))
            if key != "<<":
                written[key] = value
                self.lines[*path, key] = mark.line + 1
                continue
            for defaults in value if isinstance(value, list) else [value]:
                if not isinstance(defaults, dict):
                    raise self.error(mark, "`<<` takes a mapping or a list of mappings.")
                merged = defaults | merged
        return merged | written

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        text = node.value
        if node.style is None:
            if text.lower() in _WORDS:
                return _WORDS[text.lower()]
            if len(text) < 100 and _INTEGER.fullmatch(text):
                return int(text)
            if _FLOAT.fullmatch(text):
                return float(text)
        if self.folder is None:
            return text
        located = Located(text)
        located.folder = self.folder
        return located
