"""Which operators explain a variant's gain, and what to try next."""

import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from fusebench import runs
from fusebench.benchmark.bench import Bench
from fusebench.benchmark.inspection import Inspection
from fusebench.benchmark.profiling import Recording, read_rounds
from fusebench.benchmark.timing import Timed
from fusebench.errors import FusebenchError
from fusebench.files import safe_name
from fusebench.measure.side import Side
from fusebench.profiles import results
from fusebench.profiles.comparison import compare_analyses
from fusebench.profiles.explaining.changes import changed_inputs, main_changes, replaced
from fusebench.profiles.explaining.savings import Sides, savings
from fusebench.profiles.explaining.steps import StepProfile, advice_on
from fusebench.profiles.sides import ProfileSide, read_side
from fusebench.result import Ceiling, OperatorSaving

_MOST_ADVICE = 5


@dataclass(frozen=True)
class Explained:
    """It is stored for `--resume`, so every field must go through JSON and back."""

    operators: list[OperatorSaving] | None = None
    explanation: dict[str, Any] | None = None
    ceiling: Ceiling | None = None
    page: str | None = None
    warnings: list[str] = field(default_factory=list)


def explain(
    bench: Bench, reference: Inspection, actual: Inspection, timed: Timed, recordings: Sequence[Recording]
) -> Explained:
    sides = (reference.side, actual.side)
    own = [[recording for recording in recordings if recording.side == side.name] for side in sides]
    if not all(own):
        return Explained()
    page, firsts = None, [bench.run_dir / first.folder for first, *_ in own]
    loops_us = [
        side.launcher.loop_us(side, step_s)
        for side, step_s in zip(sides, (timed.gain.baseline_s, timed.gain.variant_s), strict=True)
    ]
    try:
        page, notes = _compare_in_full(bench, sides, firsts)
        rounds = read_rounds(bench, sides, recordings, loops_us)
        advice, advice_steps = advice_on(firsts[1], loops_us[1])
    except FusebenchError as error:
        return Explained(page=page, warnings=[f"No operators explain the result. {error}"])
    operators, explanation = _explanation(rounds, timed, cyclic=any(loops_us))
    advised = {"advice": msgspec.to_builtins(advice[:_MOST_ADVICE]), "advice_steps": advice_steps}
    return Explained(operators, explanation | advised | {"notes": notes}, _ceiling(rounds, explanation), page)


def _compare_in_full(bench: Bench, sides: Sequence[Side], folders: Sequence[Path]) -> tuple[str, list[str]]:
    """Keep each side's first profile, and compare the two as `compare` does."""
    for side, folder in zip(sides, folders, strict=True):
        if not (kept := bench.run_dir / "profiles" / safe_name(side.name)).exists():
            shutil.copytree(folder, kept)
    out = Path("operators", safe_name(sides[1].name))
    analyses = [
        read_side(ProfileSide(role, folder, steps=None), bench.run_dir / out)
        for role, folder in zip(("baseline", "variant"), folders, strict=True)
    ]
    for analysis, side in zip(analyses, sides, strict=True):
        analysis.source = str(bench.run_dir / "profiles" / safe_name(side.name))
        for device in analysis.devices:
            device.source = analysis.source
            device.step_count = device.step_count or side.launcher.profiled_steps(bench.config.profile)
    comparison = compare_analyses(*analyses)
    results.save(comparison, bench.run_dir / out / results.COMPARISON)
    return str(out / runs.HTML), comparison.gaps + comparison.notes


def _explanation(
    rounds: Sequence[Sides], timed: Timed, cyclic: bool
) -> tuple[list[OperatorSaving], dict[str, Any]]:
    found, gain = savings(rounds, timed.gain.uneven), timed.gain
    baseline, variant = ([recording for sides in rounds for recording in sides[at]] for at in (0, 1))
    baseline_us, variant_us = 1e6 * gain.baseline_s, 1e6 * gain.variant_s
    named = [operator for operator in found.operators if operator.resolved]
    rest_us = baseline_us - variant_us - sum(operator.saving_us for operator in named)
    inputs = changed_inputs(baseline[0], variant[0])
    explanation = {
        "kind": baseline[0].kind,
        "complete": True,
        "processes": len(rounds),
        "steps": sum(recording.step_count for recording in baseline),
        "ops": [
            {
                "op_type": operator.op_type,
                **found.means.loc[operator.op_type].to_dict(),
                "delta_us": 0.0 - operator.saving_us,
            }
            for operator in found.operators
        ],
        "replacements": replaced(baseline, variant, cyclic),
        "changed_inputs": inputs,
        "main_changes": main_changes(inputs, baseline[0].operators["us"].sum() / baseline[0].step_count),
        "waterfall": [
            ["Baseline", baseline_us],
            *([operator.op_type, -operator.saving_us] for operator in named),
            ["Everything else", -rest_us],
            ["Variant", variant_us],
        ],
        "measured_saving_us": baseline_us - variant_us,
        "measured_ci_us": [
            pct if pct is None else baseline_us * pct / 100 for pct in (gain.ci_low_pct, gain.ci_high_pct)
        ],
        "profiled_saving_us": found.total.saving_us,
        "profiled_ci_us": [found.total.ci_low_us, found.total.ci_high_us],
        "unexplained_us": baseline_us - variant_us - found.total.saving_us,
        "rest_us": rest_us,
        "phases": {name: _phase(rounds, name, gain.uneven) for name in baseline[0].phases},
    }
    for role, recordings in (("baseline", baseline), ("variant", variant)):
        # Ranges round every module would lengthen both.
        plain = [
            recording for recording in recordings if recording.calls["module"].isna().all()
        ] or recordings
        explanation[f"{role}_step_us"] = _median([recording.step_us for recording in plain])
        explanation[f"{role}_target_us"] = _median([recording.target_us for recording in plain])
    return found.operators, explanation


def _phase(rounds: Sequence[Sides], name: str, uneven: bool) -> dict[str, Any]:
    """Explain one part of a step, such as its backward pass, by its operators."""

    def within(recordings: Sequence[StepProfile]) -> list[StepProfile]:
        return [
            replace(recording, operators=recording.phases.get(name, recording.operators[:0]))
            for recording in recordings
        ]

    found = savings([(within(before), within(after)) for before, after in rounds], uneven)
    operators = [
        operator.model_dump() | found.means.loc[operator.op_type].to_dict() for operator in found.operators
    ]
    return {"total": found.total.model_dump(), "operators": operators}


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _ceiling(rounds: Sequence[Sides], explanation: dict[str, Any]) -> Ceiling | None:
    target_us, step_us = explanation["baseline_target_us"], explanation["baseline_step_us"]
    if not (target_us and step_us):
        return None
    backward_us = statistics.median(
        recording.backward_us for recordings, _ in rounds for recording in recordings
    )
    return Ceiling(
        baseline_us=target_us,
        variant_us=explanation["variant_target_us"],
        most_gain_pct=min(100, 100 * (target_us + backward_us) / step_us),
        backward_us=backward_us or None,
    )
