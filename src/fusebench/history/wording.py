"""A shift in words and as JSON, the same for alerts, the terminal and the trend page."""

import re
from typing import Any

from fusebench.files import plain
from fusebench.history.causes import bisect_command, environment_changes
from fusebench.history.changes import FactChange, OperatorChange
from fusebench.history.series import Metric
from fusebench.history.shifts import Move, Shift

_MOST_NAMES = 4


def value_text(metric: Metric, value: float) -> str:
    if metric == "latency_s":
        return f"{value:,.3f} s" if value >= 1 else f"{value * 1e3:#.4g} ms"
    if metric == "peak_memory_bytes":
        return f"{value / 2**20:,.1f} MiB"
    return f"{value:+.1f}%" if metric == "improvement_pct" else f"{value:.2e}"


def move_text(move: Move) -> str:
    metric = move.series.metric
    unit = " points" if metric == "improvement_pct" else "%"
    size = "" if move.change_pct is None else f"{move.change_pct:+,.1f}{unit}, "
    levels = f"{value_text(metric, move.before)} -> {value_text(metric, move.after)}"
    return f"{move.series.label}: {levels} ({size}noise {move.noise_pct:.1f}%)"


def change_text(change: FactChange) -> str:
    return f"{change.what}: {_short(change.before)} -> {_short(change.after)}"


def _short(fact: str | None) -> str:
    if fact is None:
        return "(none)"
    return fact[:12] if re.fullmatch("[0-9a-f]{40,64}", fact) else fact


def operator_text(op: OperatorChange) -> str:
    return f"{op.op_type}: {op.before_us:,.1f} -> {op.after_us:,.1f} us a step"


def cause_lines(shift: Shift) -> list[str]:
    """Say whether the code or the environment changed, and how to find the commit."""
    code, lines = shift.code, []
    if code and shift.cause == "environment":
        names = [change.what for change in environment_changes(shift.changes)]
        listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
        lines.append(
            f"The environment changed ({listed}) and the code did not: it is still {_short(code.bad)}."
        )
    elif shift.cause == "both":
        lines.append("Both the code and the environment changed. A bisection runs in today's environment.")
    if code and code.uncommitted:
        lines.append("The working tree had uncommitted changes, which a bisection leaves out.")
    if shift.bisected:
        lines.append(f"Bisected in {shift.bisected.run_id}: {shift.bisected.status}. {shift.bisected.reason}")
    elif code and shift.slowed is not None:
        lines.append(f"To find the commit: {bisect_command(code, shift.slowed)}")
    return lines


def _bisect_summary(shift: Shift) -> dict[str, Any] | None:
    if shift.code is None or shift.slowed is None:
        return None
    return {
        "good": shift.code.good,
        "bad": shift.code.bad,
        "variant": shift.slowed or None,
        "command": bisect_command(shift.code, shift.slowed),
        "result": plain(shift.bisected),
    }


def shift_summary(shift: Shift) -> dict[str, Any]:
    moves = [plain(move.series) | plain(move) | {"change_pct": move.change_pct} for move in shift.moves]
    return {
        "shift_id": shift.shift_id,
        "name": shift.name,
        "device": shift.device,
        "status": shift.status,
        "first_run_id": shift.first.first_run_id,
        "started_at": shift.first.started_at,
        "accepted_at": shift.accepted_at,
        "moves": [{key: value for key, value in move.items() if key != "series"} for move in moves],
        "changes": plain(shift.changes),
        "operators": plain(shift.operators),
        "cause": shift.cause,
        "bisect": _bisect_summary(shift),
    }
