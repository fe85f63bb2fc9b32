"""A command line in a config: how it is written, and whether it can start."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from fusebench.config.base import Text, existing_path, problem
from fusebench.config.presets import presets_folder
from fusebench.errors import suggest
from fusebench.worker.invocation import PLACEHOLDER

_NO_SHELL = "No shell is involved"
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_OPERATORS = ("|", "||", "&&", ">", ">>", "2>&1")


def _split(line: str) -> list[str]:
    line = line.replace("\\\n", " ")
    if operator := re.search(r"[|&;<>`$]+", _QUOTED.sub("", line)):
        raise problem(f"{_NO_SHELL}, so '{operator[0]}' has no meaning. Quote it, or run a script.")
    try:
        return shlex.split(line)
    except ValueError as error:
        raise problem(f"cannot be split into arguments ({str(error).lower()}).") from None


def _unquoted_placeholder(value: Any) -> Any:
    # YAML reads a bare `{output}` as a mapping.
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


Arguments = Annotated[list[Text], BeforeValidator(_as_list)]
CommandLine = Annotated[Arguments, AfterValidator(_command)]
Template = Annotated[Text, Field(min_length=1), BeforeValidator(_unquoted_placeholder)]
StartFolder = Annotated[Template, AfterValidator(_folder)]


def config_folder(info: ValidationInfo) -> str | None:
    """Return where a command starts by default. None, for a preset, stands for the working directory."""
    base = (info.context or {}).get("base")
    return None if base is None or str(base) == str(presets_folder()) else str(base)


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
