"""YAML as people type it, read as plain data with the line of every key."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from fusebench.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 100_000

Place = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"
_MERGE = _TAG + "merge"
_NUMBERS = (_TAG + "int", _TAG + "float")
_INDENT = re.compile("^[ \t\u00a0\u3000]+", re.MULTILINE)
_QUOTED_OR_COMMENT = re.compile(r""""[^"\n]*"|'[^'\n]*'|\s#.*""")
_SEPARATOR = re.compile(r",|^ *- |^ *[^\s:]+:\s", re.MULTILINE)


class TypedInt(int):
    """Remembers its spelling, for the fields that want text."""

    text: str


class TypedFloat(float):
    text: str


class _Constructor(SafeConstructor):
    """The safe loader, with JSON's types only, and with numbers that keep their spelling."""

    def construct_number(self, node: ScalarNode) -> Any:
        if re.search(r"__|_$", node.value):
            return node.value
        try:
            value = SafeConstructor.yaml_constructors[node.tag](self, node)
        except (ValueError, IndexError):
            return node.value
        number = TypedInt(value) if isinstance(value, int) else TypedFloat(value)
        number.text = node.value
        return number

    def flatten_mapping(self, node: MappingNode) -> None:
        # People write `<<` once for each anchor, where the loader wants one list of them.
        merges = [pair for pair in node.value if pair[0].tag == _MERGE]
        if merges[1:]:
            listed = [
                item for _, value in merges for item in (value.value if value.id == "sequence" else [value])
            ]
            own = [pair for pair in node.value if pair not in merges]
            node.value = [(merges[0][0], SequenceNode(_TAG + "seq", listed)), *own]
        super().flatten_mapping(node)

    def refuse(self, node: Node) -> None:
        raise _fault(f"the tag {str(node.tag).removeprefix(_TAG)} is not supported.", node)


_Constructor.yaml_constructors = {
    **{_TAG + kind: SafeConstructor.yaml_constructors[_TAG + kind] for kind in ("null", "map", "seq")},
    **{_TAG + kind: _Constructor.construct_scalar for kind in ("str", "timestamp", "value", "merge")},
    **dict.fromkeys(_NUMBERS, _Constructor.construct_number),
    _TAG + "bool": lambda _, node: node.value.lower() == "true",
    None: _Constructor.refuse,
}


@dataclass
class Parsed:
    origin: str
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)

    def line_of(self, place: Place) -> int | None:
        """Return the line of `place`, or of the nearest key above it."""
        return next(
            (self.lines[place[:n]] for n in range(len(place), 0, -1) if place[:n] in self.lines), None
        )


def parse_yaml(text: str, origin: str) -> Parsed:
    """Read YAML 1.2, so `1e-3` is a number and `no` is text. Duplicate keys are refused."""
    parsed = Parsed(origin)
    try:
        if root := _compose(text, origin):
            _survey(root, (), parsed, count(1))
            parsed.data = _Constructor(loader=YAML(typ="safe", pure=True)).construct_document(root)
    except ConstructorError as error:
        raise InputError(f"{origin}, line {error.problem_mark.line + 1}: {error.problem}") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Type ':' in place of the full-width '：'." if "：" in text else ""
        raise InputError(f"{origin}, line {line}: not valid YAML ({error.problem}).{hint}") from None
    except YAMLError as error:
        raise InputError(f"{origin}: not valid YAML ({str(error).splitlines()[0]}).") from None
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MAX_DEPTH} levels deep.") from None
    return parsed


def _compose(text: str, origin: str) -> Any:
    # The parser takes seconds to find out that a text is too deep or too long.
    if (
        max(accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", text)), default=0)
        > 4 * MAX_DEPTH
    ):
        raise RecursionError
    if len(_SEPARATOR.findall(_QUOTED_OR_COMMENT.sub("", text))) > MAX_VALUES:
        raise InputError(f"{origin}: more than {MAX_VALUES:,} values.")
    # Valid YAML is taken as it is, since a tab may be part of a value. Pasted spaces would parse wrongly.
    if not re.search("^ *[\u00a0\u3000]|[:-]\u00a0|\u00a0$", text, re.MULTILINE):
        with suppress(MarkedYAMLError):
            return YAML(typ="safe", pure=True).compose(text)
    return YAML(typ="safe", pure=True).compose(_with_plain_indents(text, origin))


def _with_plain_indents(text: str, origin: str) -> str:
    """Replace tabs, and the wide and no-break spaces that come with pasting, by plain spaces."""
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


def _survey(node: Node, place: Place, parsed: Parsed, seen: Iterator[int]) -> None:
    """Note each key's line, and refuse what the loader would misread, or expand without end."""
    if len(place) > MAX_DEPTH or next(seen) > MAX_VALUES:
        raise InputError(
            f"{parsed.origin}: more than {MAX_DEPTH} levels deep or {MAX_VALUES:,} values "
            "once its aliases are expanded."
        )
    if isinstance(node, ScalarNode):
        return
    is_mapping = isinstance(node, MappingNode)
    node.tag = _TAG + ("map" if is_mapping else "seq")
    keys: dict[str | int, int] = {}
    before = None
    for at, item in enumerate(node.value):
        key, value = item if is_mapping else (item, item)
        name, line = key.value if is_mapping else at, key.start_mark.line + 1
        if not isinstance(name, str | int):
            raise _fault("a key must be plain text.", key)
        if first := keys.get(name):
            raise _fault(f"'{name}' is already set on line {first}. Keep one.", key)
        if before and _is_one_number(before, key, value):
            raise _fault(f"the comma cuts {before.value},{key.value} in two. Write it without one.", key)
        if is_mapping and key.tag != _MERGE:
            keys[name] = line
            node.value[at] = ScalarNode(_TAG + "str", name, key.start_mark, key.end_mark), value
        parsed.lines[(*place, name)], before = line, value
        _survey(value, (*place, name), parsed, seen)


def _is_one_number(before: Node, key: Node, value: Node) -> bool:
    """Tell whether a comma has cut a number, as in `{n: 1,000}`. `[1,200]` may well be two numbers."""
    touching = key.start_mark.index == before.end_mark.index + 1 and before.tag in _NUMBERS
    rest = r"0\d\d" if key is value else r"\d[\d.eE+-]*"
    return bool(touching and re.fullmatch(rest, str(key.value)) and (key is value or value.value == ""))


def _fault(problem: str, node: Node) -> ConstructorError:
    return ConstructorError(problem=problem, problem_mark=node.start_mark)
