"""From a preset's name or a file, with overrides, to a validated config."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from fusebench.config.base import JobConfig, not_data
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.jobs import JOBS
from fusebench.config.presets import find_config
from fusebench.config.suite import SuiteConfig
from fusebench.config.validation import validate_parsed
from fusebench.config.yaml import Parsed, Place, parse_yaml
from fusebench.errors import InputError, suggest
from fusebench.files import plain, read_text, to_json

MAX_CONFIG_BYTES = 1 << 20
_Config = TypeVar("_Config", bound=JobConfig)
_KEYS_OF_A_SWEEP = SuiteConfig.model_fields.keys() - {"variants"}


def load_config(
    config: str | Path, overrides: Sequence[str] = (), *, check_files: bool = True, flow: str | None = None
) -> JobConfig:
    """Load a config. Its paths start at its folder, and those in `overrides` at the working directory.

    With `flow`, any benchmark's config is read as that of this job, whose model extends a benchmark's.
    """
    path = find_config(config)
    parsed = parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path))
    if not isinstance(parsed.data, dict):
        raise InputError(f"{path}: expected keys such as 'name:'. `fusebench init` writes an example.")
    parsed.data.setdefault("name", path.stem)
    if flow:
        own = str(parsed.data.get("flow", "benchmark"))
        if own not in JOBS or not issubclass(JOBS[own].config, BenchmarkConfig):
            raise InputError(f"{path}: {flow} needs a benchmark's config, and this has 'flow: {own}'.")
        parsed.data["flow"] = flow
    return _build(parsed, overrides, path.parent, check_files, sweeps=not flow)


def config_from_data(
    data: Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    origin: str = "config",
    check_files: bool = True,
) -> JobConfig:
    return _build(Parsed(origin, dict(data)), overrides, Path.cwd(), check_files)


def config_of_command(
    model: type[_Config], data: Mapping[str, Any], overrides: Sequence[str] | None = None
) -> _Config:
    """Build the config of a command that runs one kind of job. By default the job's name is the run's."""
    flow = model.model_fields["flow"].default
    config = config_from_data(
        {"flow": flow, "name": flow, **data}, overrides or (), origin=f"fusebench {flow}"
    )
    if not isinstance(config, model):
        raise InputError(f"--set flow: this command runs only the {flow} job.")
    return config


def override_of(key: str, value: object) -> str:
    """Write a Python value as `--set` takes it."""
    try:
        return f"{key}={to_json(value)}"
    except (TypeError, RecursionError):
        raise InputError(f"overrides: {key}: {not_data(value)}") from None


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
    # A benchmark's keys keep their meaning once its sweep has made it a suite.
    if isinstance(data, dict) and data.get("benchmark") and parts[0] not in _KEYS_OF_A_SWEEP:
        parts.insert(0, "benchmark")
    for depth, part in enumerate(parts, 1):
        if not isinstance(data, dict | list):
            raise InputError(f"--set {key}: {'.'.join(map(str, place))} is a single value, with no keys.")
        at: Any = _position(data, part, key) if isinstance(data, list) else part
        place.append(at)
        if depth == len(parts):
            data[at] = value
        else:
            below = data.get(at) if isinstance(data, dict) else data[at]
            # A copy, since a YAML alias may share it with another key.
            data[at] = {} if below is None and isinstance(data, dict) else copy.copy(below)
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


def _build(
    parsed: Parsed, overrides: Sequence[str], base: Path, check_files: bool, sweeps: bool = True
) -> JobConfig:
    overridden = []
    for key, value in map(parse_override, overrides):
        overridden.append(set_value(parsed.data, key, value))
    flow = parsed.data.get("flow", "benchmark")
    if not isinstance(flow, str) or flow not in JOBS:
        raise InputError(f"{parsed.origin}: flow: '{flow}' is not a flow. {suggest(str(flow), JOBS)}")
    typed = {text for override in overrides for text in _texts(parse_override(override)[1])}
    of_suite = {}
    if issubclass(JOBS[flow].config, BenchmarkConfig) and "sweep" in parsed.data:
        of_suite = {key: parsed.data.pop(key) for key in ("sweep", "changes") if key in parsed.data}
    _start_at_the_first_point(parsed.data.get("workload"), of_suite.get("sweep"))
    config = validate_parsed(JOBS[flow].config, parsed, base, check_files, overridden, typed)
    if not (of_suite.get("sweep") and sweeps and type(config) is BenchmarkConfig):
        return config
    data = {"name": config.name, "description": config.description, "benchmark": plain(config), **of_suite}
    if (limit_pct := config.measure.max_slowdown_pct) is not None:
        data.setdefault("changes", {"measure.max_slowdown_pct": limit_pct})
    return validate_parsed(SuiteConfig, replace(parsed, data=data), base, check_files, overridden, typed)


def _start_at_the_first_point(workload: object, sweep: object) -> None:
    """Give each swept parameter its first value, since the factory may not work without it."""
    if isinstance(workload, dict) and workload.get("factory") and isinstance(sweep, dict):
        first = {key: values[0] for key, values in sweep.items() if isinstance(values, list) and values}
        if isinstance(params := workload.get("params") or {}, dict):
            workload["params"] = first | params


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [
            text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)
        ]
    return [value, value.rpartition(":")[0]] if isinstance(value, str) else []
