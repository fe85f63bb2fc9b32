"""The tables of a benchmark's reports."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusebench.files import to_json
from fusebench.render.document import Cell, Column, Table, gain_columns
from fusebench.reports.benchmark_charts import StoredRound
from fusebench.result import BenchmarkResult, Comparison
from fusebench.worker.readings import LATENCY

_MILLISECONDS = 1e3
_MEGABYTES = 2**-20
_BRIEF_SHAPES = 10


def _in(unit: float, value: float | None) -> float | None:
    return None if value is None else value * unit


def verdicts(comparisons: Sequence[Comparison], title: str = "Verdicts") -> Table:
    columns = [
        Column("Variant"),
        Column("Verdict", toned=True),
        *gain_columns("+.2f"),
        Column("Baseline ms", ",.3f"),
        Column("Variant ms", ",.3f"),
        Column("Accuracy", toned=True),
    ]
    rows = [
        [
            comparison.variant,
            comparison.verdict,
            comparison.improvement_pct,
            comparison.ci_low_pct,
            comparison.ci_high_pct,
            _in(_MILLISECONDS, comparison.baseline_latency_s),
            _in(_MILLISECONDS, comparison.variant_latency_s),
            comparison.accuracy,
        ]
        for comparison in comparisons
    ]
    others = [
        f"{comparison.variant}: {comparison.deciding_metric}"
        for comparison in comparisons
        if comparison.deciding_metric != LATENCY
    ]
    note = (
        f"The times are a step's. The gain is in the metric that decides ({', '.join(others)})."
        if others
        else ""
    )
    return Table(title, columns, rows, note)


def shapes(comparisons: Sequence[Comparison], brief: bool = False) -> Table:
    """The brief form keeps the shapes that gain least."""
    found = [(own.variant, shape) for own in comparisons if len(own.shapes) > 1 for shape in own.shapes]
    note = "The times are of one call. Each shape's interval holds for that shape alone."
    if brief and len(found) > _BRIEF_SHAPES:
        note = f"The {_BRIEF_SHAPES} of {len(found)} shapes that gain least. The times are of one call."
        found = sorted(found, key=lambda pair: pair[1].improvement_pct)[:_BRIEF_SHAPES]
    named, held_out = len(comparisons) > 1, any(shape.unseen for _, shape in found)
    columns = [
        *[Column("Variant")] * named,
        Column("Shape"),
        Column("Inputs", ",d"),
        Column("Verdict", toned=True),
        *gain_columns(),
        Column("Baseline ms", ",.3f"),
        Column("Variant ms", ",.3f"),
        *[Column("The search saw it")] * held_out,
    ]
    rows: list[list[Cell]] = [
        [
            *[variant] * named,
            shape.shape,
            shape.inputs,
            shape.verdict,
            shape.improvement_pct,
            shape.ci_low_pct,
            shape.ci_high_pct,
            _MILLISECONDS * shape.baseline_s,
            _MILLISECONDS * shape.variant_s,
            *["no" if shape.unseen else "yes"] * held_out,
        ]
        for variant, shape in found
    ]
    return Table("Gain by shape", columns, rows, note)


def costs(comparisons: Sequence[Comparison]) -> Table:
    columns = [
        Column("Baseline peak MB", ",.0f"),
        Column("Variant peak MB", ",.0f"),
        Column("Changed modules before, ms", ",.3f"),
        Column("Changed modules after, ms", ",.3f"),
        Column("Most possible gain %", ".1f"),
    ]
    rows = [
        [
            _in(_MEGABYTES, comparison.baseline_peak_memory_bytes),
            _in(_MEGABYTES, comparison.variant_peak_memory_bytes),
            _in(1e-3, comparison.ceiling.baseline_us if comparison.ceiling else None),
            _in(1e-3, comparison.ceiling.variant_us if comparison.ceiling else None),
            comparison.ceiling.most_gain_pct if comparison.ceiling else None,
        ]
        for comparison in comparisons
    ]
    return Table("Memory, and time in the changed modules", columns, rows)


def summary_sheet(comparisons: Sequence[Comparison]) -> Table:
    first, second = verdicts(comparisons), costs(comparisons)
    parts = zip(first.rows, second.rows, comparisons, strict=True)
    return replace(
        first,
        columns=[*first.columns, *second.columns, Column("Reason")],
        rows=[[*left, *right, comparison.reason] for left, right, comparison in parts],
    )


def accuracy(comparisons: Sequence[Comparison]) -> Table:
    columns = [
        Column("Variant"),
        Column("Output"),
        Column("Cosine", ".7f"),
        Column("Largest absolute error", ".2e"),
        Column("Relative L2 error", ".2e"),
        Column("Tolerance", ".2e"),
        Column("Rounding alone", ".2e"),
        Column("Precision"),
        Column("Check", toned=True),
    ]
    rows: list[list[Cell]] = []
    for comparison in comparisons:
        if detail := comparison.accuracy_detail:
            errors = [detail.cosine, detail.max_abs_error, detail.relative_l2]
            what = (
                f"{detail.output}, {detail.call}"
                if detail.output
                else "the worst call"
                if detail.calls
                else "one model call"
            )
            limits = [detail.tolerance, detail.drift]
            rows.append([comparison.variant, what, *errors, *limits, detail.precision, comparison.accuracy])
            if (final := detail.final) and detail.call != "the whole job":
                errors = [final.cosine, final.max_abs_error, final.relative_l2]
                checked = comparison.accuracy if detail.calls else "reported only"
                limits = [detail.final_tolerance, None]
                rows.append(
                    [comparison.variant, "after all steps", *errors, *limits, detail.precision, checked]
                )
    details = [comparison.accuracy_detail for comparison in comparisons if comparison.accuracy_detail]
    return Table(
        "Accuracy", columns, rows, details[0].reason if len(comparisons) == len(details) == 1 else ""
    )


def proofs(comparisons: Sequence[Comparison]) -> Table:
    columns = [
        Column("Variant"),
        Column("Optimisation"),
        Column("Modules matched", ",d"),
        Column("Calls a step", ",d"),
        Column("Left alone"),
    ]
    rows: list[list[Cell]] = [
        [
            comparison.variant,
            proof.name,
            proof.modules_matched,
            proof.calls_per_step,
            "; ".join(proof.refused),
        ]
        for comparison in comparisons
        for proof in comparison.proofs
    ]
    return Table("Proof", columns, rows)


def samples(by_variant: Mapping[str, Sequence[StoredRound]]) -> Table:
    columns = [
        Column("Variant"),
        Column("Process", "d"),
        Column("Turn", "d"),
        Column("Baseline ms", ",.4f"),
        Column("Variant ms", ",.4f"),
    ]
    rows: list[list[Cell]] = [
        [variant, process, turn, baseline_s * _MILLISECONDS, variant_s * _MILLISECONDS]
        for variant, rounds in by_variant.items()
        for process, taken in enumerate(rounds, 1)
        for turn, (baseline_s, variant_s) in enumerate(
            zip(taken["baseline_s"], taken["variant_s"], strict=True), 1
        )
    ]
    return Table("Samples", columns, rows)


def environment(result: BenchmarkResult, notes: Sequence[str] = ()) -> Table:
    rows: list[list[Cell]] = [["note", note] for note in notes]
    rows.append(["run", result.run_id])
    if workload := result.workload:
        rows.append(["workload", " ".join(filter(None, [workload.kind, workload.model]))])
        rows += [["ranks", str(workload.ranks)]] if workload.ranks else []
        rows.append(["params", to_json(workload.params)])
    if source := result.source:
        rows += [["source", source["url"]], ["commit", source["commit"]]]
        others = {name: commit for name, commit in source["variants"].items() if commit != source["commit"]}
        rows += [[f"commit of {name}", commit] for name, commit in others.items()]
    rows += [[key, value] for key, value in result.fingerprint.items() if value is not None]
    return Table("Environment", [Column("What"), Column("Value")], rows)
