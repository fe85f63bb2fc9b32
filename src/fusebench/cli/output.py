"""The options that commands share, and how a command ends: its result, then its exit status."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from pydantic import BaseModel

from fusebench.files import plain, to_json
from fusebench.render.document import Document, printable
from fusebench.render.terminal import print_document
from fusebench.reports.outcome import Outcome

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
OutOption = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="Make the run's folder here, not in FUSEBENCH_HOME/runs."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting, such as measure.budget_s=30."),
]
FailOnOption = Annotated[
    list[str] | None,
    typer.Option("--fail-on", metavar="VERDICT", help="Exit with 3 if any variant gets this verdict."),
]

GATE_FAILED = 3
_GATES = ("wrong", "not_applied")


def settings_in(context: typer.Context, model: type[BaseModel]) -> dict[str, Any]:
    """Return the command's options that have a value and are named as keys of `model`."""
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in context.params.items()
        if key in model.model_fields and value not in (None, ())
    }


def exit_status(verdicts: Collection[str], fail_on: Collection[str] = ()) -> int:
    if "failed" in verdicts:
        return 1
    return GATE_FAILED if {*_GATES, *fail_on} & set(verdicts) else 0


def print_json(summary: object) -> None:
    typer.echo(json.dumps(plain(summary), indent=2))


def show(result: object, view: Document | list[str], as_json: bool) -> None:
    if as_json:
        typer.echo(to_json(result, indent=2))
    elif isinstance(view, list):
        typer.echo(printable("\n".join(view)))
    else:
        print_document(view)


def finish(outcome: Outcome, as_json: bool, fail_on: Collection[str] = ()) -> NoReturn:
    if as_json:
        print_json(outcome.summary)
    else:
        print_document(outcome.brief)
    raise typer.Exit(exit_status(outcome.verdicts, fail_on))
