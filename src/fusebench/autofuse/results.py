"""From measurements to findings, and from findings to the keys of result.json."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.autofuse.operators import DISABLED, ENABLED, WHOLE_MODEL, Check, Finding, Operator, Timing
from fusebench.files import read_json, to_json, write_text
from fusebench.measure.statistics import MIN_ROUNDS, Estimate, estimate, round_ratio
from fusebench.measure.verdict import speed_reason, speed_verdict
from fusebench.result import AutofuseResult

SAMPLES = "samples.json"

Rounds = Sequence[Sequence[float]]
"""One side's values, a list for each fresh process."""


def judge_passes(operator: Operator, times_us: Mapping[str, Rounds], min_effect_pct: float) -> Finding:
    """Judge a number of passes that was fixed beforehand, so that the one test has all of the 5%."""
    ratios = [
        round_ratio([value / 1e6 for value in off], [value / 1e6 for value in on])
        for off, on in zip(times_us[DISABLED], times_us[ENABLED], strict=True)
    ]
    return judge_gain(
        operator, estimate(ratios, MIN_ROUNDS, last=True), min_effect_pct, "Raise replay.passes."
    )


def judge_gain(operator: Operator, gain: Estimate, min_effect_pct: float, remedy: str) -> Finding:
    """Make a finding from a gain. `remedy` says what would settle an inconclusive result."""
    verdict, reason = speed_verdict(gain, min_effect_pct), speed_reason(gain, min_effect_pct, remedy)
    return Finding(
        operator, verdict, reason, gain, Timing(1e6 * gain.baseline_s), Timing(1e6 * gain.variant_s)
    )


def store_samples(run_dir: Path, samples_us: Mapping[str, Mapping[str, Rounds]]) -> None:
    """Add raw durations, by operator, side and process."""
    path = run_dir / SAMPLES
    known = read_json(path)["durations_us"] if path.exists() else {}
    write_text(path, to_json({"version": 1, "durations_us": {**known, **samples_us}}))


def with_check(finding: Finding, check: Check) -> Finding:
    """Add a check to a finding. A wrong output outranks any speed, but not a failure to measure."""
    if check.accuracy == "failed" and finding.verdict not in (None, "failed", "not_applied"):
        return replace(finding, verdict="wrong", reason=check.reason, check=check)
    return replace(finding, check=check)


def store_findings(run_dir: Path, findings: list[Finding]) -> list[Finding]:
    """Store all that is known so far, so that a later stage's failure loses nothing."""
    rows = sorted(map(_row, findings), key=lambda row: row["name"])
    operators = [row for row in rows if row["name"] != WHOLE_MODEL]
    whole = [row for row in rows if row["name"] == WHOLE_MODEL]
    comparisons = [_comparison(row) for row in operators + whole if row["verdict"]]
    # As rows, so that keys which mean nothing to an operator stay out of the file.
    runs.merge_result(run_dir, AutofuseResult, {"comparisons": comparisons})
    with runs.edit_result(run_dir, AutofuseResult) as result:
        result.totals, result.operators = _totals(operators), operators
        result.whole_model = whole[0] if whole else None
    return findings


def _row(finding: Finding) -> dict[str, Any]:
    gain, off, on = finding.gain, finding.disabled, finding.enabled
    return {
        "name": finding.operator.name,
        "verdict": finding.verdict,
        "reason": finding.reason,
        "improvement_pct": gain and gain.improvement_pct,
        "ci_low_pct": gain and gain.ci_low_pct,
        "ci_high_pct": gain and gain.ci_high_pct,
        "processes": gain and gain.rounds,
        "disabled": off,
        "enabled": on,
        "duration_ratio": on.duration_us / off.duration_us if off and on else None,
        "saved_us": off.duration_us - on.duration_us if off and on else None,
        "check": finding.check,
        "nodes": finding.operator.nodes,
    }


def _comparison(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "variant": row["name"],
        "verdict": row["verdict"],
        "reason": row["reason"],
        "accuracy": row["check"].accuracy,
        **{key: row[key] for key in ("improvement_pct", "ci_low_pct", "ci_high_pct")},
        "baseline_latency_s": row["disabled"] and row["disabled"].duration_us / 1e6,
        "variant_latency_s": row["enabled"] and row["enabled"].duration_us / 1e6,
    }


def _totals(rows: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """Sum one call of each operator. A wrong output wins nothing, so it is left out."""
    timed = [row for row in rows if row["saved_us"] is not None and row["verdict"] != "wrong"]

    def saved_by(*verdicts: str) -> float:
        return math.fsum(row["saved_us"] for row in timed if row["verdict"] in verdicts)

    sums = {
        "disabled_us": math.fsum(row["disabled"].duration_us for row in timed),
        "enabled_us": math.fsum(row["enabled"].duration_us for row in timed),
        "won_us": saved_by("faster"),
        "lost_us": 0.0 - saved_by("slower"),
        "undecided_us": saved_by("equivalent", "inconclusive"),
        "net_saved_us": math.fsum(row["saved_us"] for row in timed),
    }
    return {"operators": len(timed), **{key: value if timed else None for key, value in sums.items()}}
