"""The views of a benchmark run, drawn from its folder alone."""

from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.files import plain, read_json
from fusebench.render.document import VERDICT_TONES, Block, Document, Link, Section, Text, filled
from fusebench.render.html import write_html
from fusebench.render.units import plural
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import benchmark_charts as charts
from fusebench.reports import benchmark_tables as tables
from fusebench.reports import benchmark_workloads as workloads
from fusebench.reports import next_steps, unfinished
from fusebench.reports.exports import write_csv
from fusebench.reports.health import health_blocks
from fusebench.reports.outcome import Outcome
from fusebench.reports.profile_explanation import (
    all_operators,
    by_shape,
    changed_inputs,
    explanation_blocks,
    replacements,
)
from fusebench.result import SUMMARY_KEYS, BenchmarkResult, Comparison

_LAYOUTS = {
    "shared": "both sides switching inside each process",
    "separate": "a live process a side, taking turns",
    "in_turn": "one side loaded at a time, so drift cancels less well",
}


def outcome(run_dir: Path) -> Outcome:
    result = runs.load_result(run_dir, BenchmarkResult)
    details = [Section("", _brief(comparison, result, run_dir)) for comparison in result.comparisons]
    ending = Section("", [*notes_of(result), Text(f"Report: {run_dir / runs.HTML}")])
    overview = Section("", [*warnings_of(result), tables.verdicts(result.comparisons, title="")])
    return Outcome(
        {"run_dir": str(run_dir), "comparisons": summaries(result)},
        Document(result.name, [overview, *details, ending], subtitle(result)),
        [comparison.verdict for comparison in result.comparisons],
    )


def summaries(result: BenchmarkResult) -> list[dict[str, Any]]:
    return [
        {key: plain(getattr(comparison, key)) for key in SUMMARY_KEYS} for comparison in result.comparisons
    ]


def write_reports(run_dir: Path) -> None:
    result = runs.load_result(run_dir, BenchmarkResult)
    samples = samples_of(result, run_dir)
    sections = [Section("Verdict", _overview(result))]
    sections += [
        Section(
            comparison.variant, variant_blocks(comparison, samples.get(comparison.variant), result, run_dir)
        )
        for comparison in result.comparisons
    ]
    sections.append(Section("Conditions", conditions(result)))
    write_html(Document(result.name, sections, subtitle(result)), run_dir / runs.HTML)
    write_operator_pages(result.comparisons, run_dir)
    remarks = [f"{text.heading} {text.text}".strip() for text in (*warnings_of(result), *notes_of(result))]
    sheets = [
        tables.summary_sheet(result.comparisons),
        workloads.metrics(result.comparisons),
        tables.shapes(result.comparisons),
        workloads.requests(result.comparisons),
        tables.accuracy(result.comparisons),
        workloads.quality(result.comparisons),
        workloads.evaluation(result.comparisons),
        tables.proofs(result.comparisons),
        *(
            table(comparison)
            for comparison in result.comparisons
            for table in (all_operators, by_shape, replacements, changed_inputs)
        ),
        *(table for comparison in result.comparisons for table in workloads.phases(comparison)),
        tables.samples(samples),
        tables.environment(result, remarks),
    ]
    write_xlsx([sheets[0], *filled(sheets[1:])], run_dir / runs.XLSX)
    write_csv(summaries(result), run_dir)


def samples_of(result: BenchmarkResult, run_dir: Path) -> dict[str, list[charts.StoredRound]]:
    return {
        comparison.variant: read_json(run_dir / comparison.measurement.samples)["rounds"]
        for comparison in result.comparisons
        if comparison.measurement
    }


def write_operator_pages(comparisons: list[Comparison], run_dir: Path) -> None:
    """Draw each variant's operators in full, under its verdict and from the same paired profiles."""
    for comparison in comparisons:
        page = run_dir / (comparison.explanation_report or "")
        if comparison.explanation and run_dir.resolve() in page.resolve().parents:
            raw = "One raw profile of each side is in `profiles/`. `fusebench analyze` draws its timeline."
            tables = filled([all_operators(comparison), by_shape(comparison)])
            section = Section("", [_headline(comparison), *tables, Text(raw)])
            page.parent.mkdir(parents=True, exist_ok=True)
            write_html(Document(f"Operators of {comparison.variant}", [section]), page)


def subtitle(result: BenchmarkResult) -> str:
    facts = result.fingerprint
    device = [result.device, facts.get("device_name")]
    # A program that runs under other conditions may gain more or less.
    if threads := facts.get("threads"):
        device.append(f"{threads} thread{'s' * (threads != '1')}, {facts.get('allocator')} allocator")
    return " · ".join(filter(None, [*device, f"{result.started_at[:16].replace('T', ' ')} UTC"]))


def warnings_of(result: BenchmarkResult) -> list[Text]:
    """Return the warnings of the whole run, and each variant's under its name."""
    general = [*result.warnings, *(result.health or {}).get("warnings", ())]
    own = [
        f"{comparison.variant}: {text}"
        for comparison in result.comparisons
        for text in comparison.warnings
        if text not in general
    ]
    return unfinished.notice(result) + [Text(text, "warn") for text in (*general, *own)]


def notes_of(result: BenchmarkResult) -> list[Text]:
    return [Text(note) for note in (*(result.workload.notes if result.workload else ()), *result.notes)]


def _headline(comparison: Comparison) -> Text:
    return Text(
        comparison.reason,
        VERDICT_TONES.get(comparison.verdict, "plain"),
        f"{comparison.variant}: {comparison.verdict}",
    )


def _evidence(comparison: Comparison) -> list[Block]:
    lines = []
    for proof in comparison.proofs:
        calls = (
            ""
            if proof.calls_per_step is None
            else f", {proof.calls_per_step} call{'s' * (proof.calls_per_step != 1)} a step"
        )
        matched = (
            f"in {plural(proof.modules_matched, 'module')}" if proof.modules_matched else "on the whole step"
        )
        what = "Your function" if proof.name == "python" else proof.name
        shapes = f" Its shapes are {proof.shapes}." if proof.shapes else ""
        lines.append(f"{what} ran {matched}{calls}.{shapes} {proof.remark}".strip())
    if comparison.ceiling:
        after = (
            ""
            if comparison.ceiling.variant_us is None
            else f" and {comparison.ceiling.variant_us / 1000:,.2f} ms after"
        )
        backward_ms = (comparison.ceiling.backward_us or 0) / 1000
        backward = f", and the whole backward pass {backward_ms:,.2f} ms" if backward_ms else ""
        lines.append(
            f"Under the profiler those modules take {comparison.ceiling.baseline_us / 1000:,.2f} ms a step "
            f"before{after}{backward}, so the most that this could gain is "
            f"{comparison.ceiling.most_gain_pct:.1f}%."
        )
    return [*map(Text, lines), *(Text(line, "warn") for proof in comparison.proofs for line in proof.refused)]


def _brief(comparison: Comparison, result: BenchmarkResult, run_dir: Path) -> list[Block]:
    log = [Text(f"Log: {run_dir / comparison.log}")] if comparison.log else []
    metrics = [workloads.metrics([comparison])] if workloads.has_own_metrics(comparison) else []
    outputs = _outputs(comparison, result, run_dir)
    # The error beside its limit. Any other answer of the check is in the headline.
    check = [Text(text) for text in [comparison.accuracy_reason] if text and text not in comparison.reason]
    return [
        _headline(comparison),
        *check,
        *_evidence(comparison),
        *log,
        *filled([tables.shapes([comparison], brief=True)]),
        *metrics,
        *outputs,
        *explanation_blocks(comparison, brief=True),
    ]


def _outputs(comparison: Comparison, result: BenchmarkResult, run_dir: Path) -> list[Block]:
    scores = filled(
        table([comparison]) for table in (workloads.requests, workloads.quality, workloads.evaluation)
    )
    shown = workloads.side_by_side(comparison, result.workload.media if result.workload else [], run_dir)
    return [*scores, *workloads.losses(comparison), *shown]


def _overview(result: BenchmarkResult) -> list[Block]:
    notice = unfinished.notice(result)
    blocks: list[Block] = [*notice, *map(_headline, result.comparisons), *next_steps.after_benchmark(result)]
    blocks += warnings_of(result)[len(notice) :]
    if any(comparison.improvement_pct is not None for comparison in result.comparisons):
        blocks.append(charts.gains(result.comparisons, result.min_effect_pct or 0))
    return [
        *blocks,
        tables.verdicts(result.comparisons, title=""),
        *notes_of(result),
        Link("The same as a workbook", runs.XLSX),
    ]


def variant_blocks(
    comparison: Comparison, rounds: list[charts.StoredRound] | None, result: BenchmarkResult, run_dir: Path
) -> list[Block]:
    blocks: list[Block] = [_headline(comparison), *_evidence(comparison)]
    if comparison.log and comparison.log_tail:
        blocks += [
            Text(comparison.log_tail, heading="The end of its log", preformatted=True),
            Link("The log", comparison.log),
        ]
    if comparison.measurement and rounds:
        taken = comparison.measurement
        processes = f"{taken.processes} fresh process{'es' * (taken.processes != 1)}"
        note = f"{plural(taken.turns, 'turn')} in {processes} a side, {_LAYOUTS[taken.layout]}."
        if taken.uneven:
            note += " The steps are uneven by design, so the gain compares total times."
        blocks += filled([tables.shapes([comparison])])
        blocks += [workloads.metrics([comparison])] if comparison.metrics else []
        blocks.append(charts.samples(comparison.variant, rounds, note))
        blocks += [] if comparison.metrics else [tables.costs([comparison])]
    if comparison.accuracy_detail and comparison.accuracy_detail.precision:
        blocks.append(tables.accuracy([comparison]))
    blocks += [
        *_outputs(comparison, result, run_dir),
        *explanation_blocks(comparison),
        *workloads.phases(comparison),
    ]
    if comparison.explanation and comparison.explanation_report:
        blocks.append(
            Link("The operators by input shapes", comparison.explanation_report, has_operators=True)
        )
    return blocks + [Link(Path(path).name, path) for path in comparison.media if not workloads.is_shown(path)]


def conditions(result: BenchmarkResult) -> list[Block]:
    media = result.workload.media if result.workload else []
    return [
        tables.environment(result),
        *health_blocks(result.health),
        *(Link(f"Baseline: {Path(path).name}", path) for path in media if not workloads.is_shown(path)),
    ]
