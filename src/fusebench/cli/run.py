"""`fusebench run`: any job, from a preset or a config file."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

from fusebench.api import run_flow
from fusebench.cli.output import (
    GATE_FAILED,
    FailOnOption,
    JsonOption,
    OutOption,
    SetOption,
    exit_status,
    finish,
    print_json,
)
from fusebench.cli.pull_request import NO_FILES, CiFiles, gated_config
from fusebench.config.base import JobConfig
from fusebench.config.bisect import BisectConfig
from fusebench.config.presets import presets
from fusebench.errors import FusebenchError, InputError, suggest
from fusebench.jobs import outcome_of
from fusebench.reports.pull_request import Ruling, rulings
from fusebench.result import VERDICTS
from fusebench.runs import started_runs
from fusebench.secrets import mask
from fusebench.service.settings import silence_prefect

_REFUSABLE = (*VERDICTS, "not_checked")


def _complete_preset(typed: str) -> list[str]:
    files = [path.name for path in Path.cwd().glob("*.y*ml")]
    return [name for name in [*presets(), *files] if name.startswith(typed)]


def run(
    config: Annotated[
        str, typer.Argument(help="A preset's name or a YAML file.", autocompletion=_complete_preset)
    ],
    overrides: SetOption = None,
    out: OutOption = None,
    fail_on: FailOnOption = None,
    max_slowdown: Annotated[
        float | None,
        typer.Option(metavar="PCT", help="Exit with 3 unless a slowdown of more than PCT is ruled out."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="REF", help="Compare the working tree with its merge base with REF.")
    ] = None,
    accuracy_only: Annotated[
        bool, typer.Option("--accuracy-only", help="Check the outputs, and time nothing.")
    ] = False,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE.md", help="Write a short comment for a pull request.")
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE.xml", help="Write a JUnit test case for each variant.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a job and print its verdict."""
    files = CiFiles(summary, junit)
    try:
        loaded = gated_config(config, overrides or (), max_slowdown, against, accuracy_only)
    except FusebenchError as error:
        files.write_error(config, mask(str(error)))
        raise
    run_and_finish(loaded, out, as_json, fail_on or (), files)


def run_and_finish(
    config: JobConfig, out: Path | None, as_json: bool, fail_on: Sequence[str] = (), files: CiFiles = NO_FILES
) -> NoReturn:
    """Run a config's flow, print its outcome and exit."""
    # So that a wrong path is found at once, and a killed job leaves no earlier run's pass behind.
    files.write_error(config.name, "The run did not reach its end.")
    for verdict in fail_on:
        if verdict not in _REFUSABLE:
            raise InputError(f"--fail-on {verdict}: not a verdict. {suggest(verdict, _REFUSABLE)}")
    refused = [verdict for verdict in _REFUSABLE if exit_status([verdict], fail_on)]
    silence_prefect()
    try:
        with started_runs() as started, redirect_stdout(sys.stderr):
            run_dir = run_flow(config, out)
    except Exception as error:
        so_far = _unfinished(started[0] if started else None)
        if as_json and not isinstance(error, InputError):
            print_json(so_far)
        with suppress(FusebenchError):
            files.write_error(config.name, mask(str(error) or type(error).__name__), so_far, refused)
        raise
    outcome = outcome_of(run_dir)
    found, status = rulings(config.name, outcome.summary, refused), exit_status(outcome.verdicts, fail_on)
    if isinstance(config, BisectConfig) and outcome.summary["status"] == "inconclusive":
        status = FusebenchError.exit_code
    if any(ruling.blocks for ruling in found):
        status = status or GATE_FAILED
    elif status:
        # Such as a comparison by layer, which has a verdict and no variants.
        state: Literal["failure", "error"] = "failure" if status == GATE_FAILED else "error"
        found = [Ruling(config.name, state, f"Its result is {', '.join(outcome.verdicts)}.", {})]
    files.write(config.name, found, outcome.summary)
    with suppress(typer.Exit):
        finish(outcome, as_json, fail_on)
    raise typer.Exit(status)


def _unfinished(run_dir: Path | None) -> dict[str, Any]:
    """Return what a run that could not finish has found."""
    if run_dir:
        with suppress(FusebenchError, OSError):
            return outcome_of(run_dir).summary
    return {"run_dir": run_dir, "comparisons": []}
