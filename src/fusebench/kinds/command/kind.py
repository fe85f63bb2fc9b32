"""Any program as a workload: its arguments, the time that it reports and the output that it leaves."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from fusebench.config.base import InputPath, Model, Text, problem
from fusebench.config.command import (
    Arguments,
    CommandLine,
    StartFolder,
    Template,
    check_startable,
    config_folder,
)
from fusebench.config.kind import Kind

_UNITS = {
    **dict.fromkeys(("sec", "second", "seconds"), "s"),
    **dict.fromkeys(("msec", "millisecond", "milliseconds"), "ms"),
    **dict.fromkeys(("µs", "μs", "usec", "microsecond", "microseconds"), "us"),
    **dict.fromkeys(("fps", "qps", "hz"), "per_s"),
}


def _pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise problem(f"not a regular expression ({error}).") from None
    if groups != 1:
        raise problem(r"put one pair of brackets, around the number: 'latency: (\S+) ms'.")
    return pattern


def _unit(unit: Any) -> Any:
    if not isinstance(unit, str):
        return unit
    unit = unit.strip().lower()
    return "per_s" if unit.endswith("/s") else _UNITS.get(unit, unit)


class Metric(Model):
    pattern: Annotated[Text, AfterValidator(_pattern)] | None = None
    """A regular expression with one pair of brackets, around the number."""
    key: Text | None = None
    """The number's key in JSON, with dots between levels."""
    file: Template | None = None
    """The file that holds it; `*` may stand for part of the name. By default, what the command prints."""
    unit: Annotated[Literal["s", "ms", "us", "ns", "per_s"], BeforeValidator(_unit)]
    """The number's unit. per_s is any rate, where higher is better."""
    pick: Literal["last", "median", "mean"] = "last"
    """Which value counts when one run gives several."""

    @model_validator(mode="after")
    def _check_one_way(self) -> "Metric":
        if (self.pattern is None) == (self.key is None):
            raise problem("set either 'pattern', for text, or 'key', for JSON.")
        return self


class CommandParams(Model):
    command: CommandLine
    """The program and its arguments. {output}, {device}, {python}, {source} and {config} are filled in."""
    args: Arguments = Field(default_factory=list)
    """Added to the end of the command, so that a variant need not repeat it."""
    cwd: StartFolder | None = None
    """Where it starts. By default, in the source's checkout if there is one, else beside this file."""
    metric: Metric | None = None
    """A time or rate that the program reports. By default, its wall time is taken."""
    output: Template | None = None
    """The file to compare between the sides, or `stdout`. `*` may stand for part of the name."""
    output_dtype: Literal["float16", "float32", "float64", "int8", "uint8", "int32", "int64"] | None = None
    """Read the output as raw numbers of this type."""
    config_dir: InputPath | None = None
    """What {config} stands for. It is filled in with this file's folder."""

    @model_validator(mode="before")
    @classmethod
    def _remember_config_folder(cls, data: Any, info: ValidationInfo) -> Any:
        return {"config_dir": config_folder(info), **data} if isinstance(data, dict) else data


class Command(Kind):
    params = CommandParams
    # Each step is a fresh process already, and may take minutes.
    defaults: ClassVar = {"measure": {"warmup_steps": 0, "min_turns": 2}}
    inline_params = True
    has_model = False
    position = 8

    def check_startable(self, params: dict[str, Any], env: Mapping[str, str], *place: str | int) -> None:
        check_startable(params["command"], params.get("cwd") or params.get("config_dir"), env, *place)


KIND = Command()
