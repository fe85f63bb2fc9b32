"""The CANN toolkit: where it is, its version, its tools, and the environment that its set_env.sh makes."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fusebench import processes
from fusebench.config.device import DeviceOptions
from fusebench.errors import InputError

INSTALL_ADVICE = (
    "Install the CANN toolkit and the operator package for your chip. If they are installed, "
    "set device_options.set_env to their set_env.sh, or ASCEND_TOOLKIT_HOME to their folder."
)
INSTALL_ROOTS = ("~/Ascend", "/usr/local/Ascend")

_HOME_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
_TOOL_FOLDERS = ("bin", "tools/profiler/bin", "compiler/bin", "atc/bin", "tools/msopt/bin")
_SOURCE_LIMIT_S = 60
_DIVIDER = "\0=\0"
# Arguments are cleared, since a sourced script would take ours for its own.
_SOURCE = r"""
fusebench_script=$1; set --
env -0; printf '\0=\0'
source "$fusebench_script"; fusebench_status=$?
printf '\0=\0'; /usr/bin/env -0 2>/dev/null; exit $fusebench_status
"""


@dataclass(frozen=True)
class Cann:
    home: Path
    version: str | None
    set_env: Path | None
    """None where the environment was already set up."""
    env: Mapping[str, str] = field(repr=False)
    """What set_env.sh adds or changes. It is for child processes only."""

    def tool(self, name: str) -> Path | None:
        return find_tool(name, {**self.env, "ASCEND_HOME_PATH": str(self.home)})


def find_tool(name: str, env: Mapping[str, str]) -> Path | None:
    """Finds a program such as msprof or atc in the toolkit that `env` names, or else on its PATH."""
    env = {**os.environ, **env}
    homes = filter(None, map(env.get, _HOME_VARIABLES))
    folders = [f"{home}/{folder}" for home in homes for folder in _TOOL_FOLDERS]
    found = shutil.which(name, path=os.pathsep.join([*folders, *os.get_exec_path(env)]))
    return Path(found).absolute() if found else None


def find_cann(options: DeviceOptions | None = None, env: Mapping[str, str] = {}) -> Cann | None:
    """Finds the toolkit that a child process would use, given `env` on top of our own environment."""
    outer = {**os.environ, **env}
    if options and options.set_env:
        named = Path(options.set_env)
        script = next(_scripts_near(named), None) if named.is_dir() else named
        if script is None or not script.is_file():
            raise InputError(f"device_options.set_env: there is no set_env.sh at {named}.")
    elif _is_set_up(outer):
        # Sourcing again would put the toolkit's libraries ahead of any that the user put first.
        home = Path(outer["ASCEND_HOME_PATH"])
        return Cann(home, _version(home), None, {})
    elif (script := next(_usual_scripts(outer), None)) is None:
        return None
    added = _source(script, env)
    home = Path({**outer, **added}["ASCEND_HOME_PATH"])
    return Cann(home, _version(home), script, added)


def _is_set_up(env: Mapping[str, str]) -> bool:
    home = env.get("ASCEND_HOME_PATH", "")
    libraries = env.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    return bool(home) and Path(home).is_dir() and any(Path(path).is_relative_to(home) for path in libraries)


def _usual_scripts(env: Mapping[str, str]) -> Iterator[Path]:
    for name in _HOME_VARIABLES:
        if env.get(name):
            yield from _scripts_near(Path(env[name]))
    for root in INSTALL_ROOTS:
        yield from _scripts_near(Path(root).expanduser())


def _scripts_near(folder: Path) -> Iterator[Path]:
    # From CANN 8.5 the script is in the toolkit's folder; before, it was beside `latest`.
    places = [folder, folder / "cann", folder / "ascend-toolkit"]
    places += [folder.parent] if folder.parent.name == "ascend-toolkit" else []
    scripts = (place / "set_env.sh" for place in places)
    return (script for script in scripts if os.access(script, os.R_OK))


def _source(script: Path, env: Mapping[str, str]) -> dict[str, str]:
    command = [shutil.which("bash") or "/bin/bash", "-c", _SOURCE, "bash", str(script)]
    # Not `processes.run`, whose text would spoil a path in another encoding.
    with tempfile.TemporaryFile() as output:
        with processes.spawn(command, output=output, env=env) as shell:
            status = shell.wait(_SOURCE_LIMIT_S)
        output.seek(0)
        parts = os.fsdecode(output.read()).split(_DIVIDER)
    before, after = (_variables(parts[0]), _variables(parts[2])) if len(parts) == 3 else ({}, {})
    added = {name: value for name, value in after.items() if before.get(name) != value}
    if any(value.endswith("\r") for value in added.values()):
        raise InputError(f"{script}: bash cannot read its Windows line ends. Save it with LF line ends.")
    # A script whose last line is a false test ends with 1 and has still done its work.
    if status not in (0, 1) or not after.get("ASCEND_HOME_PATH"):
        said = parts[1].strip()[-500:] if len(parts) > 1 else ""
        raise InputError(
            f"{script}: sourcing it with bash {processes.describe_exit(status)}, and left no CANN "
            "environment (ASCEND_HOME_PATH). Repair it, or name another in device_options.set_env. "
            f"{said}".strip()
        )
    for name in {"PYTHONPATH", "LD_LIBRARY_PATH"} & added.keys():
        # The script appends the variable even if it is unset. An empty entry means the working directory,
        # where a user's torch.py or profile.py would then hide the real module.
        added[name] = added[name] if before.get(name) else added[name].rstrip(os.pathsep)
    return {name: value for name, value in added.items() if name not in ("_", "PWD", "OLDPWD", "SHLVL")}


def _variables(listing: str) -> dict[str, str]:
    return {name: value for name, _, value in (item.partition("=") for item in listing.split("\0")) if name}


def _version(home: Path) -> str | None:
    # The components' version.info files are no use: some carry an inner number, not the release's.
    for pattern in ("ascend_toolkit_install.info", "*-linux/ascend_*_install.info", "ascend_*_install.info"):
        for path in sorted(home.glob(pattern), key=lambda path: "toolkit" not in path.name):
            if version := version_in(path):
                return version
    named = re.fullmatch(r"(?:cann-)?([0-9]+\.[0-9]+\.[\w.-]+)", home.resolve().name)
    return named[1] if named else None


def version_in(path: Path) -> str | None:
    """Reads the `version=` line of one of Ascend's .info files."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None
    found = re.search(r"""^[ \t]*version[ \t]*=[ \t]*["']?([\w.+-]+)""", text, re.IGNORECASE | re.MULTILINE)
    return found[1] if found else None
