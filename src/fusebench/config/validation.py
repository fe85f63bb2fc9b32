"""Checking data against a config model, with each fault named by its place."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError, ValidationInfo
from pydantic_core import ErrorDetails

from fusebench.config.base import Model, problem
from fusebench.config.yaml import Parsed, Place
from fusebench.errors import InputError, suggest

ModelT = TypeVar("ModelT", bound=Model)


def validate(
    model: type[ModelT], data: object, *, origin: str = "config", check_files: bool = True
) -> ModelT:
    """Make any config model from plain data, and raise its faults as one InputError."""
    return validate_parsed(model, Parsed(origin, data), Path.cwd(), check_files)


def check_files(config: ModelT) -> ModelT:
    """Refuse a config whose files are missing on this machine."""
    return validate(type(config), config.model_dump(mode="json"))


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


def validate_within(model: type[ModelT], data: object, info: ValidationInfo, *place: str | int) -> ModelT:
    """Validate a part of a config inside a validator, and raise its first fault as one below `place`."""
    try:
        return model.model_validate(data, context=info.context)
    except ValidationError as error:
        inner, message = explain_fault(error.errors()[0])
        raise problem(message, *place, *inner) from None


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
