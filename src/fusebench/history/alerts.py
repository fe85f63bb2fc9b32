"""What people are told, and the outbox that tells each of them once."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import select

from fusebench.config.history import AlertKind, Target
from fusebench.errors import FusebenchError
from fusebench.files import plain
from fusebench.history import schema
from fusebench.history.records import Run, digest
from fusebench.history.shifts import Shift, load_shifts
from fusebench.history.store import Store
from fusebench.history.wording import cause_lines, change_text, move_text, operator_text, shift_summary
from fusebench.render.document import printable
from fusebench.secrets import mask

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
_MAX_LINES = 8
_MAX_LINE_CHARS = 300
_VERDICTS: tuple[AlertKind, ...] = ("failed", "wrong", "not_applied")


@dataclass(frozen=True)
class Alert:
    alert_id: str
    kind: AlertKind | Literal["test"]
    name: str
    title: str
    text: str
    run_id: str | None = None
    run_dir: str | None = None
    report_url: str | None = None
    shift: dict[str, Any] | None = None


class MaybeDelivered(FusebenchError):
    """The message left, and no answer came. Sending it again might tell people twice."""


class RateLimited(FusebenchError):
    """The target limits the rate of messages. This is no fault of the alert."""


def alerts_of(store: Store | None, run: Run) -> list[Alert]:
    """Find a run's bad ending or bad verdicts, and, from the index, the regressions that it revealed."""
    alerts = [
        _regression(shift, run)
        for shift in (load_shifts(store, setup=run.setup) if store else ())
        if shift.status == "open" and any(m.worse and m.found_run_id == run.run_id for m in shift.moves)
    ]
    if store and run.flow == "bisect":
        answered = load_shifts(store, name=run.name)
        alerts += [
            _bisected(shift, run)
            for shift in answered
            if shift.bisected and shift.bisected.run_id == run.run_id
        ]
    for kind in _VERDICTS:
        bad = [item for item in run.comparisons if item.verdict == kind]
        lines = _some([f"{item.variant}: {item.reason or kind}" for item in bad])
        title = f"{bad[0].variant if len(bad) == 1 else f'{len(bad)} variants'}: {kind}"
        if kind == "failed" and run.status == "failed":
            title, lines = "the run failed", [*_some([run.error or "No reason was recorded."]), *lines]
        if lines:
            alerts.append(_alert(f"{kind}:{run.run_id}", kind, run.name, title, lines, run))
    return alerts


def crash_alert(name: str, key: str, reason: str, run: Run | None, kind: AlertKind = "crashed") -> Alert:
    return _alert(f"{kind}:{key}", kind, name, f"the run {kind}", _some([reason]), run)


def _regression(shift: Shift, run: Run) -> Alert:
    worse = [move for move in shift.moves if move.worse]
    lines = [
        *_some([move_text(move) for move in shift.moves]),
        f"Since run {shift.first.first_run_id}.",
        "What changed:" if shift.changes else "Nothing that is recorded about the environment changed.",
        *_some([f"  {change_text(change)}" for change in shift.changes]),
        *(["Operators:"] if shift.operators else []),
        *_some([f"  {operator_text(op)}" for op in shift.operators]),
        *map(mask, cause_lines(shift)),
        f"To accept it as the new normal: fusebench history --accept {shift.shift_id}",
    ]
    title = f"regression in {worse[0].series.label}" + (f" and {len(worse) - 1} more" if worse[1:] else "")
    return _alert(f"regression:{shift.shift_id}", "regression", run.name, title, lines, run, shift)


def _bisected(shift: Shift, run: Run) -> Alert:
    assert shift.bisected
    culprits = ", ".join(commit[:10] for commit in shift.bisected.culprits)
    title = f"regression {shift.shift_id} " + (f"came with {culprits}" if culprits else "has no culprit")
    lines = [*_some([move_text(move) for move in shift.moves]), mask(shift.bisected.reason)]
    return _alert(f"bisected:{shift.shift_id}:{run.run_id}", "bisected", run.name, title, lines, run, shift)


def _some(lines: Sequence[str]) -> list[str]:
    kept = [line[:_MAX_LINE_CHARS] for line in map(mask, lines[:_MAX_LINES])]
    return kept + ([f"  and {len(lines) - _MAX_LINES} more"] if lines[_MAX_LINES:] else [])


def _alert(
    alert_id: str,
    kind: AlertKind,
    name: str,
    title: str,
    lines: Sequence[str],
    run: Run | None,
    shift: Shift | None = None,
) -> Alert:
    place = (
        [f"Report: {run.report_url}" if run.report_url else f"Run: {run.host}:{run.run_dir}"] if run else []
    )
    return Alert(
        alert_id=alert_id,
        kind=kind,
        name=name,
        title=f"fusebench: {name}: {title}",
        text=printable("\n".join([*lines, *place])),
        run_id=run.run_id if run else None,
        run_dir=printable(run.run_dir) if run else None,
        report_url=run.report_url if run else None,
        shift=shift_summary(shift) if shift else None,
    )


def target_key(target: Target) -> str:
    return digest(target.url, target.format, target.block)


def is_posted(store: Store, alert: Alert) -> bool:
    column = schema.alerts.c.alert_id
    return bool(store.connection.scalar(select(column).where(column == alert.alert_id)))


def post(store: Store, alerts: Sequence[Alert], recipients: Mapping[str, Sequence[AlertKind]]) -> None:
    """Queue each alert that is new, for the recipients that want its kind."""
    with store.writing():
        for alert in alerts:
            if is_posted(store, alert):
                continue
            store.connection.execute(
                schema.alerts.insert(), {"alert_id": alert.alert_id, "alert": plain(alert)}
            )
            for target, kinds in recipients.items():
                if alert.kind in kinds:
                    row = {"alert_id": alert.alert_id, "target": target, "state": "waiting", "attempts": 0}
                    store.connection.execute(schema.deliveries.insert(), row)


def deliver(store: Store, senders: Mapping[str, Callable[[Alert], None]]) -> None:
    """Send all that waits. What is refused waits for the next call, up to MAX_ATTEMPTS in all."""
    table = schema.deliveries
    query = select(table.c.alert_id, table.c.target, table.c.attempts, schema.alerts.c.alert)
    query = query.join(schema.alerts, schema.alerts.c.alert_id == table.c.alert_id)
    waiting = store.connection.execute(query.where(table.c.state == "waiting", table.c.target.in_(senders)))
    busy = set()
    for alert_id, target, attempts, stored in waiting.all():
        if target in busy:
            continue
        update = table.update().where(table.c.alert_id == alert_id, table.c.target == target)
        # Claimed before it is sent, so that two workers never both send it.
        claim = update.where(table.c.state == "waiting", table.c.attempts == attempts)
        with store.writing():
            claimed = store.connection.execute(claim.values(state="sent", attempts=attempts + 1)).rowcount
        if not claimed:
            continue
        try:
            senders[target](Alert(**stored))
        except RateLimited as error:
            logger.warning("Alerts wait until after the next run: %s", mask(str(error)))
            busy.add(target)
            with store.writing():
                store.connection.execute(update.values(state="waiting", attempts=attempts))
        except MaybeDelivered as error:
            logger.warning("An alert may not have arrived: %s", mask(str(error)))
        except Exception as error:
            again = attempts + 1 < MAX_ATTEMPTS
            then = "It is tried again after the next run." if again else "It is given up."
            logger.warning("An alert was not delivered: %s %s", mask(str(error)), then)
            with store.writing():
                store.connection.execute(update.values(state="waiting" if again else "given_up"))
