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
from fusebench.profiles.explaining.changes import changed_inputs, main_changes, replaced
from fusebench.profiles.explaining.savings import Sides, savings
from fusebench.profiles.explaining.steps import StepProfile, advice_on
from fusebench.result import Ceiling, OperatorSaving

_MOST_ADVICE = 5
_MOST_SHAPES = 200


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
    firsts = [bench.run_dir / first.folder for first, *_ in own]
    _keep(bench, sides, firsts)
    loops_us = [
        side.launcher.loop_us(side, step_s)
        for side, step_s in zip(sides, (timed.gain.baseline_s, timed.gain.variant_s), strict=True)
    ]
    try:
        rounds = read_rounds(bench, sides, recordings, loops_us)
        advice, advice_steps = advice_on(firsts[1], loops_us[1])
    except FusebenchError as error:
        return Explained(warnings=[f"No operators explain the result. {error}"])
    operators, explanation = _explanation(rounds, timed, cyclic=any(loops_us))
    advised = {"advice": msgspec.to_builtins(advice[:_MOST_ADVICE]), "advice_steps": advice_steps}
    page = str(Path("operators", safe_name(actual.side.name), runs.HTML))
    ceiling = _ceiling(rounds, explanation)
    # The timing has shown that the gain reaches beyond those modules.
    if ceiling and ceiling.most_gain_pct < (timed.gain.ci_low_pct or 0):
        ceiling = None
    return Explained(operators, explanation | advised, ceiling, page)


def _keep(bench: Bench, sides: Sequence[Side], folders: Sequence[Path]) -> None:
    """Keep each side's first profile for the user. The report never compares the two by themselves."""
    for side, folder in zip(sides, folders, strict=True):
        if not (kept := bench.run_dir / "profiles" / safe_name(side.name)).exists():
            shutil.copytree(folder, kept)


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
        "shapes": _by_shape(rounds, [operator.op_type for operator in named], gain.uneven),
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


def _by_shape(rounds: Sequence[Sides], named: Sequence[str], uneven: bool) -> list[dict[str, Any]]:
    """Split the savings of the named operators by their inputs' shapes, largest first."""

    def split(recordings: Sequence[StepProfile]) -> list[StepProfile]:
        tables = (profile.operators[profile.operators["op_type"].isin(named)] for profile in recordings)
        return [
            replace(
                profile,
                operators=table.assign(op_type=[*map("\n".join, table[["op_type", "shapes"]].values)]),
            )
            for profile, table in zip(recordings, tables, strict=True)
        ]

    if not named:
        return []
    found = savings([(split(before), split(after)) for before, after in rounds], uneven)
    return [
        row.model_dump()
        | found.means.loc[row.op_type].to_dict()
        | dict(zip(("op_type", "shapes"), row.op_type.rsplit("\n", 1), strict=True))
        for row in found.operators[:_MOST_SHAPES]
    ]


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
