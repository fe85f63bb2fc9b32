"""The views of a search for optimisations, drawn from its folder alone."""

import shlex
from pathlib import Path

from fusebench import runs
from fusebench.files import plain, to_json
from fusebench.render.document import (
    VERDICT_TONES,
    Block,
    Column,
    Document,
    Link,
    Linked,
    Section,
    Table,
    Text,
    filled,
    gain_columns,
)
from fusebench.render.html import write_html
from fusebench.render.units import plural
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import (
    benchmark,
    benchmark_tables,
    floor,
    next_steps,
    program,
    tune_charts,
    tune_quality,
)
from fusebench.reports.outcome import Outcome
from fusebench.reports.profile_explanation import all_operators
from fusebench.result import Best, FewerSteps, TrialRecord, TuneResult
from fusebench.tune.command_script import SCRIPT
from fusebench.tune.recipe import MODULE, VARIANT

_MEGABYTE = 2**20
_BRIEF_TRIALS = 8


def outcome(run_dir: Path) -> Outcome:
    result = runs.load_result(run_dir, TuneResult)
    if result.program:
        return program.outcome(run_dir, outcome)
    summary = {
        "run_dir": str(run_dir),
        "best": plain(result.best),
        "recipe": str(run_dir / result.recipe) if result.recipe else None,
        "quick_start": plain(result.quick_start),
        "quick_start_recipe": str(run_dir / result.quick_start_recipe) if result.quick_start_recipe else None,
        "conclusion": result.conclusion,
        "floor": plain(result.floor),
        "trials": plain(result.trials),
        "skipped": plain(result.skipped),
        "warnings": result.warnings,
        "comparisons": benchmark.summaries(result),
    }
    leading = sorted(
        result.trials, key=lambda trial: (trial.improvement_pct is None, -(trial.improvement_pct or 0))
    )
    trials = _trials(result, leading[:_BRIEF_TRIALS], brief=True)
    places = [Text(f"Recipe: {summary['recipe']}")] if result.recipe else []
    skipped = [Text(f"{len(result.skipped)} optimisations were not tried. The report says why.")]
    sections = [
        Section("", [*filled([trials]), *skipped * bool(result.skipped)]),
        Section("", _answer(result)),
        Section("", [*benchmark.notes_of(result), *places, Text(f"Report: {run_dir / runs.HTML}")]),
    ]
    document = Document(f"Tuning {result.name}", sections, benchmark.subtitle(result))
    return Outcome(summary, document, [comparison.verdict for comparison in result.comparisons])


def write_reports(run_dir: Path) -> None:
    result = runs.load_result(run_dir, TuneResult)
    if result.program:
        program.write_reports(run_dir)
        return
    best, trials, left_out = result.best, _trials(result, result.trials), _left_out(result)
    samples = benchmark.samples_of(result, run_dir)
    charts = [tune_charts.path(result.trials, best), tune_quality.chart(result.trials)]
    answer, (picture, charts) = _answer(result), (charts[:1], charts[1:]) if best else (charts[1:], [])
    ahead = len(benchmark.warnings_of(result)) + 1
    blocks = [
        *answer[:ahead],
        *next_steps.after_tuning(result, run_dir),
        *filter(None, picture),
        *answer[ahead:],
        *benchmark.notes_of(result),
    ]
    sections = [Section("Result", blocks)]
    if best and result.recipe:
        sections.append(Section("Recipe", _recipe(run_dir, result.recipe)))
    sections.append(
        Section(
            "Search",
            [
                *filter(None, charts),
                *tune_quality.alternatives(result.trials),
                *filled([trials, left_out]),
                *floor.table(result),
            ],
        )
    )
    if best:
        sections.append(
            Section(
                "Confirmation", benchmark.variant_blocks(best, samples.get(best.variant), result, run_dir)
            )
        )
    if result.trials:
        sections.append(
            Section("Each trial", [block for trial in result.trials for block in _trial(trial, run_dir)])
        )
    sections.append(Section("Conditions", [*benchmark.conditions(result), Link("The workbook", runs.XLSX)]))
    write_html(Document(f"Tuning {result.name}", sections, benchmark.subtitle(result)), run_dir / runs.HTML)
    benchmark.write_operator_pages(result.comparisons, run_dir)
    remarks = [
        f"{block.heading} {block.text}".strip() for block in _answer(result) if isinstance(block, Text)
    ]
    confirmed = (
        [
            benchmark_tables.summary_sheet([best]),
            _contributions(best),
            benchmark_tables.shapes([best]),
            all_operators(best),
        ]
        if best
        else []
    )
    sheets = [
        *confirmed,
        trials,
        left_out,
        *floor.table(result),
        benchmark_tables.environment(result, remarks),
    ]
    write_xlsx(filled(sheets), run_dir / runs.XLSX)


def _answer(result: TuneResult) -> list[Block]:
    best, warnings = result.best, benchmark.warnings_of(result)
    if not best:
        promising = any(trial.outcome == "faster" for trial in result.trials)
        heading = "Not confirmed." if promising else "Nothing won."
        conclusion = [Text(result.conclusion, "warn", heading)] if result.conclusion else []
        return [*warnings, *conclusion, *floor.sentence(result), *_not_reached(result)]
    assert best.baseline_latency_s and best.variant_latency_s
    times = (
        f"{1000 * best.baseline_latency_s:,.2f} ms before and {1000 * best.variant_latency_s:,.2f} ms after"
    )
    blocks: list[Block] = [
        Text(
            f"{best.reason} The steps take {times}, in fresh processes.",
            "good",
            f"{best.speedup:.2f}x as fast: {best.name}",
        ),
        Text(f"Accuracy passed. {best.accuracy_detail.reason if best.accuracy_detail else ''}"),
        Text(_costs(best)),
        *floor.sentence(result),
    ]
    blocks += [
        Text(f"The shapes of {proof.name} are {proof.shapes}.") for proof in best.proofs if proof.shapes
    ]
    if best.command:
        blocks.append(Text(shlex.join(best.command), heading="Its command line", preformatted=True))
    elif best.params:
        blocks.append(
            Text(f"The recipe cannot set parameters, so set these yourself: {to_json(best.params)}", "warn")
        )
    if best.fewer_steps:
        blocks.append(_fewer_steps(best.fewer_steps))
    if quick := result.quick_start:
        text = f"{_costs(quick)} It is in the folder {result.quick_start_recipe}."
        blocks.append(Text(text, heading=f"Quicker to start, and {quick.speedup:.2f}x as fast: {quick.name}"))
    return [*warnings, *blocks, *_not_reached(result), _contributions(best)]


def _not_reached(result: TuneResult) -> list[Text]:
    if not (result.search and (names := result.search.not_reached)):
        return []
    how = next(skipped.reason for skipped in result.skipped if skipped.name in names).partition(". ")[2]
    return [Text(f"The budget did not reach {', '.join(names)}. {how}")]


def _costs(best: Best) -> str:
    text = "It needs no time to start."
    if best.startup_s >= 0.05:
        steps = best.break_even_steps
        paid = "." if steps is None else f", which pays off after {steps:,} steps."
        text = f"Applying and compiling it takes {best.startup_s:,.1f} s with empty caches{paid}"
        if best.restart_s is not None:
            text += (
                f" After a restart, its first result comes {best.restart_s:,.1f} s later than the baseline's."
            )
    before, after = best.baseline_peak_memory_bytes, best.variant_peak_memory_bytes
    if before and after:
        text += f" Peak memory goes from {before / _MEGABYTE:,.0f} to {after / _MEGABYTE:,.0f} MB."
    return text


def _fewer_steps(fewer: FewerSteps) -> Text:
    start = f"Taking only {fewer.steps} steps would save as much time as its lossy parts"
    if fewer.accuracy == "passed":
        return Text(f"{start}, and passes the quality gate too. {fewer.reason}", "warn")
    return Text(f"{start}, but does not pass the quality gate. {fewer.reason}")


def _contributions(best: Best) -> Table:
    columns = [Column("Part"), *gain_columns(), Column("In the recipe")]
    rows = [
        [
            part.part,
            part.improvement_pct,
            part.ci_low_pct,
            part.ci_high_pct,
            "kept" if part.kept else "dropped",
        ]
        for part in best.contributions
    ]
    reasons = [f"{part.part}: {part.reason}" for part in best.contributions if part.reason]
    note = "Each was left out in turn. Its gain is the time that it saves when the others are on."
    return Table("What each part gives", columns, rows, " ".join([note, *reasons]))


def _trials(result: TuneResult, trials: list[TrialRecord], brief: bool = False) -> Table:
    columns = [
        Column("Trial", "d"),
        Column("Optimisations"),
        Column("Outcome", toned=True),
        Column("Gain %", "+.1f"),
        Column("Margin %", ".1f"),
        Column("Relative L2 error", ".1e"),
        Column("Peak MB", ",.0f"),
        Column("Rounds", "d"),
        Column("Seconds", ",.0f"),
        Column("Reason"),
    ]
    rows = [
        [
            *(
                trial.number,
                Linked(trial.name, f"#trial-{trial.number}"),
                trial.outcome,
                trial.improvement_pct,
                trial.margin_pct,
                trial.relative_l2,
            ),
            *(
                trial.peak_memory_bytes and trial.peak_memory_bytes / _MEGABYTE,
                trial.looks,
                trial.cost_s,
                trial.reason,
            ),
        ]
        for trial in trials
    ]
    width = 5 if brief else len(columns)
    shown = f"The best {len(trials)} of " if len(trials) < len(result.trials) else ""
    search = result.search
    spent = f" in {search.spent_s:,.0f} of {search.budget_s:,g} s, allowing {search.allow}" if search else ""
    count = f"{len(result.trials)} trial{'s' * (len(result.trials) != 1)}"
    note = f"{shown}{count}{spent}. Gains here are rough, and serve only to choose."
    return Table("Trials", columns[:width], [row[:width] for row in rows], note)


def _trial(trial: TrialRecord, run_dir: Path) -> list[Block]:
    lines = [trial.reason] if trial.reason else []
    if trial.improvement_pct is not None:
        cost = f"{plural(trial.looks, 'short round')}, in {trial.cost_s:,.0f} s"
        lines.append(f"It gained {trial.improvement_pct:+.1f}% in {cost}.")
    lines += [
        f"{proof.name} changed {plural(proof.modules_matched, 'module')}. {proof.remark}".strip()
        for proof in trial.proofs
    ]
    heading = f"{trial.number}. {trial.name}: {trial.outcome}"
    text = Text(
        " ".join(lines), VERDICT_TONES.get(trial.outcome, "plain"), heading, anchor=f"trial-{trial.number}"
    )
    log = trial.log or f"logs/trial_{trial.number}.log"
    return [text, *([Link("Its log", log)] if (run_dir / log).is_file() else [])]


def _left_out(result: TuneResult) -> Table:
    places = {(proof.name, why) for trial in result.trials for proof in trial.proofs for why in proof.refused}
    rows = [[skipped.name, skipped.reason] for skipped in result.skipped] + [
        list(place) for place in sorted(places)
    ]
    return Table("Left alone", [Column("Optimisation"), Column("Why")], rows)


def _recipe(run_dir: Path, folder: str) -> list[Block]:
    headings = {
        MODULE: f"Put the folder {folder} on Python's path. It needs no fusebench.",
        VARIANT: "Or paste this into a config, to measure it again.",
    }
    if (run_dir / folder / SCRIPT).is_file():
        headings = {SCRIPT: f"Start it with {folder}/{SCRIPT}.", VARIANT: headings[VARIANT]}
    archive = [Link("Download the recipe", f"{folder}.zip")] if (run_dir / f"{folder}.zip").is_file() else []
    return [*archive] + [
        Text(path.read_text(encoding="utf-8"), heading=heading, preformatted=True)
        for name, heading in headings.items()
        if (path := run_dir / folder / name).is_file()
    ]
