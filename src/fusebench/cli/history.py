"""`fusebench history`: stored runs, their trends and their shifts."""

from pathlib import Path
from typing import Annotated

import typer

from fusebench.cli.output import GATE_FAILED, JsonOption, show
from fusebench.errors import InputError

_LISTED = 20
_DRAWN = 1000


def history(
    name: Annotated[str | None, typer.Argument(help="Only the runs of this config's name.")] = None,
    flow: Annotated[str | None, typer.Option(metavar="FLOW", help="Such as benchmark or autofuse.")] = None,
    device: Annotated[str | None, typer.Option(metavar="TEXT", help="Part of the device's name.")] = None,
    variant: Annotated[str | None, typer.Option(metavar="NAME", help="Only this variant.")] = None,
    verdict: Annotated[str | None, typer.Option(metavar="WORD", help="Such as slower or wrong.")] = None,
    status: Annotated[str | None, typer.Option(metavar="WORD", help="Such as finished or crashed.")] = None,
    commit: Annotated[str | None, typer.Option(metavar="HASH", help="The source's commit.")] = None,
    since: Annotated[str | None, typer.Option(metavar="WHEN", help="A UTC date, or 12h, 7d, 2w ago.")] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="As for --since.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="The newest N: 20, or 1000 in a trend.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if a regression is open.")] = False,
    trend: Annotated[bool, typer.Option("--trend", help="Draw a page for NAME, or for every name.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw the trend pages here.")] = None,
    accept: Annotated[str | None, typer.Option(metavar="SHIFT", help="Make this the new normal.")] = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Index the run folders again.")] = False,
    add: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Rebuild, with the run folders below DIR too.")
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Apply the retention rule now.")] = False,
    test_webhooks: Annotated[bool, typer.Option("--test-webhooks", help="Send each a test alert.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List stored runs and the lasting shifts in them."""
    # Here, so that a timed command such as `convert` does not wait for SQLAlchemy and httpx.
    from fusebench.cli import history_actions as actions
    from fusebench.config.history import load_settings
    from fusebench.history import indexing, query
    from fusebench.history.shifts import load_shifts
    from fusebench.history.store import Filter, open_store

    if sum(map(bool, (trend or out, accept, rebuild or add, prune, test_webhooks))) > 1:
        raise InputError("Give one of --trend, --accept, --rebuild, --prune and --test-webhooks at a time.")
    if prune and any((flow, device, variant, verdict, status, commit, since, until, limit)):
        raise InputError("--prune takes only NAME, and no other filter. The retention rule chooses the runs.")
    if check and (rebuild or add or test_webhooks):
        raise InputError("Give --check in a command of its own, after this one.")
    settings = load_settings()
    if rebuild or add:
        done = indexing.rebuild(settings, add or ())
        lines = [f"Indexed {done.indexed:,} runs, and forgot {done.removed:,} whose folders are gone."]
        return show(done, [*lines, *(f"Left out: {why}" for why in done.skipped)], as_json)
    if test_webhooks:
        return actions.send_test_alerts(settings, as_json)
    with open_store(settings) as store:
        indexing.catch_up(store, settings)
        typed = Filter(None, name, flow, status, None, device, commit, variant, verdict, since, until)
        wanted = query.checked(typed, store)
        if accept:
            actions.accept(store, accept, as_json)
        elif prune:
            actions.prune(store, settings, name, as_json)
        elif trend or out:
            actions.draw(store, wanted, limit or _DRAWN, out, as_json)
        else:
            actions.list_runs(store, wanted, limit or _LISTED, as_json)
        if check and any(shift.status == "open" for shift in load_shifts(store, name=name)):
            raise typer.Exit(GATE_FAILED)
    return None
