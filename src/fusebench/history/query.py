"""A filter as a user types it."""

import re
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from typing import get_args

from fusebench.config.jobs import JOBS
from fusebench.errors import InputError, suggest
from fusebench.history.records import utc_text
from fusebench.history.store import Filter, Store
from fusebench.result import VERDICTS, RunStatus

_HOURS = {"h": 1, "d": 24, "w": 168}


def checked(wanted: Filter, store: Store) -> Filter:
    """Put the filter's times in the index's form. A misspelling is refused, not answered with no runs."""
    choices = {"flow": list(JOBS), "status": get_args(RunStatus), "verdict": VERDICTS}
    for key, valid in choices.items():
        typed = getattr(wanted, key)
        if typed is not None and typed not in valid:
            raise InputError(f"--{key} {typed}: not a {key}. {suggest(typed, valid)}")
    if wanted.name is not None and not store.runs(Filter(name=wanted.name), limit=1):
        names = store.names()
        hint = suggest(wanted.name, names) if names else "The history is empty."
        raise InputError(f"No run is named '{wanted.name}'. {hint}")
    return replace(wanted, since=_time(wanted.since, "--since"), until=_time(wanted.until, "--until"))


def _time(typed: str | None, option: str) -> str | None:
    if typed is None:
        return None
    typed = typed.strip()
    if ago := re.fullmatch(r"([0-9]{1,4}) ?([hdw])", typed.lower()):
        return utc_text(datetime.now(timezone.utc) - timedelta(hours=int(ago[1]) * _HOURS[ago[2]]))
    if day := re.fullmatch(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})", typed):
        clock = "23:59:59.999999" if option == "--until" else "00:00"
        moment = f"{day[1]}-{day[2]:0>2}-{day[3]:0>2}T{clock}"
    else:
        moment = typed
    try:
        return utc_text(moment)
    except InputError:
        raise InputError(f"{option} {typed}: expected 2026-03-01, 2026-03-01T08:00, 12h, 7d or 2w.") from None
