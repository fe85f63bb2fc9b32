"""What each option of `fusebench history` does, and how its result is shown."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import typer

from fusebench.cli.output import show
from fusebench.config.history import HistorySettings, settings_path
from fusebench.errors import FusebenchError, InputError
from fusebench.files import plain, safe_name
from fusebench.history import indexing, retention
from fusebench.history.alerts import Alert
from fusebench.history.records import Run, digest
from fusebench.history.shifts import load_shifts
from fusebench.history.store import Filter, Store
from fusebench.history.webhooks import send
from fusebench.history.wording import move_text, shift_summary
from fusebench.render.html import write_html
from fusebench.reports import history as views
from fusebench.result import SuiteResult
from fusebench.runs import home, load_result


def list_runs(store: Store, wanted: Filter, limit: int, as_json: bool) -> None:
    found = store.runs(wanted, limit + 1)
    runs = found[:limit]
    listed = {run.run_id for run in runs}
    shifts = [
        shift
        for shift in load_shifts(store, name=wanted.name)
        if shift.status == "open" or any(move.found_run_id in listed for move in shift.moves)
    ]
    result = {"runs": plain(runs), "shifts": [shift_summary(shift) for shift in shifts]}
    show(result, views.listing(runs, shifts, more=len(found) > limit), as_json)


def draw(store: Store, wanted: Filter, limit: int, out: Path | None, as_json: bool) -> None:
    folder, pages = (out or home() / "trends").absolute(), {}
    for name in [wanted.name] if wanted.name else store.names():
        found = store.runs(replace(wanted, name=name), limit)
        if found and (wanted.name or any(run.comparisons for run in found)):
            # Two names that are unsafe in the same way still get a page each.
            stem = name if safe_name(name) == name else f"{safe_name(name)}-{digest(name)[:6]}"
            pages[name] = folder / f"{stem}.html"
            cells = _cell_names(found)
            found += [
                run for cell in cells for run in store.runs(replace(wanted, name=cell, flow=None), limit)
            ]
            found.sort(key=lambda run: run.started_at, reverse=True)
            shifts = [shift for own in (name, *cells) for shift in load_shifts(store, name=own)]
            write_html(views.trend(name, found, shifts, folder), pages[name])
    show({"pages": pages}, [str(page) for page in pages.values()] or ["No measured runs match."], as_json)


def _cell_names(found: list[Run]) -> list[str]:
    """Name the cells of the newest suite among the runs. Its figures are indexed under their names."""
    for run in found:
        for run_dir in (Path(run.run_dir), home() / "reports" / run.run_id) if run.flow == "suite" else ():
            with suppress(InputError, OSError):
                cells = load_result(run_dir, SuiteResult).cells
                if names := [cell["name"] for cell in cells if cell["name"] != run.name]:
                    return names
    return []


def accept(store: Store, shift_id: str, as_json: bool) -> None:
    shift = indexing.accept(store, shift_id.strip())
    lines = [
        f"Accepted as the new normal of {shift.name}:",
        *(f"  {move_text(move)}" for move in shift.moves),
    ]
    show(shift_summary(shift), lines, as_json)


def prune(store: Store, settings: HistorySettings, name: str | None, as_json: bool) -> None:
    if settings.retention is None:
        raise InputError(
            f"No retention rule is set. Add `retention: {{traces_days: 30}}` to {settings_path()}."
        )
    done = retention.prune(store, settings.retention, name)
    show(done, [f"Deleted the traces of {done.runs:,} runs: {done.freed_bytes / 2**20:,.1f} MiB."], as_json)


def send_test_alerts(settings: HistorySettings, as_json: bool) -> None:
    if not any(target.url for target in settings.notify):
        raise InputError(f"No webhook is set. Add `notify: [{{url: ...}}]` to {settings_path()}.")
    alert = Alert("test", "test", "test", "fusebench: a test", "Alerts will arrive here.")
    errors: dict[str, str | None] = {}
    for at, target in enumerate(settings.notify):
        # Blocks need Prefect, which this command never loads.
        if target.url and "${block:" not in f"{target.url}{target.secret}":
            try:
                send(target, alert)
                errors[f"notify.{at}"] = None
            except FusebenchError as error:
                errors[f"notify.{at}"] = str(error)
    lines = [f"{place}: {error or 'delivered'}" for place, error in errors.items()]
    skipped = ["Targets that use a Prefect block were not tested."] * (len(errors) < len(settings.notify))
    show({"errors": errors}, [*lines, *skipped], as_json)
    if any(errors.values()):
        raise typer.Exit(1)
