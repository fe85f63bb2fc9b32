"""A run's comparisons as plain tables: for a program, and as CSV files beside its reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fusebench.files import atomic
from fusebench.render.document import printable
from fusebench.result import MetricGain, OperatorSaving

_PLACE = ("cell", "model", "dtype", "size")
_FIGURES = (
    "verdict",
    "accuracy",
    "deciding_metric",
    "improvement_pct",
    "ci_low_pct",
    "ci_high_pct",
    "reason",
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t")


def result_frames(comparisons: Sequence[Mapping[str, Any]]) -> dict[str, pd.DataFrame]:
    """Tabulate the `comparisons` that `--json` prints. A swept parameter gets a column."""
    keys = [
        {key: comparison[key] for key in _PLACE if key in comparison}
        | {f"sweep_{key}": value for key, value in (comparison.get("swept") or {}).items()}
        | {"variant": comparison["variant"]}
        for comparison in comparisons
    ]
    named = list(dict.fromkeys(key for row in keys for key in row)) or ["variant"]
    rows = list(zip(keys, comparisons, strict=True))
    # A metric has a key `variant` of its own.
    sides = {"baseline": "baseline_value", "variant": "variant_value"}
    metrics = [
        key | {"metric": name} | {sides.get(field, field): value for field, value in (metric or {}).items()}
        for key, comparison in rows
        for name, metric in (comparison.get("metrics") or {}).items()
    ]
    figures = [key | {name: comparison.get(name) for name in _FIGURES} for key, comparison in rows]
    operators = [key | row for key, comparison in rows for row in comparison.get("operators") or ()]
    return {
        "comparisons": pd.DataFrame(figures, columns=[*named, *_FIGURES]),
        "metrics": pd.DataFrame(
            metrics,
            columns=[*named, "metric", *(sides.get(field, field) for field in MetricGain.model_fields)],
        ),
        "operators": pd.DataFrame(operators, columns=[*named, *OperatorSaving.model_fields]),
    }


def write_csv(comparisons: Sequence[Mapping[str, Any]], run_dir: Path) -> None:
    for name, frame in result_frames(comparisons).items():
        with atomic(run_dir / f"{name}.csv") as partial:
            # With the mark that makes Excel read UTF-8.
            frame.map(_inert).to_csv(partial, index=False, encoding="utf-8-sig")


def _inert(value: object) -> object:
    if not isinstance(value, str):
        return value
    return "'" * value.startswith(_FORMULA_STARTS) + printable(value)
