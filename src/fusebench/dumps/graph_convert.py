"""A GE graph to a JSON file: by `atc --mode=5` where it is installed, and otherwise by our converter."""

import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from fusebench import processes
from fusebench.dumps.graph_file import read_graph_file
from fusebench.dumps.graph_json import write_graph_json
from fusebench.errors import FusebenchError, InputError
from fusebench.files import atomic

logger = logging.getLogger(__name__)

_ATC_TIMEOUT_S = 600


def convert_graph(
    source: Path, out: Path, env: Mapping[str, str] | None = None, use_atc: bool = True
) -> Literal["atc", "builtin"]:
    """Write `out`, whole or not at all, and say which converter did. `env` is added to atc's."""
    if out.is_dir():
        raise InputError(f"{out}: is a folder. Give the JSON file's name, such as {out / 'graph.json'}.")
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"{out}: is the graph itself. Give the JSON file another name.")
    environment = {**os.environ, **(env or {})}
    atc = shutil.which("atc", path=environment.get("PATH")) if use_atc else None
    if atc and source.is_file() and source.suffix == ".txt":
        try:
            _run_atc(atc, source, out, environment)
        except FusebenchError as error:
            logger.warning("%s Using the built-in converter.", error)
        else:
            return "atc"
    write_graph_json(source, out)
    return "builtin"


def _run_atc(atc: str, source: Path, out: Path, env: Mapping[str, str]) -> None:
    # atc leaves files in its working directory, and a failed run must not touch an earlier result.
    with tempfile.TemporaryDirectory(prefix="fusebench-atc-") as scratch:
        made = Path(scratch) / "graph.json"
        command = [str(Path(atc).absolute()), "--mode=5", f"--om={source.absolute()}", f"--json={made}"]
        processes.run(command, timeout_s=_ATC_TIMEOUT_S, env=env, cwd=Path(scratch)).checked_output("atc")
        try:
            read_graph_file(made)
        except InputError:
            raise FusebenchError("atc reported success but wrote no graph.") from None
        with atomic(out) as partial:
            shutil.copyfile(made, partial)
