"""Recording a run that has ended, and telling people. No fault here may fail or lose the run."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from prefect.blocks.core import Block
from prefect.blocks.system import Secret
from prefect.events import emit_event

from fusebench import runs
from fusebench.config.history import AlertKind, HistorySettings, Target, load_settings
from fusebench.errors import FusebenchError, InputError
from fusebench.files import plain
from fusebench.history import alerts, webhooks
from fusebench.history.alerts import Alert
from fusebench.history.indexing import catch_up, index_run
from fusebench.history.records import Run, read_run
from fusebench.history.retention import prune
from fusebench.history.store import Store, open_outbox, open_store
from fusebench.service.bisections import start_bisection
from fusebench.service.faults import tolerated

logger = logging.getLogger(__name__)

_EVENTS = "prefect-events"
_OUTBOX = "outbox.db"


def record_run(run_dir: Path) -> None:
    """Index a run, raise its alerts and apply the retention rule. Calling it again repeats no alert."""

    def find(store: Store | None, settings: HistorySettings) -> list[Alert]:
        run = _run(store, run_dir, settings)
        if store and settings.retention:
            with tolerated("Old traces were not deleted"):
                prune(store, settings.retention, run.name)
        raised = alerts.alerts_of(store, run)
        for alert in raised:
            with tolerated("The regression's bisection was not started"):
                start_bisection(alert, run_dir)
        return raised

    _tell(find)


def notify_crashed(
    name: str, key: str, reason: str, run_dir: Path | None = None, kind: AlertKind = "crashed"
) -> None:
    """Tell of a run that could not record its own end, once for each `key`, however many callers find it."""

    def find(store: Store | None, settings: HistorySettings) -> list[Alert]:
        run = None
        with tolerated("The crashed run was not indexed"):
            run = _run(store, run_dir, settings) if run_dir else None
        return [alerts.crash_alert(name, key, reason, run, kind)]

    _tell(find)


def _run(store: Store | None, run_dir: Path, settings: HistorySettings) -> Run:
    return index_run(store, run_dir, settings) if store else read_run(run_dir)[0]


def _tell(find: Callable[[Store | None, HistorySettings], list[Alert]]) -> None:
    """Send alerts through the index, or else this machine's outbox, or on a full disk from memory."""
    outbox = runs.home() / _OUTBOX
    with tolerated("The history was not brought up to date, and nobody was told of the run"):
        settings = load_settings()
        with (
            tolerated("The run is safe in its folder, but the history was not brought up to date"),
            open_store(settings) as store,
        ):
            raised = find(store, settings)
            if outbox.exists():
                # The runs that ended while the index was out of reach.
                catch_up(store, settings)
                with (
                    tolerated("The alerts that wait on this machine were not sent"),
                    open_outbox(outbox) as spare,
                ):
                    raised = [alert for alert in raised if not alerts.is_posted(spare, alert)]
                    _notify(spare, [], settings)
            _notify(store, raised, settings)
            return
        raised = find(None, settings)
        with suppress(FusebenchError, OSError), open_outbox(outbox) as spare:
            _notify(spare, raised, settings)
            return
        with open_outbox(None) as spare:
            _notify(spare, raised, settings)


def _notify(store: Store, raised: Sequence[Alert], settings: HistorySettings) -> None:
    senders: dict[str, Callable[[Alert], None]] = {_EVENTS: _emit}
    recipients: dict[str, list[AlertKind]] = {_EVENTS: list(get_args(AlertKind))}
    for target in settings.notify:
        key = alerts.target_key(target)
        senders[key] = partial(_send, target)
        recipients.setdefault(key, []).extend(target.on)
    for alert in raised:
        if alert.kind == "regression":
            logger.warning("%s\n%s", alert.title, alert.text)
    alerts.post(store, raised, recipients)
    alerts.deliver(store, senders)


def _emit(alert: Alert) -> None:
    resource = {"prefect.resource.id": f"fusebench.job.{alert.name}", "prefect.resource.name": alert.name}
    emit_event(f"fusebench.{alert.kind}", resource, payload=plain(alert))


def _send(target: Target, alert: Alert) -> None:
    if not target.block:
        webhooks.send(target, alert, _load_secret)
        return
    block: Any = Block.load(target.block, _sync=True)  # type: ignore[call-arg]
    if not hasattr(block, "notify"):
        raise InputError(f"notify.block: {target.block} is not a notification block.")
    try:
        with block.raise_on_failure():
            block.notify(body=alert.text, subject=alert.title)
    except Exception as error:
        # A block's own message may quote its address, key and all.
        raise FusebenchError(
            f"The block {target.block} could not send it ({type(error).__name__})."
        ) from None


def _load_secret(name: str) -> str:
    return str(Secret.load(name, _sync=True).get())  # type: ignore[call-arg,union-attr]
