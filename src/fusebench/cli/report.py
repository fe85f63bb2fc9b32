"""`fusebench report`: a stored run's reports, drawn again, or one page that lists the runs."""

import webbrowser
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fusebench import jobs, runs
from fusebench.cli.output import JsonOption, finish, show
from fusebench.config.stored import find_run, stored_runs
from fusebench.errors import InputError
from fusebench.render.html import write_html
from fusebench.reports.index import index as index_page


def report(
    run_dir: Annotated[
        str,
        typer.Argument(metavar="[RUN]", help="A run's folder, its id, a unique part of its id, or latest."),
    ] = "latest",
    index: Annotated[
        bool, typer.Option("--index", help="Write one page that lists all runs instead.")
    ] = False,
    open_it: Annotated[bool, typer.Option("--open", help="Open the page in the browser.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Draw a run's reports again, and print its result."""
    runs.clear_leftovers()
    if index:
        page = runs.home() / "index.html"
        write_html(index_page(stored_runs(), page.parent), page)
        show({"page": page}, [str(page)], as_json)
        if open_it:
            _open(page)
        return
    found = _latest() if run_dir == "latest" and not Path(run_dir).is_dir() else find_run(run_dir)
    # An upload holds a run's reports, but not all that they are drawn from.
    if found.parent != runs.home() / "reports" or not (found / runs.HTML).is_file():
        jobs.write_reports(found)
    outcome = jobs.outcome_of(found)
    if (status := runs.load_result(found).status) != "finished":
        typer.echo(f"This run did not finish: its status is {status}.", err=True)
        outcome = replace(outcome, verdicts=[*outcome.verdicts, "failed"])
    if open_it:
        _open(found / runs.HTML)
    finish(outcome, as_json)


def _latest() -> Path:
    if not (known := stored_runs()):
        raise InputError(f"{runs.home()} holds no run yet. Start one with `fusebench run`.")
    # A suite starts before its cells, and ends after them.
    return max(known, key=lambda run_dir: (run_dir / runs.RESULT).stat().st_mtime_ns)


def _open(page: Path) -> None:
    if not webbrowser.open(page.as_uri()):
        typer.echo(f"No browser was found. Open {page} yourself.", err=True)
