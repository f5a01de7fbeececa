"""Parses YAML 1.2 into plain values within limits, and writes YAML that 1.1 and 1.2 parse identically."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml as pyyaml
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.resolver import VersionedResolver

from benchmarks.config.settings import Entry
from datamodules.runtime.errors import UserError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
"""Levels of nesting. Each dot in a key adds one."""
MAX_ALIASED_VALUES = 10_000
"""Keys and values that aliases may add to a document. A string counts once more per 100 characters."""

_TAG_PREFIX = "tag:yaml.org,2002:"
_PLAIN_STYLE = (True, False)  # the `implicit` argument with which a resolver types an unquoted scalar


class SourceFloat(float):
    """A float such as ``1e-4``, which YAML 1.1 parses as a string.

    ``str`` returns the source text, so that a grid value or variant keeps its directory name.
    """

    source_text: str

    def __str__(self) -> str:
        return self.source_text


def load_yaml(path: Path, stored: bool = False) -> Any:
    """Parse the file at ``path`` with :func:`parse_yaml`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds the limit of {MAX_FILE_BYTES:,} bytes for a YAML file.")
    return parse_yaml(content, str(path), stored)


def load_entries(path: Path, stored: bool = False) -> list[Entry]:
    """Read the top-level entries of ``path``, with the first component of each key in lower case.

    ``stored`` is as for :func:`parse_yaml`.
    """
    document = load_yaml(path, stored)
    if not isinstance(document, dict | None):
        raise UserError(f"{path} must contain a mapping of 'option: value' entries.")
    return [
        (re.sub(r"^\w+", lambda match: match[0].lower(), key), value)
        for key, value in (document or {}).items()
    ]


def parse_yaml(text: str | bytes, source: str, stored: bool = False) -> Any:
    """Parse one document into dicts with string keys, lists, strings, numbers, booleans and None.

    Args:
        text: The document.
        source: The file or option that error messages name.
        stored: Whether the document is a run's ``config.yaml``. In format 1, PyYAML wrote strings such as
            ``1e-4`` and ``09`` without quotes, and they must remain strings.
    """
    parser = YAML(typ="safe", pure=True)
    parser.max_depth = MAX_DEPTH
    parser.composer.warn_double_anchors = False
    try:
        root = parser.compose(text)
        return None if root is None else _ValueBuilder(parser, stored).build_value(root, depth=1)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or error.context
        if isinstance(error, MaxDepthExceededError):
            problem = f"nesting exceeds the limit of {MAX_DEPTH} levels, or an alias contains itself"
        raise UserError(f"Malformed YAML in {source}{line}: {problem}.") from None
    except YAMLError:
        raise UserError(f"{source} is not UTF-8 text, or contains control characters.") from None
    except (AssertionError, ValueError, OverflowError) as error:  # a %YAML version or an escape out of range
        raise UserError(f"Malformed YAML in {source}: {error}.") from None


def dump_yaml(value: Any) -> str:
    """Serialize the plain ``value`` so that :func:`parse_yaml` and PyYAML both restore it."""
    return pyyaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=False)


@dataclass
class _ValueBuilder:
    """Converts a node graph to a tree of values, and enforces the limits while it expands aliases."""

    parser: YAML
    stored: bool
    visited_ids: set[int] = field(default_factory=set)
    aliased_count: int = 0

    def build_value(self, node: Node, depth: int) -> Any:
        if id(node) in self.visited_ids:
            self.aliased_count += 1 + (len(node.value) // 100 if isinstance(node, ScalarNode) else 0)
            if self.aliased_count > MAX_ALIASED_VALUES:
                raise _make_error(node, f"aliases expand beyond the limit of {MAX_ALIASED_VALUES:,} values")
        self.visited_ids.add(id(node))
        if depth > MAX_DEPTH:
            raise MaxDepthExceededError(problem_mark=node.start_mark)

        tag = str(node.tag).removeprefix(_TAG_PREFIX)
        match node, tag:
            case MappingNode(), "map":
                return self._build_mapping(node, depth)
            case SequenceNode(), "seq":
                return [self.build_value(child, depth + 1) for child in node.value]
            case ScalarNode(), "str" | "timestamp" | "value" | "merge":  # YAML 1.2 has only the first
                return node.value
            case ScalarNode(), "null" | "bool" | "int" | "float":
                return self._build_scalar(node, tag)
        raise _make_error(node, f"the tag '{tag}' is not supported here")

    def _build_scalar(self, node: Node, tag: str) -> Any:
        if self.stored and _is_yaml11_string(node.value):
            return node.value
        try:
            value = self.parser.constructor.construct_object(node)
        except (ValueError, LookupError):
            raise _make_error(node, f"{node.value!r:.40} is not a valid {tag}") from None
        if tag == "int" and value.bit_length() > 64:
            raise _make_error(node, f"the integer {node.value:.40} exceeds 64 bits")
        if tag == "float" and _is_yaml11_string(node.value):
            value = SourceFloat(value)
            value.source_text = node.value
        return value

    def _build_mapping(self, node: Node, depth: int) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise _make_error(key_node, "a key must be a scalar")
            key = str(self.build_value(key_node, depth))
            if key in entries:
                raise _make_error(key_node, f"'{key}' is set twice")
            entries[key] = self.build_value(value_node, depth + 1 + key.count("."))

        bases = entries.pop("<<", [])
        inherited: dict[str, Any] = {}
        for base in reversed(bases if isinstance(bases, list) else [bases]):
            if not isinstance(base, dict):
                raise _make_error(node, "the merge key '<<' requires a mapping or a list of mappings")
            inherited |= base
        return inherited | entries


class _Dumper(pyyaml.SafeDumper):
    """Writes no aliases, and also quotes the strings that only YAML 1.2 parses as another type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> pyyaml.ScalarNode:
        is_string = VersionedResolver((1, 2)).resolve(ScalarNode, data, _PLAIN_STYLE) == f"{_TAG_PREFIX}str"
        return self.represent_scalar(f"{_TAG_PREFIX}str", data, style=None if is_string else "'")


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(SourceFloat, _Dumper.represent_float)


def _is_yaml11_string(text: str) -> bool:
    return pyyaml.resolver.Resolver().resolve(pyyaml.ScalarNode, text, _PLAIN_STYLE) == f"{_TAG_PREFIX}str"


def _make_error(node: Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
