"""What the history keeps of a run, read from its folder."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.errors import InputError
from fusebench.files import read_json
from fusebench.render.document import printable
from fusebench.secrets import mask_data

_MAX_OPS = 200
# The keys of a benchmark's or an autofuse run's config that can move a figure.
_SETTINGS = ("env", "measure", "replay", "model", "capture", "whole_graph", "subgraph_dir", "dump_path")


@dataclass(frozen=True)
class IndexedComparison:
    variant: str
    verdict: str | None = None
    reason: str | None = None
    improvement_pct: float | None = None
    ci_low_pct: float | None = None
    ci_high_pct: float | None = None
    baseline_latency_s: float | None = None
    variant_latency_s: float | None = None
    baseline_peak_memory_bytes: float | None = None
    variant_peak_memory_bytes: float | None = None
    relative_l2: float | None = None


@dataclass(frozen=True)
class Run:
    run_id: str
    name: str
    flow: str
    status: str
    started_at: str
    """In UTC, always with microseconds, so that the texts sort as the times do."""
    run_dir: str
    setup: str
    """Equal for runs of one name, device and workload. Only these are compared."""
    host: str | None = None
    device: str | None = None
    commit: str | None = None
    error: str | None = None
    report_url: str | None = None
    facts: dict[str, str] = field(default_factory=dict)
    """All else that may explain a shift: host, commit, driver, versions, settings."""
    comparisons: tuple[IndexedComparison, ...] = ()


@dataclass(frozen=True)
class OpTimes:
    """One operator's microseconds in a step, on each side of a comparison."""

    baseline_us: float | None
    variant_us: float | None


Operators = dict[str, dict[str, OpTimes]]
"""By variant, then by operator."""


def read_run(run_dir: Path) -> tuple[Run, Operators]:
    stored = runs.read_result(run_dir)
    keys = ("run_id", "name", "flow", "status", "started_at", "host", "device", "error", "report_url")
    # The id, the name and the time identify the run, so they are taken as they are.
    head = {key: _text(stored.get(key)) for key in keys}
    result = mask_data({key: stored.get(key) for key in ("error", "fingerprint", "source", "workload")})
    run_id, name, flow, started_at = head["run_id"], head["name"], head["flow"], head["started_at"]
    if not (run_id and name and flow and started_at):
        raise InputError(f"{run_dir / runs.RESULT}: run_id, name, flow or started_at is missing.")
    config = _mapping(mask_data(read_json(run_dir / runs.CONFIG)) if (run_dir / runs.CONFIG).exists() else {})
    # A suite repeats its cells' verdicts, and each cell is a run of its own.
    listed = stored.get("comparisons") if flow != "suite" else None
    compared = {_text(item.get("variant")) or "": item for item in _mappings(listed)}
    rows = _mappings(stored.get("operators")) + _mappings([stored.get("whole_model")])
    checks = {_text(row.get("name")): row.get("check") for row in rows}
    workload = {key: _mapping(result["workload"]).get(key) for key in ("kind", "model", "params")}
    source = _mapping(result["source"])
    # `device` may be just npu:0, which is another chip on another machine.
    device = _text(_mapping(result["fingerprint"]).get("device_name")) or head["device"]
    run = Run(
        run_id=run_id,
        name=name,
        flow=flow,
        status=head["status"] or "running",
        started_at=utc_text(started_at, str(run_dir / runs.RESULT)),
        run_dir=str(run_dir.absolute()),
        setup=digest(name, flow, device, workload, _own_model(config)),
        host=head["host"],
        device=device,
        commit=_text(source.get("commit")),
        error=_text(result["error"]),
        report_url=head["report_url"],
        facts=_facts(stored, result, config),
        comparisons=tuple(
            _comparison(variant, item, checks.get(variant)) for variant, item in compared.items()
        ),
    )
    return run, {variant: _operators(item.get("explanation")) for variant, item in compared.items()}


def _own_model(config: Mapping[str, Any]) -> list[object]:
    """Describe the user's function or script and its sizes, but not its folder, which may differ."""
    workload, model, capture = (_mapping(config.get(key)) for key in ("workload", "model", "capture"))
    code = (workload.get("factory"), model.get("factory"), capture.get("script"))
    sizes = [model.get(key) for key in ("saved_model", "signature", "inputs", "params")]
    names = [Path(_text(entry) or "").name for entry in code]
    # Only where they are set, so that a series goes on from the releases that lacked them.
    metric = _mapping(config.get("measure")).get("metric")
    newer = filter(None, [workload.get("ranks"), metric != "latency_s" and metric])
    return [config.get("engine"), *names, *sizes, capture.get("args"), *newer]


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def utc_text(moment: str | datetime, origin: str = "time") -> str:
    try:
        time = datetime.fromisoformat(moment.replace("Z", "+00:00")) if isinstance(moment, str) else moment
        time = time if time.tzinfo else time.replace(tzinfo=timezone.utc)
        return time.astimezone(timezone.utc).isoformat(timespec="microseconds")
    except (ValueError, OverflowError):
        raise InputError(f"{origin}: '{moment}' is not a time such as 2026-03-01T08:00.") from None


def _facts(stored: Mapping[str, Any], result: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    source, workload = _mapping(result["source"]), _mapping(result["workload"])
    variants = {str(variant.get("name")): variant for variant in _mappings(config.get("variants"))}
    facts = {
        "host": stored.get("host"),
        "device": stored.get("device"),
        "fusebench": stored.get("fusebench_version"),
        **_mapping(result["fingerprint"]),
        "commit": source.get("commit"),
        "source": {key: value for key, value in source.items() if key != "commit"},
        "workload": {
            **{key: workload.get(key) for key in ("kind", "model", "params")},
            **{key: _mapping(config.get("workload")).get(key) for key in ("factory", "env")},
        },
        **{key: config.get(key) for key in _SETTINGS},
        "interpreter": config.get("python"),
        "health": {key: _mapping(stored.get("health")).get(key) or None for key in ("shared", "hot")},
        "variants": {name: {**variant, "name": None} for name, variant in variants.items()},
    }
    if bisect := _mapping(stored.get("bisect")):
        culprits = bisect.get("culprits")
        facts["bisect"] = bisect | {
            "culprits": " ".join(map(str, culprits)) if isinstance(culprits, list) else None
        }
    return _flattened(facts)


def _flattened(data: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in data.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif value is not None and value != []:
            text = value if isinstance(value, str) else json.dumps(_without_blanks(value), ensure_ascii=False)
            flat[printable(f"{prefix}{key}")] = printable(text)
    return flat


def _without_blanks(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_blanks(item) for key, item in value.items() if item not in (None, [], {})}
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value


def _comparison(variant: str, item: Mapping[str, Any], check: object) -> IndexedComparison:
    """Read one comparison for the index. `check` is where an autofuse run keeps an operator's error."""
    figures = [
        name for name in IndexedComparison.__dataclass_fields__ if name.endswith(("_pct", "_s", "_bytes"))
    ]
    return IndexedComparison(
        variant=variant,
        verdict=_text(item.get("verdict")),
        reason=_text(mask_data(item.get("reason"))),
        relative_l2=_number(_mapping(item.get("accuracy_detail") or check).get("relative_l2")),
        **{name: _number(item.get(name)) for name in figures},
    )


def _operators(explanation: object) -> dict[str, OpTimes]:
    ops = {
        _text(op.get("op_type")) or "": OpTimes(
            _number(op.get("baseline_us", op.get("baseline_total_us"))),
            _number(op.get("variant_us", op.get("variant_total_us"))),
        )
        for op in _mappings(_mapping(explanation).get("ops"))
    }
    largest = sorted(ops.items(), key=lambda op: -max(op[1].baseline_us or 0, op[1].variant_us or 0))
    return dict(largest[:_MAX_OPS])


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _mappings(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(value: object) -> str | None:
    # PostgreSQL stores neither NUL nor half a surrogate pair.
    return printable(value) if isinstance(value, str) else None


def _number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if abs(value) < 1e300 else None
