"""The views of a tuned program: its own gain, each model's recipe, and the lines to add."""

import shlex
from collections.abc import Callable
from pathlib import Path

from fusebench import runs
from fusebench.files import plain, read_json
from fusebench.render.document import (
    VERDICT_TONES,
    Block,
    Cell,
    Column,
    Document,
    Link,
    Section,
    Table,
    Text,
    filled,
    gain_columns,
)
from fusebench.render.html import write_html
from fusebench.render.units import duration, plural, time_unit
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import benchmark, next_steps, program_time, unfinished
from fusebench.reports.outcome import Outcome
from fusebench.result import ProgramGain, ProgramModel, TuneResult, WatchedProgram
from fusebench.tune.recipe import FOLDER, PLAN


def outcome(run_dir: Path, outcome_of_tuning: Callable[[Path], Outcome]) -> Outcome:
    """The summary has the keys of any tuning, for the costliest model that has a recipe, and `program`."""
    result, program = _load(run_dir)
    tried = sorted(
        (model for model in program.models if model.run), key=lambda own: (not own.recipe, -own.total_s)
    )
    tunings = {model.name: outcome_of_tuning(run_dir / str(model.run)) for model in tried}
    models = [
        plain(model)
        | {key: str(run_dir / path) if (path := getattr(model, key)) else None for key in ("run", "recipe")}
        | {"best": tunings[model.name].summary["best"] if model.run else None}
        for model in program.models
    ]
    summary = {
        **(tunings[tried[0].name].summary if tried else {"best": None, "comparisons": []}),
        "run_dir": str(run_dir),
        "recipe": str(run_dir / tried[0].recipe) if tried and tried[0].recipe else None,
        "program": plain(program) | {"models": models},
    }
    sections = [
        Section("", [program_time.parts_table(program)]),
        Section("", _answer(result, program, run_dir)),
        Section("", [*_usage(program, run_dir), Text(f"Report: {run_dir / runs.HTML}")]),
    ]
    verdicts = [verdict for tuning in tunings.values() for verdict in tuning.verdicts]
    verdicts += ["failed"] * bool(program.fault or any(model.fault for model in program.models))
    return Outcome(summary, Document(f"Tuning {result.name}", sections, benchmark.subtitle(result)), verdicts)


def write_reports(run_dir: Path) -> None:
    result, program = _load(run_dir)
    links: list[Block] = [
        Link(f"The search for {model.name}", f"{model.run}/{runs.HTML}")
        for model in program.models
        if model.run
    ]
    answer, advice = _answer(result, program, run_dir), next_steps.after_program(result, program)
    ahead = next((at for at, block in enumerate(answer) if isinstance(block, Table)), len(answer))
    sections = [Section("Result", [*answer[:ahead], *advice, *answer[ahead:], *links])]
    if usage := _usage(program, run_dir):
        sections.append(Section("Recipes", [*usage, Link("Download the recipes", f"{FOLDER}.zip")]))
    command = Text(shlex.join(program.command), preformatted=True)
    parts = program_time.parts_table(program)
    sections.append(Section("The program", [command, program_time.headline(program), parts]))
    write_html(Document(f"Tuning {result.name}", sections, benchmark.subtitle(result)), run_dir / runs.HTML)
    write_xlsx(filled([_gains(program), parts]), run_dir / runs.XLSX)


def _load(run_dir: Path) -> tuple[TuneResult, WatchedProgram]:
    result = runs.load_result(run_dir, TuneResult)
    assert result.program
    return result, result.program


def _answer(result: TuneResult, program: WatchedProgram, run_dir: Path) -> list[Block]:
    blocks: list[Block] = [*unfinished.notice(result)]
    if program.fault:
        blocks.append(Text(program.fault, "bad", "The program's gain is not known.", preformatted=True))
    for model in sorted(program.models, key=lambda model: -model.total_s):
        blocks += [
            *_about_model(model, run_dir),
            *(Text(f"{model.name}: {note}", "warn") for note in model.notes),
        ]
    if program.gain:
        blocks += [_about_program(program, program.gain), _gains(program)]
    return [*blocks, *(Text(warning, "warn", "In the program:") for warning in program.warnings)]


def _about_model(model: ProgramModel, run_dir: Path) -> list[Text]:
    if model.fault:
        return [Text(model.fault, "bad", f"The tuning of {model.label} failed.")]
    if not model.run:
        return [Text(f"{model.label} is left alone: {model.not_tuned}.")] if model.not_tuned else []
    tuning = runs.load_result(run_dir / model.run, TuneResult)
    warnings = benchmark.warnings_of(tuning)
    if not (best := tuning.best):
        return [*warnings, Text(tuning.conclusion or "", "warn", f"No recipe for {model.label}.")]
    text = f"{best.reason} Accuracy passed on its captured calls."
    if quick := tuning.quick_start:
        folder = run_dir / model.run / str(tuning.quick_start_recipe)
        text += f" {quick.name} starts sooner, and is {quick.speedup:.2f}x as fast: {folder}"
    return [*warnings, Text(text, "good", f"{model.label} is {best.speedup:.2f}x as fast: {best.name}")]


def _about_program(program: WatchedProgram, gain: ProgramGain) -> Text:
    change = f"{abs(gain.improvement_pct):.0f}% {'less' if gain.improvement_pct > 0 else 'more'} time"
    heading = {
        "faster": f"The whole program takes {change}.",
        "slower": f"The whole program takes {change}.",
        "equivalent": "The whole program takes as long as before.",
    }.get(gain.verdict, "The whole program's gain is not resolved.")
    startup_s = sum(model.startup_s or 0 for model in program.models)
    saved_s = sum(own.gain.baseline_s - own.gain.variant_s for own in program.models if own.gain)
    text = (
        f"It took {duration(gain.baseline_s)} before and {duration(gain.variant_s)} after. "
        f"Its models' calls take {duration(abs(saved_s))} {'less' if saved_s > 0 else 'more'}, "
        f"and applying and warming up the recipes takes {duration(startup_s)}."
    )
    if 0 < saved_s < startup_s:
        text += f" They pay off in a run with {startup_s / saved_s:,.1f} times as many calls."
    if program.first_run_s and program.first_run_s > 1.5 * gain.variant_s:
        text += f" The first run with them took {duration(program.first_run_s)}."
    return Text(text, VERDICT_TONES.get(gain.verdict, "plain"), heading)


def _gains(program: WatchedProgram) -> Table:
    gains = [(f"Calls of {model.name}", model.gain) for model in program.models]
    size, unit = time_unit(program.total_s)
    rows: list[list[Cell]] = [
        [
            *(name, gain.verdict, gain.improvement_pct, gain.ci_low_pct, gain.ci_high_pct),
            *(gain.baseline_s / size, gain.variant_s / size),
        ]
        for name, gain in [*gains, ("The whole program", program.gain)]
        if gain
    ]
    times = [Column(f"{side} ({unit})", ",.3f") for side in ("Without", "With")]
    note = f"From {plural(program.pairs, 'run')} of the program itself on each side, in turns."
    return Table(
        "In the program", [Column("Part"), Column("Verdict", toned=True), *gain_columns(), *times], rows, note
    )


def _usage(program: WatchedProgram, run_dir: Path) -> list[Block]:
    models = [model for model in program.models if model.recipe]
    if not models:
        return []
    lines = [line for model in models for line in ("", *lines_to_add(model, run_dir))]
    unchanged = shlex.join(["fusebench", "apply", run_dir.name, "--", *program.command])
    return [
        *(Text(f"Recipe: {run_dir / str(model.recipe)}") for model in models),
        Text(
            "\n".join(lines), heading="Copy each beside your program, and add these lines.", preformatted=True
        ),
        Text(f"\n{unchanged}", heading="Or leave the program as it is:", preformatted=True),
    ]


def lines_to_add(model: ProgramModel, run_dir: Path) -> list[str]:
    expression = model.expression or f"your_{model.class_name}"
    first_call = f" ({' '.join(model.place.split())})" if model.place else ""
    plan = run_dir / str(model.recipe) / PLAN
    variables = read_json(plan)["environment"] if plan.is_file() else {}
    return [
        *(f"# Before Python starts: export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f"import {model.recipe}  # After loading and moving the model, before its first call{first_call}.",
        f"{model.recipe}.apply({expression})",
        f"{model.recipe}.warm_up({expression})",
    ]
