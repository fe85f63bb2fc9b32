"""A config as a flat form, and back.

Prefect merges a run's parameters over its deployment's at the top level only. So each setting is a
parameter of its own, named as `--set` names it, and overriding one cannot disturb another.
"""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fusebench.config.base import JobConfig, Model
from fusebench.config.jobs import JOBS
from fusebench.config.kind import kind_of
from fusebench.config.loading import config_from_data, set_value
from fusebench.config.presets import presets_folder, with_folder_replaced
from fusebench.config.workload import merged
from fusebench.errors import InputError
from fusebench.files import plain
from fusebench.secrets import storable_config

Schema = dict[str, Any]

# The key of the schema that holds the deployed config. There, no override or edit in the UI can replace it.
DEPLOYED = "x-fusebench-config"
# And the key that holds a copy of each schedule's parameters, by its slug.
SCHEDULED = "x-fusebench-schedules"
# And the key that holds each field that a config needs and the deployment leaves empty, with its empty value.
BLANKS = "x-fusebench-blanks"
SET_FIELD: Schema = {
    "type": "array",
    "items": {"type": "string"},
    "title": "Other changes (set)",
    "description": "KEY=VALUE, as for `fusebench run --set`. These are applied last.",
}
_FLOW_FIELD: Schema = {
    "type": "string",
    "enum": ["benchmark", "tune"],
    "default": "benchmark",
    "description": "benchmark compares the variants. tune searches for a recipe, with tune.* under 'set'.",
}
# Stands for the folder of the presets' own files, which differs from worker to worker.
_PRESETS = "{presets}"
_KIND, _PARAMS = "workload.kind", "workload.params"
# What people change most comes first, in this order.
_FIRST = (
    "flow",
    "device",
    _KIND,
    "workload.model",
    f"{_PARAMS}.steps",
    f"{_PARAMS}.dtype",
    "measure.budget_s",
    "variants",
)
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object", list: "array"}
_EMPTY: tuple[object, ...] = (None, "", [], {})
_UNITS = {"s": "in seconds", "pct": "in percent", "mb": "in MB", "us": "in µs"}


@dataclass(frozen=True)
class Form:
    schema: Schema
    values: dict[str, Any]
    """A setting that has no value is left out, or empty if it is required."""


def form_of(data: Mapping[str, Any]) -> Form:
    """Build the form of a config's data, which may still lack required keys."""
    flow = data.get("flow", "benchmark")
    schema = _schema(JOBS[flow].config)
    del schema["properties"]["flow"]
    if flow == "benchmark":
        schema["properties"]["flow"] = _FLOW_FIELD
    fields = sorted(_fields(schema, data, ""), key=lambda field: _rank(field[0]))
    properties = {key: field | {"title": _title(key)} for key, field, *_ in fields} | {"set": SET_FIELD}
    # Prefect refuses a run without a required field, even if `set` gives its value. An empty one passes.
    blanks = {key: _blank(field) for key, field, value, needed in fields if needed and value is None}
    properties |= {key: _allowing_empty(properties[key]) for key in blanks}
    return Form(
        {
            "type": "object",
            "title": "Parameters",
            DEPLOYED: dict(data),
            BLANKS: blanks,
            # Also those with a value: Prefect cannot tell an emptied field from one that was not sent.
            "required": [key for key, _, value, needed in fields if needed or value not in _EMPTY],
            "properties": {
                key: field | {"position": at} for at, (key, field) in enumerate(properties.items())
            },
        },
        blanks | {key: _without_nulls(value, field) for key, field, value, _ in fields if value is not None},
    )


def _blank(field: Schema) -> object:
    kind = field.get("anyOf", [field])[0].get("type")
    return [] if kind == "array" else {} if kind == "object" else ""


def _allowing_empty(field: Schema) -> Schema:
    if "anyOf" in field:
        return field | {"anyOf": list(map(_allowing_empty, field["anyOf"]))}
    return {
        word: rule for word, rule in field.items() if word not in ("minLength", "minItems", "minProperties")
    }


def submitted_config(
    deployed: Mapping[str, Any],
    values: Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    check_files: bool = True,
) -> JobConfig:
    """Apply to `deployed` those of a form's values that differ from what the form first showed."""
    shown = form_of(deployed).values
    changes = {key: pasted(value, key) for key, value in values.items() if value != shown.get(key)}
    if _KIND not in shown:
        return _changed(deployed, shown, changes, overrides, check_files)
    # A blank form shows a workload that consists of defaults.
    workload = deployed.get("workload", {})
    if _KIND not in changes:
        return _changed({**deployed, "workload": workload}, shown, changes, overrides, check_files)
    # What the form still shows goes on to the new kind, as far as that has a use for it.
    fields = form_of({**deployed, "workload": {"kind": changes[_KIND]}}).schema["properties"]
    changes = {key: shown[key] for key in fields if key in shown and key.startswith(_PARAMS)} | changes
    workload = workload | {"params": {}}
    with suppress(InputError):
        bare = workload | {"model": None, "factory": None}
        return _changed({**deployed, "workload": bare}, shown, changes, overrides, check_files)
    return _changed({**deployed, "workload": workload}, shown, changes, overrides, check_files)


def _changed(
    deployed: Mapping[str, Any],
    shown: Mapping[str, Any],
    changes: Mapping[str, Any],
    overrides: Sequence[str],
    check_files: bool,
) -> JobConfig:
    data = copy.deepcopy(dict(deployed))
    for key, value in changes.items():
        if key not in shown and value in ("", [], {}):
            continue
        current = _value_at(data, key)
        is_section = key not in shown and isinstance(value, dict) and isinstance(current, dict)
        set_value(data, key, merged(current, value) if is_section else value)
    data, overrides = with_folder_replaced([data, [*overrides]], _PRESETS, str(presets_folder()))
    return config_from_data(data, overrides, origin="parameters", check_files=check_files)


def pasted(value: Any, key: str = "") -> Any:
    """Drop the line end, or the spaces, that were pasted with a value. A prompt keeps its spaces."""
    if isinstance(value, list):
        return [item.strip("\r\n") if isinstance(item, str) else item for item in value]
    if not isinstance(value, str):
        return value
    is_free_text = key.startswith((_PARAMS, "workload.env")) and not os.path.lexists(value.strip())
    return value.strip("\r\n") if is_free_text else value.strip()


def unused_fields(values: Mapping[str, Any], config: JobConfig) -> list[str]:
    """Name the workload's fields that a form showed, and that the submitted kind had no use for."""
    used = form_of(plain(config)).values
    sections = {key.rpartition(".")[0] for key in used}
    return [key for key in values if key.startswith("workload.") and key not in {*used, *sections}]


def portable(config: object) -> dict[str, Any]:
    """Return a config as the server may keep it: with no secret, and no path of this installation."""
    data: dict[str, Any] = with_folder_replaced(storable_config(config), str(presets_folder()), _PRESETS)
    return data


def _value_at(data: Any, key: str) -> Any:
    for part in key.split("."):
        data = data.get(part) if isinstance(data, dict) else None
    return data


def _fields(schema: Schema, data: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Schema, Any, bool]]:
    """Yield each field's key, schema and value, and whether a config needs it."""
    for name, field in schema["properties"].items():
        key, value = prefix + name, data.get(name, field.get("default"))
        field = {word: rule for word, rule in field.items() if word != "default"}
        kind = key == _PARAMS and data.get("kind", schema["properties"]["kind"]["default"])
        if params := kind_of(kind, data.get("factory")).params:
            field = _schema(params)
        elif "properties" not in field and isinstance(value, dict) and value and _has_plain_keys(value):
            field = {"properties": {name: _guessed(item, field) for name, item in value.items()}}
        if "properties" not in field:
            yield key, field, value, name in schema.get("required", ()) and not prefix.startswith(_PARAMS)
        elif value is not None or "default" not in schema["properties"][name]:
            yield from _fields(field, value or {}, f"{key}.")


def _has_plain_keys(mapping: Mapping[str, Any]) -> bool:
    return all(re.fullmatch(r"[\w-]+", key) for key in mapping)


def _guessed(value: object, parent: Schema) -> Schema:
    """Make up the field for one entry of a free mapping, such as a factory's parameters."""
    kind = _JSON_TYPES.get(type(value), "string")
    return {"type": kind, "description": parent.get("description", "")}


def _schema(model: type[Model]) -> Schema:
    schema = model.model_json_schema()
    shallow: Schema = _shallow(schema, schema.pop("$defs", {}))
    return shallow


def _shallow(node: Any, definitions: Schema) -> Any:
    """Inline references, and turn "X or null" into X: the UI draws each union as a row of tabs."""
    if isinstance(node, list):
        return [_shallow(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    node = dict(node)
    choices = [choice for choice in node.pop("anyOf", []) if choice.get("type") != "null"]
    if choices:
        node = (choices[0] if len(choices) == 1 else {"anyOf": choices}) | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    if isinstance(node.get("items"), dict):
        node["items"] = _without_null_defaults(_shallow(node["items"], definitions))
    return {word: _shallow(rule, definitions) for word, rule in node.items()}


def _without_null_defaults(node: Any) -> Any:
    """The UI would submit a null default, and an empty object for a section that is not set."""
    if isinstance(node, list):
        return [_without_null_defaults(item) for item in node]
    if not isinstance(node, dict):
        return node
    left_out = ("default", "properties", "required", "additionalProperties")
    is_unset = node.get("default", ...) is None
    return {
        word: _without_null_defaults(rule)
        for word, rule in node.items()
        if not (is_unset and word in left_out)
    }


def _without_nulls(value: Any, field: Schema) -> Any:
    field = next((choice for choice in field.get("anyOf", ()) if "properties" in choice), field)
    if isinstance(value, list):
        return [_without_nulls(item, field.get("items", {})) for item in value]
    if isinstance(value, dict) and "properties" in field:
        return {
            name: _without_nulls(item, field["properties"].get(name, {}))
            for name, item in value.items()
            if item is not None
        }
    return value


def _rank(key: str) -> int:
    if key in _FIRST:
        return _FIRST.index(key)
    if key in ("name", "description"):
        return len(_FIRST) + 2
    return len(_FIRST) + (not key.startswith(_PARAMS))


def _title(key: str) -> str:
    *words, last = key.rpartition(".")[2].split("_")
    label = " ".join([*words, _UNITS.get(last, last) if words else last])
    label = label[:1].upper() + label[1:]
    return f"{label} ({key})" if "." in key or words else label
