"""What a maintainer needs to know of a machine that they cannot reach, as the vendors' tools give it."""

import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fusebench import processes
from fusebench.devices import ascend, nvidia
from fusebench.devices.cann import Cann, find_cann
from fusebench.devices.interpreter import installed_packages, vendor_signatures
from fusebench.errors import FusebenchError
from fusebench.files import safe_name, write_json, write_text

# Only these are given, since any other may hold a secret under a name that does not look like one.
_VARIABLES = re.compile(
    r"(ASCEND|ACL|ATB|HCCL|NPU|GE|TE|MSOPT|PROFIL(ER|ING)|AUTOFUSE|DUMP|TORCH|PYTORCH|TRITON|CUDA|OMP|LD|LC)_\w+"
    r"|PATH|PYTHONPATH|TOOLCHAIN_HOME|TMPDIR|LANG|CC|CXX"
)
_LIMIT_S = 30


@contextmanager
def log_commands(path: Path) -> Iterator[None]:
    """Write down each program that this process starts meanwhile."""
    logger, handler = processes.logger, logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()


def describe_machine(python: str, folder: Path) -> None:
    cann = None
    with suppress(FusebenchError):
        cann = find_cann()
    env = dict(cann.env) if cann else {}
    variables = {**os.environ, **env}
    shown = {name: value for name, value in sorted(variables.items()) if _VARIABLES.fullmatch(name)}
    write_json(folder / "environment.json", shown)
    write_json(folder / "packages.json", installed_packages(python, env))
    if cann:
        write_json(folder / "signatures.json", vendor_signatures(python, env))
    for command in _commands(cann):
        try:
            finished = processes.run(command, timeout_s=_LIMIT_S, env=env)
            said = f"{finished.output}\n[it {finished.ending}]"
        except FusebenchError as error:
            said = str(error)
        name = safe_name(" ".join([Path(command[0]).name, *command[1:]]))
        write_text(folder / f"{name}.txt", f"$ {shlex.join(command)}\n{said}\n")
    for path in [Path("/etc/os-release"), ascend.DRIVER_INFO, *_toolkit_files(cann)]:
        with suppress(OSError):
            (folder / safe_name("-".join(path.parts[-2:]))).write_bytes(path.read_bytes())


def _commands(cann: Cann | None) -> Iterator[list[str]]:
    if tool := nvidia.tool():
        yield [tool]
    if tool := ascend.tool():
        yield from ([tool, "info", *option] for option in ([], ["-m"], ["-l"]))
        addresses = []
        with suppress(FusebenchError):
            addresses = [card.address for card in ascend.installed({}) if card.address]
        for card, chip in addresses[:1]:
            yield from ([tool, "info", "-t", kind, "-i", card] for kind in ("common", "usages", "board"))
            yield [tool, "info", "-t", "board", "-i", card, "-c", chip]
    if cann and (msprof := cann.tool("msprof")):
        yield from ([str(msprof), *mode, "--help"] for mode in ([], ["op"], ["op", "simulator"]))


def _toolkit_files(cann: Cann | None) -> list[Path]:
    if cann is None:
        return []
    patterns = ("*.info", "*/*.info", "set_env.sh")
    return [
        *filter(None, [cann.set_env]),
        *(path for pattern in patterns for path in cann.home.glob(pattern)),
    ]
