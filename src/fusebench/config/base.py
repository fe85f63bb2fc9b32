"""The base of every config model, and the field types that they share."""

import math
import os
import re
import shutil
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from fusebench.config.yaml import MAX_DEPTH
from fusebench.errors import suggest
from fusebench.files import plain


def problem(message: str, *place: str | int) -> PydanticCustomError:
    """Make a validation error about `place`, a path of keys below the value being validated."""
    return PydanticCustomError("fusebench", "{message}", {"message": message, "place": place})


class Model(BaseModel):
    """Frozen, with unknown keys refused. A field's docstring is its description."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )
    misspellings: ClassVar[dict[str, str]] = {}
    """The vendor's own names for these keys, where they are too far from ours to be guessed."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                hint = suggest(cls.misspellings.get(key, str(key)), cls.model_fields)
                raise problem(f"unknown key. {hint}", key)
        # A heading with nothing under it, as is left when its lines are commented out.
        return {
            key: value
            for key, value in data.items()
            if value is not None or cls.model_fields[key].default_factory is None
        }


def _as_typed(value: Any) -> Any:
    """Take a number or boolean as typed where text is wanted: `ref: 0812e45` is a hash."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return getattr(value, "text", str(value))
    return str(value) if isinstance(value, Path) else value


def absolute(path: str, info: ValidationInfo) -> Path:
    """Resolve `path` from the config file's folder, or from the working directory if `--set` gave it.

    Links are kept: a virtual environment's python is one.
    """
    context = info.context or {}
    base = Path.cwd() if path in context.get("typed", ()) else context.get("base", Path.cwd())
    return Path(os.path.normpath(base / Path(path).expanduser()))


def checks_files(info: ValidationInfo) -> bool:
    """Tell whether files must exist: where the job runs, and not when a config is deployed or read back."""
    return bool((info.context or {}).get("check_files"))


def existing_path(path: str, info: ValidationInfo) -> str:
    # Checked here, since pydantic's min_length refuses a file name that is not UTF-8.
    if not path:
        raise problem("give a path.")
    found = absolute(path, info)
    if checks_files(info) and not found.exists():
        siblings = [entry.name for entry in found.parent.iterdir()] if found.parent.is_dir() else []
        hint = suggest(found.name, siblings)
        raise problem(f"{found} does not exist." + (f" {hint}" if hint.startswith("Did") else ""))
    return str(found)


def _function_reference(reference: str, info: ValidationInfo) -> str:
    where, _, name = reference.rpartition(":")
    if not where or not name.isidentifier():
        raise problem(f"'{reference}' must have the form model.py:build or package.module:build.")
    if where.endswith(".py"):
        return f"{existing_path(where, info)}:{name}"
    if not all(part.isidentifier() for part in where.split(".")):
        raise problem(f"'{where}' is neither a .py file nor a module's name.")
    return reference


def _program(program: str, info: ValidationInfo) -> str:
    if "/" in program:
        return existing_path(program, info)
    if checks_files(info) and not shutil.which(program):
        raise problem(f"'{program}' is not on PATH. Give its full path.")
    return program


def _device(device: str) -> str:
    device = device.strip().lower()
    if not re.fullmatch(r"auto|cpu|(cuda|npu)(:\d{1,3})?", device):
        raise problem(f"'{device}' is not a device. {suggest(device, ['auto', 'cpu', 'cuda:0', 'npu:0'])}")
    return device


def _environment(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise problem("not a valid environment variable.", name)
    return env


def not_data(value: object) -> str:
    return (
        f"a {type(value).__name__} cannot be sent to the measured process. "
        "Give numbers, text, lists and mappings, and make other objects in the factory."
    )


def _params(value: Any, *place: str | int) -> Any:
    """Convert `value` to JSON's types, and refuse what would silently arrive as something else."""
    if len(place) > MAX_DEPTH:
        raise problem(f"nested more than {MAX_DEPTH} levels deep, or holds itself.", place[0])
    if isinstance(value, dict):
        for key, item in value.items():
            if item is None and (joined := re.fullmatch(r"(\w+)[:=：](.+)", str(key))):
                raise problem(f"this is a key without a value. Write {joined[1]}: {joined[2]}", *place, key)
        return {str(key): _params(item, *place, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_params(item, *place, at) for at, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise problem("a number must be finite. Pass 'inf' as text, and convert it with float().", *place)
    try:
        return plain(value)
    except TypeError:
        raise problem(not_data(value), *place) from None


HUB_PREFIX = "hf://"
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, dict | str) else value)

Text = Annotated[str, BeforeValidator(_as_typed)]
Name = Annotated[Text, Field(min_length=1, max_length=100)]
InputPath = Annotated[Text, Field(json_schema_extra={"minLength": 1}), AfterValidator(existing_path)]
OutputPath = Annotated[Text, AfterValidator(lambda path, info: str(absolute(path, info)))]
FunctionReference = Annotated[str, AfterValidator(_function_reference)]
Program = Annotated[Text, Field(min_length=1), AfterValidator(_program)]
DeviceName = Annotated[str, AfterValidator(_device)]
Environment = Annotated[dict[str, Text], AfterValidator(_environment)]
Params = Annotated[dict[str, Any], BeforeValidator(lambda value: _params(value))]


class JobConfig(Model):
    """What every job's config has. A subclass adds `flow`, a Literal with the job's name."""

    name: Name
    """Names the run, and its series in the history."""
    description: Text = ""
    """One line on what this job is for."""
