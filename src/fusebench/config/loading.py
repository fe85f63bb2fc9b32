"""From a preset's name or a file, with overrides, to a validated config."""

import copy
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fusebench.config.base import JobConfig, Model
from fusebench.config.yaml import Parsed, Place, parse_yaml
from fusebench.errors import InputError, suggest
from fusebench.files import read_text
from fusebench.jobs import JOBS

MAX_CONFIG_BYTES = 1 << 20

ModelT = TypeVar("ModelT", bound=Model)


def presets() -> dict[str, Path]:
    folder = Path(str(resources.files("fusebench.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(config: str | Path) -> Path:
    path = Path(config).expanduser()
    if path.is_file():
        return path.absolute()
    known = presets()
    if str(config) in known:
        return known[str(config)]
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    raise InputError(f"'{config}' is neither a file nor a preset. {suggest(str(config), [*known, *nearby])}")


def load_config(config: str | Path, overrides: Sequence[str] = (), *, check_files: bool = True) -> JobConfig:
    """Paths in the file start at its folder; paths in `overrides` (KEY=VALUE) at the working directory."""
    path = find_config(config)
    parsed = parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path))
    if not isinstance(parsed.data, dict):
        raise InputError(f"{path}: expected keys such as 'name:'. `fusebench init` writes an example.")
    parsed.data.setdefault("name", path.stem)
    return _build(parsed, overrides, path.parent, check_files)


def config_from_data(
    data: Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    origin: str = "config",
    check_files: bool = True,
) -> JobConfig:
    return _build(Parsed(origin, copy.deepcopy(dict(data))), overrides, Path.cwd(), check_files)


def validate(
    model: type[ModelT], data: object, *, origin: str = "config", check_files: bool = True
) -> ModelT:
    """Any config model from plain data, with its faults as one InputError."""
    return validate_parsed(model, Parsed(origin, data), Path.cwd(), check_files)


def check_files(config: ModelT) -> ModelT:
    """Refuse a config whose files are missing on this machine."""
    return validate(type(config), config.model_dump(mode="json"))


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {override}: expected KEY=VALUE, such as measure.budget_s=30.")
    # Only what looks like YAML is parsed as it, so that a prompt may hold ': ' or ' #'.
    structured = text.lstrip().startswith(("[", "{", '"', "'")) or re.fullmatch(r"\s*[\w.+~-]+\s*", text)
    return key.strip(), parse_yaml(text, f"--set {key}").data if structured and text != "-" else text


def set_value(data: Any, key: str, value: object) -> Place:
    """Set a dotted key. A list's item is chosen by its position or its `name`."""
    place: list[str | int] = []
    parts = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    for depth, part in enumerate(parts, 1):
        if not isinstance(data, dict | list):
            raise InputError(f"--set {key}: {'.'.join(map(str, place))} is a single value, with no keys.")
        at: Any = _position(data, part, key) if isinstance(data, list) else part
        place.append(at)
        if depth == len(parts):
            data[at] = value
        else:
            if isinstance(data, dict) and data.get(at) is None:
                data[at] = {}
            data = data[at]
    return tuple(place)


def _position(items: list[Any], part: str, key: str) -> int:
    names = {
        str(item["name"]): at for at, item in enumerate(items) if isinstance(item, dict) and "name" in item
    }
    positions = {str(at): at for at in range(len(items))} | names
    if part not in positions:
        raise InputError(f"--set {key}: the list has no item '{part}'. {suggest(part, positions)}")
    return positions[part]


def _build(parsed: Parsed, overrides: Sequence[str], base: Path, check_files: bool) -> JobConfig:
    overridden = []
    for key, value in map(parse_override, overrides):
        overridden.append(set_value(parsed.data, key, value))
    flow = parsed.data.get("flow", "benchmark")
    if not isinstance(flow, str) or flow not in JOBS:
        raise InputError(f"{parsed.origin}: flow: '{flow}' is not a flow. {suggest(str(flow), JOBS)}")
    model: type[JobConfig] = resolve_name(JOBS[flow].config)
    typed = {text for override in overrides for text in _texts(parse_override(override)[1])}
    return validate_parsed(model, parsed, base, check_files, overridden, typed)


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [
            text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)
        ]
    return [value, value.rpartition(":")[0]] if isinstance(value, str) else []


def validate_parsed(
    model: type[ModelT],
    parsed: Parsed,
    base: Path,
    check_files: bool,
    overridden: Sequence[Place] = (),
    typed: set[str] | None = None,
) -> ModelT:
    context = {"base": base, "check_files": check_files, "typed": typed or set()}
    try:
        return model.model_validate(parsed.data, context=context)
    except ValidationError as error:
        raise InputError(
            "\n".join(_describe(fault, parsed, overridden) for fault in error.errors())
        ) from None


def _describe(fault: ErrorDetails, parsed: Parsed, overridden: Sequence[Place]) -> str:
    place, message = explain_fault(fault)
    key = ".".join(map(str, place))
    if place and any(place[: len(changed)] == changed[: len(place)] for changed in overridden):
        return f"--set {key}: {message}"
    line = parsed.line_of(place)
    return f"{parsed.origin}{f', line {line}' if line else ''}: {f'{key}: ' if key else ''}{message}"


def explain_fault(fault: ErrorDetails) -> tuple[Place, str]:
    context = fault.get("ctx", {})
    place = (*fault["loc"], *context.get("place", ()))
    if fault["type"] == "literal_error":
        valid = re.findall("'([^']*)'", context["expected"])
        return place, f"'{fault['input']}' is not valid. {suggest(str(fault['input']), valid)}"
    if fault["type"] == "missing":
        return place, "this key is required."
    if fault["type"] in ("fusebench", "value_error"):
        return place, fault["msg"].removeprefix("Value error, ")
    message = "Input should be a mapping of keys" if fault["type"] == "model_type" else fault["msg"]
    return place, f"{message}, not {fault['input']!r:.60}."
