"""The recipe of a command or a server: a shell script that starts it as it was confirmed."""

import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from fusebench.files import write_text
from fusebench.measure.side import Side
from fusebench.secrets import MASK, storable_config

SCRIPT = "run.sh"

_IN_A_COMMAND = re.compile(r"(?<!\$)\{(\{)?(port|output|device|python|source|config)\}(?(1)\})")
_IN_A_VARIABLE = re.compile(r"\$(\$)?\{([A-Za-z_]\w*)\}")


def write_script(folder: Path, command: list[str], env: Mapping[str, str], side: Side) -> None:
    """Each placeholder becomes a variable with a default. A secret is left to the caller's environment."""
    stored = storable_config({"command": command, "env": dict(env)})
    usual_folder = "{source}" if side.workspace else "{config}"
    start, words = side.params.get("cwd") or usual_folder, stored["command"]
    defaults = {
        "port": "8000",
        "output": ".",
        "device": re.sub(r"\d+$", "0", side.device),
        "python": side.python,
        "config": str(side.launcher.config_folder(side.params)),
    }
    used = {found[2] for word in (start, *words) for found in _IN_A_COMMAND.finditer(word) if not found[1]}
    lines = [
        "#!/bin/sh",
        "# The command line that was measured and checked. Further arguments are added.",
        "set -eu",
    ]
    for name in sorted(used):
        default = f"={shlex.quote(defaults[name])}" if name in defaults else "?set it to the checkout"
        variable = f"RECIPE_{name.upper()}"
        lines.append(f"{variable}=${{{variable}:{default}}}")
    variables = [_assignment(name, value) for name, value in stored["env"].items()]
    line = " ".join(map(_word, words))
    lines += [f"cd {_word(start)}", " \\\n  ".join(["exec env", *variables, f'{line} "$@"'])]
    write_text(folder / SCRIPT, "\n".join(lines) + "\n")
    (folder / SCRIPT).chmod(0o755)


def _word(text: str) -> str:
    if text.endswith(MASK):
        return _word(text.removesuffix(MASK)).removeprefix("''") + '"$RECIPE_SECRET"'
    home = '"$HOME"' if text.startswith("~/") else ""
    return home + _quoted(
        text[bool(home) :],
        _IN_A_COMMAND,
        lambda found: shlex.quote(f"{{{found[2]}}}") if found[1] else f'"$RECIPE_{found[2].upper()}"',
    )


def _assignment(name: str, value: str) -> str:
    def reference(found: re.Match[str]) -> str:
        return shlex.quote(found[0][1:]) if found[1] else f'"{found[0]}"'

    return f"{shlex.quote(name)}={_quoted(value, _IN_A_VARIABLE, reference)}"


def _quoted(text: str, pattern: re.Pattern[str], shell_form: Callable[[re.Match[str]], str]) -> str:
    """Quote a text for the shell, with each match of `pattern` in its `shell_form`."""
    parts, at = [], 0
    for found in pattern.finditer(text):
        parts += [shlex.quote(text[at : found.start()]) * (found.start() > at), shell_form(found)]
        at = found.end()
    return "".join(parts) + shlex.quote(text[at:]) * (at < len(text) or not text)
