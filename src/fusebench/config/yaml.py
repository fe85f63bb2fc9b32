"""YAML as people type it, read as plain data with the line of every key."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from fusebench.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 100_000

Place = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"
_INDENT = re.compile("^[ \t\u00a0\u3000]+", re.MULTILINE)


class TypedInt(int):
    """Remembers its spelling, for the fields that want text."""

    text: str


class TypedFloat(float):
    text: str


@dataclass
class Parsed:
    origin: str
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    _values: int = 0

    def line_of(self, place: Place) -> int | None:
        """The line of `place`, or of the nearest key above it."""
        return next(
            (self.lines[place[:n]] for n in range(len(place), 0, -1) if place[:n] in self.lines), None
        )


def parse_yaml(text: str, origin: str) -> Parsed:
    """YAML 1.2, so `1e-3` is a number and `no` is text. Duplicate keys are refused."""
    parsed = Parsed(origin)
    try:
        root = _compose(text, origin)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Type ':' in place of the full-width '：'." if "：" in text else ""
        raise InputError(f"{origin}, line {line}: not valid YAML ({error.problem}).{hint}") from None
    except YAMLError as error:
        raise InputError(f"{origin}: not valid YAML ({str(error).splitlines()[0]}).") from None
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MAX_DEPTH} levels deep.") from None
    parsed.data = None if root is None else _value(root, (), parsed)
    return parsed


def _compose(text: str, origin: str) -> Any:
    # The parser takes seconds to find this out.
    if (
        max(accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", text)), default=0)
        > 4 * MAX_DEPTH
    ):
        raise RecursionError
    # Valid YAML is taken as it is, since a tab may be part of a value. Pasted spaces would parse wrongly.
    if not re.search("^ *[\u00a0\u3000]|[:-]\u00a0|\u00a0$", text, re.MULTILINE):
        with suppress(MarkedYAMLError):
            return YAML(typ="safe", pure=True).compose(text)
    return YAML(typ="safe", pure=True).compose(_with_plain_indents(text, origin))


def _with_plain_indents(text: str, origin: str) -> str:
    """Tabs, and the wide and no-break spaces that come with pasting, as the spaces that YAML wants."""
    text = re.sub("(?<=[:-])[\t\u00a0]+", " ", text)
    text = re.sub("[ \t\u00a0]+$", "", text, flags=re.MULTILINE)
    indents = _INDENT.findall(re.sub(r"^\s*#.*", "", text, flags=re.MULTILINE))
    if any("\t" in indent for indent in indents) and any(indent[0] == " " for indent in indents):
        line = next(n for n, row in enumerate(text.split("\n"), 1) if re.match(" *\t", row))
        raise InputError(
            f"{origin}, line {line}: indented with a tab where other lines use spaces. Use spaces."
        )
    wide = str.maketrans({"\t": "  ", "\u00a0": " ", "\u3000": "  "})
    return _INDENT.sub(lambda indent: indent[0].translate(wide), text)


def _value(node: Node, place: Place, parsed: Parsed) -> Any:
    parsed._values += 1
    if len(place) > MAX_DEPTH or parsed._values > MAX_VALUES:
        raise InputError(
            f"{parsed.origin}: more than {MAX_DEPTH} levels deep or {MAX_VALUES:,} values "
            "once its aliases are expanded."
        )
    if isinstance(node, MappingNode):
        return _mapping(node, place, parsed)
    if isinstance(node, SequenceNode):
        parsed.lines.update({(*place, at): item.start_mark.line + 1 for at, item in enumerate(node.value)})
        return [_value(item, (*place, at), parsed) for at, item in enumerate(node.value)]
    return _scalar(node, parsed)


def _mapping(node: MappingNode, place: Place, parsed: Parsed) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key_node, value_node in node.value:
        key, line = key_node.value, key_node.start_mark.line + 1
        if not isinstance(key, str):
            raise InputError(f"{parsed.origin}, line {line}: a key must be plain text.")
        if key in own:
            first = parsed.lines[(*place, key)]
            raise InputError(
                f"{parsed.origin}, line {line}: '{key}' is already set on line {first}. Keep one."
            )
        parsed.lines[(*place, key)] = line
        value = _value(value_node, (*place, key), parsed)
        if key_node.tag != _TAG + "merge":
            own[key] = value
            continue
        for inherited in value if isinstance(value, list) else [value]:
            if not isinstance(inherited, dict):
                raise InputError(f"{parsed.origin}, line {line}: '<<' must refer to a mapping.")
            merged = inherited | merged
    return merged | own


def _scalar(node: Node, parsed: Parsed) -> Any:
    kind, text = str(node.tag).removeprefix(_TAG), node.value
    if kind == "null":
        return None
    if kind == "bool":
        return text.lower() == "true"
    if kind in ("int", "float"):
        try:
            base = 0 if re.match("[-+]?0[xob]", text) else 10
            number = TypedInt(text, base) if kind == "int" else TypedFloat(re.sub(r"\.(?=[iInN])", "", text))
        except ValueError:
            return text
        number.text = text
        return number
    if kind not in ("str", "timestamp", "value", "merge"):
        raise InputError(
            f"{parsed.origin}, line {node.start_mark.line + 1}: the tag {kind} is not supported."
        )
    return text
