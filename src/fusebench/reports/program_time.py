"""Where a program's time goes, in its author's terms: importing, loading, their own code and each model."""

from fusebench.render.document import Block, Cell, Column, Table, Text
from fusebench.render.units import duration, plural, time_unit
from fusebench.result import ProgramModel, WatchedProgram

_IMPORTING, _LOADING, _OTHER = "Importing", "Loading models", "Your code, and all else"
_LEAST_LINE_PCT = 2
_MOST_LINES = 5


def headline(program: WatchedProgram) -> Text:
    name, seconds = max(_parts(program), key=lambda part: part[1])
    models_s = sum(model.total_s for model in program.models)
    models = f"Its models' calls take {duration(models_s)}, {models_s / program.total_s:.0%}."
    return Text(
        models if program.models else "It calls no torch module that has weights.",
        heading=f"{name}: {seconds / program.total_s:.0%} of {duration(program.total_s)}.",
    )


def _parts(program: WatchedProgram) -> list[tuple[str, float]]:
    models = sorted(program.models, key=lambda model: -model.total_s)
    return [
        (_IMPORTING, program.importing_s),
        (_LOADING, program.loading_s),
        *((model.label, model.total_s) for model in models),
        (_OTHER, program.other_s),
    ]


def parts_table(program: WatchedProgram, note: str = "") -> Table:
    size, unit = time_unit(program.total_s)
    details = {
        model.label: f"{plural(model.calls, 'call')} of {model.entered_by}, "
        f"{duration(model.total_s / max(1, model.calls))} each"
        for model in program.models
    }
    lines = [pair for pair in program.lines.items() if 100 * pair[1] >= _LEAST_LINE_PCT * program.total_s]
    details[_OTHER] = ", ".join(f"{duration(seconds)} at {line}" for line, seconds in lines[:_MOST_LINES])
    columns = [
        Column("Part"),
        Column(f"Time ({unit})", ",.2f"),
        Column("Share", ".0%", bar=True),
        Column("Detail"),
    ]
    rows: list[list[Cell]] = [
        [name, seconds / size, seconds / program.total_s, details.get(name, "")]
        for name, seconds in _parts(program)
    ]
    return Table("Where the time goes", columns, rows, note)


def module_tables(program: WatchedProgram, least_pct: float) -> list[Table]:
    """Show each model and each module that takes at least this share of the whole that it is part of."""
    least_s = least_pct / 100 * sum(model.total_s for model in program.models)
    models = sorted(program.models, key=lambda model: -model.total_s)
    tables = [_modules(model, least_pct) for model in models if model.total_s >= least_s]
    return [table for table in tables if table.rows]


def _modules(model: ProgramModel, least_pct: float) -> Table:
    size, unit = time_unit(model.total_s)
    columns = [Column("Module"), Column("Class"), Column("Calls", ",d"), Column(f"Time ({unit})", ",.2f")]
    rows: list[list[Cell]] = [
        [layer.name, layer.class_name, layer.calls, layer.total_s / size, layer.total_s / model.total_s]
        for layer in model.layers
        if 100 * layer.total_s >= least_pct * model.total_s > 0
    ]
    note = f"A module's time includes that of the modules within it. Those under {least_pct:g}% are left out."
    return Table(f"{model.name} by module", [*columns, Column("Share", ".0%", bar=True)], rows, note)


def profile_blocks(program: WatchedProgram | None, least_pct: float) -> list[Block]:
    if not program:
        return []
    note = "Measured with the profiler on, which slows small operators most."
    return [headline(program), parts_table(program, note), *module_tables(program, least_pct)]
