"""Any program as a workload: its arguments, the time that it reports and the output that it leaves."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from fusebench import configs
from fusebench.config.base import InputPath, Model, Text, existing_path, problem
from fusebench.errors import suggest
from fusebench.worker.workloads.command import PLACEHOLDER

_NO_SHELL = "No shell is involved"
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_OPERATORS = ("|", "||", "&&", ">", ">>", "2>&1")
_UNITS = {
    **dict.fromkeys(("sec", "second", "seconds"), "s"),
    **dict.fromkeys(("msec", "millisecond", "milliseconds"), "ms"),
    **dict.fromkeys(("µs", "μs", "usec", "microsecond", "microseconds"), "us"),
    **dict.fromkeys(("fps", "qps", "hz"), "per_s"),
}


def _split(line: str) -> list[str]:
    line = line.replace("\\\n", " ")
    if operator := re.search(r"[|&;<>`$]+", _QUOTED.sub("", line)):
        raise problem(f"{_NO_SHELL}, so '{operator[0]}' has no meaning. Quote it, or run a script.")
    try:
        return shlex.split(line)
    except ValueError as error:
        raise problem(f"cannot be split into arguments ({str(error).lower()}).") from None


def _unquoted_placeholder(value: Any) -> Any:
    """YAML reads a bare `{output}` as a mapping."""
    if isinstance(value, dict) and list(value.values()) == [None]:
        return "{" + str(next(iter(value))) + "}"
    return value


def _as_list(arguments: Any) -> Any:
    if isinstance(arguments, str):
        return _split(arguments)
    if not isinstance(arguments, list | tuple):
        return arguments
    for at, argument in enumerate(arguments):
        if argument is None or isinstance(argument, bool):
            raise problem("YAML does not keep the spelling of this word. Put it in quotes.", at)
        if isinstance(argument, str) and "\0" in argument:
            raise problem("an argument cannot hold a NUL character.", at)
    return [_unquoted_placeholder(argument) for argument in arguments]


def _command(command: list[str]) -> list[str]:
    if not command or not command[0]:
        raise problem("name the program to run.")
    if re.match(r"\w+=", command[0]):
        raise problem(f"{_NO_SHELL}, so '{command[0]}' sets nothing. Put it under 'env'.")
    for argument in command:
        if argument in _SHELL_OPERATORS:
            raise problem(f"{_NO_SHELL}, so '{argument}' has no meaning. Run a script that holds it.")
    return command


def _folder(path: str, info: ValidationInfo) -> str:
    return path if PLACEHOLDER.match(path) else existing_path(path, info)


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


Arguments = Annotated[list[Text], BeforeValidator(_as_list)]
CommandLine = Annotated[Arguments, AfterValidator(_command)]
Template = Annotated[Text, Field(min_length=1), BeforeValidator(_unquoted_placeholder)]


def config_folder(info: ValidationInfo) -> str | None:
    """Where a command starts by default. None, for a preset, stands for the working directory."""
    base = (info.context or {}).get("base")
    return None if base is None or str(base) == str(resources.files(configs)) else str(base)


def check_startable(command: list[str], cwd: str | None, env: Mapping[str, str], *place: str | int) -> None:
    """Refuse a missing program or script. Placeholders are left to the run."""
    if cwd and PLACEHOLDER.search(cwd):
        return
    program, folder = command[0], Path(cwd or ".").absolute()
    if not folder.is_dir():
        raise problem(f"{folder} is not a folder.", *place, "cwd")
    files = [program] if "/" in program else []
    if len(command) > 1 and re.fullmatch(r"\{python\}|python[\d.]*|(ba)?sh", Path(program).name):
        files += [command[1]] if command[1].endswith((".py", ".sh")) else []
    for path in (folder / os.path.expanduser(file) for file in files if not PLACEHOLDER.search(file)):  # noqa: PTH111
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            hint = suggest(path.name, [entry.name for entry in path.parent.glob("*")])
            hint = hint if hint.startswith("Did") else f"The command starts in {folder}."
            raise problem(f"{path} does not exist. {hint}", *place, "command")
    bare = "/" not in program and not PLACEHOLDER.search(program)
    if bare and not shutil.which(program, path=env.get("PATH")):
        hint = "Give its full path."
        if " " in program:
            hint = "Make each argument an item of its own."
        elif os.path.isfile(folder / program):  # noqa: PTH113
            hint = f"Write {'python ' if program.endswith('.py') else './'}{program}."
        raise problem(f"'{program}' is not on PATH. {hint}", *place, "command")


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
    cwd: Annotated[Template, AfterValidator(_folder)] | None = None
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
