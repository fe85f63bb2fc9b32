"""One run of a user's command: its placeholders filled in, and its folder and devices chosen."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import WorkloadError
from .provenance import environment_in
from .startup import fusebench_checkout

# `${output}` is left to a shell, and `{{output}}` stands for the plain text `{output}`.
PLACEHOLDER = re.compile(r"(?<!\$)\{(\{)?(output|device|python|source|config)\}(?(1)\})")
_VISIBLE = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}


def fill(text: str, values: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1]:
            return "{" + match[2] + "}"
        if match[2] not in values:
            raise WorkloadError(f"'{text}' uses {match[0]}, but the config has no '{match[2]}'.")
        return values[match[2]]

    return PLACEHOLDER.sub(value, str(Path.home()) + text[1:] if text.startswith("~/") else text)


@dataclass(frozen=True)
class Invocation:
    """One run of a command, with its placeholders filled in."""

    command: list[str]
    cwd: Path
    env: dict[str, str]
    """What is added to the environment."""
    values: dict[str, str]

    def files(self) -> list[Path]:
        """List the program, its packages, and the files and folders that its arguments name."""
        program = Path(shutil.which(self.command[0]) or self.cwd / self.command[0])
        words = (word.rpartition("=")[2] for word in self.command[1:])
        paths = [self.cwd / word for word in words if any(map(str.isalnum, word))]
        ours = (self.values["config"], self.values["output"])
        named = [path for path in paths if os.path.exists(path) and str(path) not in ours]  # noqa: PTH110
        return [program, *named, *program.parent.parent.glob("lib/python*/site-packages")]


def prepare(
    params: Mapping[str, Any],
    *,
    device: str,
    python: str,
    workspace: Path | None,
    output: Path,
    env: Mapping[str, str],
    ranks: int | None = None,
) -> Invocation:
    config = str(Path(params.get("config_dir") or ".").absolute())
    values = {"output": str(output), "device": device, "python": python, "config": config}
    added = environment_in(workspace, env)
    kind, _, index = device.partition(":")
    first = int(index or 0)
    if kind in _VISIBLE:
        # An unchanged program takes its first devices, which must be the ones that the run has locked.
        visible, locked = env.get(_VISIBLE[kind]), range(first, first + (ranks or 1))
        added[_VISIBLE[kind]] = ",".join(
            visible.split(",")[at].strip() if visible else str(at) for at in locked
        )
        values["device"] = f"{kind}:0"
    if workspace:
        values["source"] = str(workspace)
    cwd = Path(fill(params["cwd"], values) if params.get("cwd") else workspace or config)
    if not cwd.is_dir():
        raise WorkloadError(f"The command cannot start in {cwd}: there is no such folder.")
    command = [fill(argument, values) for argument in [*params["command"], *params.get("args", ())]]
    if checkout := fusebench_checkout.load(workspace):
        cwd = Path(checkout.counterpart(str(cwd)) or cwd)
        command = list(map(checkout.redirected, command))
    return Invocation(command, cwd, added | {"PWD": str(cwd)}, values)
