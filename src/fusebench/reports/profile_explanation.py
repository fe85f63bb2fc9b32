"""The part of a benchmark's report that says which operators explain a variant's result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from fusebench.profiles.results import Advice
from fusebench.render.document import Block, Cell, Column, Table, Text
from fusebench.reports import profile_charts as charts
from fusebench.reports import profile_tables as shared
from fusebench.reports.analyze import advice_text
from fusebench.result import Comparison, OperatorSaving

_BRIEF_ROWS, _BRIEF_OTHERS = 6, 2
_NAMED_ROWS = 12
_UNIT = "us a step"
_SIGNED = "+,.1f"
_SAVING = (Column("Saving", _SIGNED, bar=True), Column("Low", _SIGNED), Column("High", _SIGNED))
_TIMES = (Column("Baseline", shared.US), Column("Variant", shared.US))
_ONE_PROFILE = (
    "This run profiled each side once, so these figures hold noise. The verdict rests on the timing."
)


def explanation_blocks(comparison: Comparison, brief: bool = False) -> list[Block]:
    if not (explanation := comparison.explanation):
        return []
    others = _BRIEF_OTHERS if brief else None
    blocks: list[Block] = list(map(Text, explanation.get("main_changes", ())))
    if comparison.operators is None:
        blocks.append(Text(_ONE_PROFILE))
        blocks.append(shared.first_rows(all_operators(comparison), _BRIEF_ROWS if brief else None))
    else:
        named = _named(
            comparison.variant, comparison.operators, explanation, _BRIEF_ROWS if brief else _NAMED_ROWS
        )
        blocks.append(shared.first_rows(named, len(named.rows) if brief else None))
        if not brief:
            parts = [(str(row[0]), -float(row[1] or 0)) for row in named.rows[:-1]]
            blocks += charts.waterfall(
                [explanation["waterfall"][0], *parts, explanation["waterfall"][-1]], _UNIT
            )
    blocks.append(Text(_agreement(explanation)))
    if comparison.operators and not brief:
        blocks.append(replace(all_operators(comparison), title=f"All operators of {comparison.variant}"))
    for table in (replacements(comparison), changed_inputs(comparison)):
        blocks += [shared.first_rows(table, others)] if table.rows else []
    advice = [advice_text(item) for item in msgspec.convert(explanation.get("advice", []), list[Advice])]
    if advice:
        covered = f"Its times are sums over {explanation['advice_steps']} profiled steps."
        blocks += [Text(covered, heading=f"Advice for {comparison.variant}"), *advice[:others]]
    if not explanation["complete"]:
        return [*blocks, *shared.remarks(explanation["notes"], [])]
    return blocks


def _calls(rows: Sequence[Mapping[str, Any]]) -> list[Column]:
    spec = shared.count_format(row[f"{role}_count"] for row in rows for role in ("baseline", "variant"))
    return [Column("Calls before", spec), Column("Calls after", spec)]


def _what(explanation: dict[str, Any]) -> str:
    return f"{'Self time on the host' if explanation['kind'] == 'host' else 'Kernel time'}, in {_UNIT}"


def _named(
    variant: str, operators: Sequence[OperatorSaving], explanation: dict[str, Any], most: int
) -> Table:
    """Tabulate the operators that explain a saving. The rows add up to the measured saving in the last."""
    calls = {row["op_type"]: (row["baseline_count"], row["variant_count"]) for row in explanation["ops"]}
    resolved = [saving for saving in operators if saving.resolved]
    rows: list[list[Cell]] = [
        [saving.op_type, saving.saving_us, saving.ci_low_us, saving.ci_high_us, *calls[saving.op_type]]
        for saving in resolved[:most]
    ]
    if smaller := resolved[most:]:
        rows.append(
            [f"{len(smaller)} smaller changes", sum(saving.saving_us for saving in smaller), *[""] * 4]
        )
    rows.append(["Everything else", explanation["rest_us"], *[""] * 4])
    rows.append(["Measured", explanation["measured_saving_us"], *explanation["measured_ci_us"], "", ""])
    if operators and operators[0].ci_low_us is None:
        finding = "No operator is named, since an interval needs three processes."
    else:
        finding = f"Changes that are larger than the noise: {len(resolved)} of {len(operators)} operators."
    note = f"{_what(explanation)}. {finding} Everything else is the others and the time between operators."
    columns = [Column("Operator"), *_SAVING, *_calls(explanation["ops"])]
    return Table(f"Operators of {variant}", columns, rows, note)


def all_operators(comparison: Comparison) -> Table:
    explanation, savings = (
        comparison.explanation or {},
        {row.op_type: row for row in comparison.operators or ()},
    )
    rows: list[list[Cell]] = []
    for row in explanation.get("ops", ()):
        known = savings.get(row["op_type"])
        saving = None if row["delta_us"] is None else 0.0 - row["delta_us"]
        interval = (known.ci_low_us, known.ci_high_us) if known else (None, None)
        figures = (row[f"{role}_{what}"] for what in ("count", "us") for role in ("baseline", "variant"))
        rows.append(
            [row["op_type"], saving, *interval, *figures, "yes" if known and known.resolved else "no"]
        )
    columns = [
        shared.OPERATOR,
        *_SAVING,
        *_calls(explanation.get("ops", ())),
        *_TIMES,
        Column("Above the noise"),
    ]
    return Table(
        f"Operators of {comparison.variant}", columns, rows, f"{_what(explanation)}." if rows else ""
    )


def by_shape(comparison: Comparison) -> Table:
    found = (comparison.explanation or {}).get("shapes", ())
    keys = ["op_type", "shapes", "saving_us", "ci_low_us", "ci_high_us"]
    keys += [f"{role}_{what}" for what in ("count", "us") for role in ("baseline", "variant")]
    columns = [shared.OPERATOR, Column("Input shapes"), *_SAVING, *_calls(found), *_TIMES]
    note = f"In {_UNIT}. The largest changes within the operators that are above the noise."
    return Table("By input shapes", columns, [[row[key] for key in keys] for row in found], note)


def replacements(comparison: Comparison) -> Table:
    found = (comparison.explanation or {}).get("replacements", ())
    table = shared.replacements_table(found, _UNIT)
    places = [list(dict.fromkeys(row.get("modules", ()))) for row in found]
    if not any(places):
        return table
    where = [
        names[0] + (f" and {len(names) - 1} more" if names[1:] else "") if names else "" for names in places
    ]
    rows = [[*row[:2], place, *row[2:]] for row, place in zip(table.rows, where, strict=True)]
    return replace(
        table, columns=[*table.columns[:2], Column("In the modules named"), *table.columns[2:]], rows=rows
    )


def changed_inputs(comparison: Comparison) -> Table:
    rows = [
        [
            row["op_type"],
            *(
                f"{row[f'{role}_dtype'] or ''} {row[f'{role}_shapes']}".strip()
                for role in ("baseline", "variant")
            ),
        ]
        for row in (comparison.explanation or {}).get("changed_inputs", ())
    ]
    columns = [shared.OPERATOR, Column("Before"), Column("After")]
    return Table("Changed inputs", columns, rows, "The type and shapes of each operator's costliest call.")


def _agreement(explanation: dict[str, Any]) -> str:
    profiled, measured = explanation["profiled_saving_us"], explanation["measured_saving_us"]
    if profiled is None:
        return "The profiles are not whole, so they give no saving."
    (low, high), (least, most) = (
        explanation.get(f"{name}_ci_us", (None, None)) for name in ("profiled", "measured")
    )
    text = f"All operators together save {profiled:+,.1f} {_UNIT}"
    if low is None or least is None:
        return text + ("." if measured is None else f", and the timing {measured:+,.1f}.")
    text += f" (95% interval {low:+,.1f} to {high:+,.1f})"
    if low <= most and least <= high:
        return f"{text}, which agrees with the timing."
    elsewhere = (
        "Python and the profiler's own cost"
        if explanation["kind"] == "host"
        else "the host's work, or in overlap"
    )
    return f"{text}, against {measured:+,.1f} in the timing. The rest lies in {elsewhere}."
