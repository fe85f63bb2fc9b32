"""`fusebench tune`: find the optimisations that make a program or a workload faster."""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from fusebench.cli.commands import name_of, words_or_line
from fusebench.cli.output import JsonOption, OutOption, SetOption, finish
from fusebench.config.loading import load_config
from fusebench.config.presets import presets
from fusebench.config.tune import TuneConfig
from fusebench.program.configs import checked_command
from fusebench.program.tuning import tune_program


def tune(
    config: Annotated[str, typer.Argument(help="A preset's name or a benchmark's YAML file.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="| -- COMMAND...", help="Or a Python program and its arguments, after --."),
    ] = None,
    overrides: SetOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search for optimisations, confirm the gain, and export a recipe.

    fusebench tune -- python infer.py ARGS tunes an unchanged program, which it runs several times.

    --set tune.budget_s=300 limits the search. --set tune.allow=same_precision keeps out fp16 and bf16.
    """
    if arguments or _is_program(config):
        _tune_program([config, *(arguments or ())], overrides or (), out, as_json)
    # The flows and the reports are imported late, so that a program starts at once.
    from fusebench.cli.run import run_and_finish

    run_and_finish(load_config(config, overrides or (), flow="tune"), out, as_json)


def _is_program(word: str) -> bool:
    if word in presets() or word.lower().endswith((".yaml", ".yml", ".json")):
        return False
    return "--" in sys.argv or word.endswith(".py") or bool("/" in word and shutil.which(word))


def _run_tuning(config: TuneConfig, out: Path) -> Path:
    from fusebench.api import run_flow

    return run_flow(config, out)


def _tune_program(words: list[str], overrides: Sequence[str], out: Path | None, as_json: bool) -> NoReturn:
    command = checked_command(words_or_line(words), "fusebench tune")
    # We print our own progress, and an error as one message.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with redirect_stdout(sys.stderr):
        run_dir = tune_program(command, name_of(command), overrides, out, _run_tuning)
    from fusebench import jobs

    jobs.write_reports(run_dir)
    finish(jobs.outcome_of(run_dir), as_json)
