"""What the variant does differently: calls that became others, and operators whose inputs changed."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fusebench.profiles.alignment import FIGURES, align, replacements
from fusebench.profiles.explaining.steps import StepProfile
from fusebench.profiles.results import TypicalStep
from fusebench.profiles.summary import MAX_ALIGNED_CALLS

_FLOATS = {
    "float64": r"double",
    "float32": r"float|DT_FLOAT|FLOAT32",
    "float16": r"c10::Half|(DT_)?FLOAT16",
    "bfloat16": r"c10::BFloat16|(DT_)?BF16|BFLOAT16",
}
_MAIN_SHARE = 0.5


def replaced(
    baseline: Sequence[StepProfile], variant: Sequence[StepProfile], cyclic: bool = False
) -> list[dict[str, Any]]:
    """Find which calls became which. They are matched within their module, where both sides name modules.

    `cyclic` steps are passes of a loop, which the two sides may have cut at different places.
    """
    named = [
        [recording for recording in side if recording.calls["module"].notna().any()]
        for side in (baseline, variant)
    ]
    steps = [_typical(side) for side in (named if all(named) else (baseline, variant))]
    if not all(0 < len(step) <= MAX_ALIGNED_CALLS for step in steps):
        return []
    if cyclic:
        steps = _from_the_same_call(steps)
    common = set.intersection(
        *({above for path in set(step["module"]) for above in _outwards(path)} for step in steps)
    )

    def shared_module(path: str) -> str:
        return next((outer for outer in _outwards(path) if outer in common), "")

    groups = [dict(list(step.groupby([*map(shared_module, step["module"])]))) for step in steps]
    found: dict[tuple[tuple[str, ...], ...], Counter[str]] = defaultdict(Counter)
    places: dict[tuple[tuple[str, ...], ...], list[str]] = defaultdict(list)
    for module in sorted(groups[0].keys() | groups[1].keys()):
        before, after = (_as_step(group.get(module, steps[0][:0])) for group in groups)
        for replacement in replacements(before, after, align(before, after)):
            key = tuple(replacement.before), tuple(replacement.after)
            found[key].update({name: getattr(replacement, name) for name in FIGURES})
            places[key] += [module.rpartition("/")[2]] if module else []
    rows = [
        {"before": list(key[0]), "after": list(key[1]), **figures, "modules": places[key]}
        for key, figures in found.items()
    ]
    return sorted(rows, key=lambda row: -row["saving_us"])


def _from_the_same_call(steps: list[pd.DataFrame]) -> list[pd.DataFrame]:
    keys = [list(zip(step["op_type"], step["shapes"], strict=True)) for step in steps]
    counts = [Counter(side) for side in keys]
    once = next((key for key in keys[0] if counts[0][key] == counts[1][key] == 1), None)
    if once is None:
        return steps
    return [
        step.iloc[np.roll(np.arange(len(step)), -side.index(once))]
        for step, side in zip(steps, keys, strict=True)
    ]


def _outwards(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _typical(recordings: Sequence[StepProfile]) -> pd.DataFrame:
    """Return the commonest sequence of calls, with each call's median time."""
    alike = defaultdict(list)
    for recording in recordings:
        for _, step in recording.calls.groupby("step"):
            alike[tuple(step["op_type"])].append(step)
    steps = max(alike.values(), key=len, default=[recordings[0].calls])
    return steps[0].assign(
        us=np.median([step["us"] for step in steps], axis=0), module=steps[0]["module"].fillna("")
    )


def _as_step(calls: pd.DataFrame) -> TypicalStep:
    return TypicalStep(calls["op_type"].tolist(), calls["shapes"].tolist(), calls["us"].tolist(), 1)


def changed_inputs(baseline: StepProfile, variant: StepProfile) -> list[dict[str, Any]]:
    """List the operators of both sides that spend most of their time on other inputs, costliest first."""
    sides = [
        recording.operators.groupby(["op_type", "shapes", "dtypes"])["us"].sum() / recording.step_count
        for recording in (baseline, variant)
    ]
    own = [side.drop(other.index, errors="ignore") for side, other in zip(sides, sides[::-1], strict=True)]
    rows = []
    for name in sorted(set.intersection(*(set(side.index.get_level_values(0)) for side in own))):
        if own[0][name].sum() > _MAIN_SHARE * sides[0][name].sum():
            before = own[0][name].idxmax()
            # The call that is most like it, which need not be the costliest.
            after = max(own[1][name].index, key=lambda key: (_likeness(before[0], key[0]), own[1][name][key]))
            row = {"op_type": name, "baseline_us": float(sides[0][name].sum())}
            for role, (shapes, dtypes) in (("baseline", before), ("variant", after)):
                row |= {f"{role}_shapes": shapes, f"{role}_dtype": _float_type(dtypes)}
            if any(row[f"baseline_{key}"] != row[f"variant_{key}"] for key in ("shapes", "dtype")):
                rows.append(row)
    return sorted(rows, key=lambda row: -row["baseline_us"])


def _likeness(shapes: str, other: str) -> int:
    return sum(a == b for a, b in zip(re.split("[,;]", shapes), re.split("[,;]", other), strict=False))


def _float_type(dtypes: str) -> str | None:
    kinds = (
        kind
        for name in dtypes.split(";")
        for kind, spelt in _FLOATS.items()
        if re.fullmatch(spelt, name, re.I)
    )
    return next(kinds, None)


def main_changes(rows: Sequence[dict[str, Any]], whole_us: float) -> list[str]:
    """Write a sentence for a change of type, and for one of size, that holds for a good part of the step."""
    shares: Counter[str] = Counter()
    for row in rows:
        if None not in (kinds := (row["baseline_dtype"], row["variant_dtype"])) and kinds[0] != kinds[1]:
            shares[f"computes in {kinds[1]} where the baseline has {kinds[0]}"] += row["baseline_us"]
        sizes = [
            [int(size) for size in re.findall(r"\d+", row[f"{role}_shapes"])]
            for role in ("baseline", "variant")
        ]
        ratios = {new / old for old, new in zip(*sizes, strict=False) if old and old != new}
        if len(sizes[0]) == len(sizes[1]) and len(ratios) == 1:
            shares[
                f"has inputs {ratios.pop():.3g} times as long on one axis, as with another batch size"
            ] += row["baseline_us"]
    return [
        f"The variant {change} ({spent / whole_us:.0%} of the baseline's operator time)."
        for change, spent in shares.most_common()
        if spent > _MAIN_SHARE / 2 * whole_us
    ]
