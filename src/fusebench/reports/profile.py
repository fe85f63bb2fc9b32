"""The views of a profiled command: what it used of the host, then the analysis of its operators."""

import shlex
from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.files import plain
from fusebench.profiles.results import ANALYSIS, Analysis, load
from fusebench.profiles.tables import MB
from fusebench.render.document import (
    VARIANT_COLOUR,
    Block,
    Chart,
    Column,
    Document,
    Link,
    Section,
    Table,
    Text,
    next_step,
)
from fusebench.render.html import write_html
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import analyze, program_time, unfinished
from fusebench.reports.health import health_blocks
from fusebench.reports.outcome import Outcome
from fusebench.result import ProfileResult

_TOTALS = ("wall_s", "user_s", "system_s", "busy_cores", "peak_rss_bytes", "returncode")
# The least share of its model's time at which a module is shown.
_BRIEF_MODULE_PCT, _MODULE_PCT = 10, 1
_WHOLE_RUN = "With start-up and the profiler's work. The analysis spans the first operator to the last."
_NO_OPERATORS = (
    "No torch operator was seen, so there is no operator table. "
    "A Python script is traced if it imports torch, and is not started with -I, -E or -S."
)


def outcome(run_dir: Path) -> Outcome:
    result, analysis = runs.load_result(run_dir, ProfileResult), load(Analysis, run_dir / ANALYSIS)
    usage = result.usage
    summary = {
        **(analyze.summary(analysis) if analysis else {"devices": []}),
        "run_dir": str(run_dir),
        **{key: getattr(result, key) for key in ("status", "error", "command", "device", "profiler")},
        "usage": usage and {key: usage[key] for key in _TOTALS},
        "program": plain(result.program),
    }
    summary["notes"] = [*result.capture_notes, *summary.get("notes", ())]
    by_part = program_time.profile_blocks(result.program, _BRIEF_MODULE_PCT)
    sections = [Section("", [*_findings(result), *by_part, *_usage_tables(result)[: 1 if analysis else 2]])]
    sections += analyze.document(analysis, brief=True).sections if analysis else ()
    sections.append(Section("", [Text(f"Report: {run_dir / runs.HTML}")]))
    return Outcome(summary, Document(_title(result), sections, _subtitle(result)))


def _advice(result: ProfileResult, analysis: Analysis | None) -> Text:
    if result.status != "finished" or not analysis:
        return next_step("Read what the program printed, below. Then profile a run that calls the model.")
    return next_step("`fusebench tune -- COMMAND` searches for a faster form of a Python program's models.")


def write_reports(run_dir: Path) -> None:
    result, analysis = runs.load_result(run_dir, ProfileResult), load(Analysis, run_dir / ANALYSIS)
    tables = _usage_tables(result)
    by_part = program_time.profile_blocks(result.program, _MODULE_PCT)
    leads = bool(_findings(result) or by_part)
    advice = [_advice(result, analysis)] if leads else []
    program: list[Block] = [*_findings(result), *by_part[:1], *advice, *by_part[1:], *tables[:1]]
    if result.command and result.log:
        program.append(Text(f"{result.cwd}$ {shlex.join(result.command)}", preformatted=True))
        program.append(Link("What the program printed", result.log))
    sections = [*(analyze.document(analysis).sections if analysis else ())]
    # What went wrong, and the answer in the author's terms, come before the operators.
    sections.insert(0 if leads else 1, Section("Program", program))
    if result.usage:
        sections.append(Section("Processes", [*_memory_chart(result.usage), *tables[1:]]))
    if result.health:
        sections.append(Section("Device health", health_blocks(result.health)))
    write_html(Document(_title(result), sections, _subtitle(result)), run_dir / runs.HTML)
    if sheets := [
        *(analyze.sheets(analysis) if analysis else ()),
        *tables,
        *(block for block in by_part if isinstance(block, Table)),
    ]:
        write_xlsx(sheets, run_dir / runs.XLSX)


def _title(result: ProfileResult) -> str:
    return f"Profile of {result.name}"


def _subtitle(result: ProfileResult) -> str:
    return " · ".join(filter(None, [result.device, result.profiler, result.run_id]))


def _findings(result: ProfileResult) -> list[Block]:
    blocks: list[Block] = [*unfinished.notice(result)]
    if not blocks and result.usage and not result.profiler:
        blocks.append(Text(_NO_OPERATORS))
    warnings = [*result.capture_notes, *(result.health or {}).get("warnings", ())]
    return [*blocks, *(Text(warning, "warn") for warning in warnings)]


def _usage_tables(result: ProfileResult) -> list[Table]:
    if not (usage := result.usage):
        return []
    whole = Table(
        "The whole run",
        [
            *(
                Column(title, ",.2f")
                for title in ("Wall (s)", "User CPU (s)", "System CPU (s)", "Busy cores")
            ),
            Column("Peak memory (MB)", ",.1f"),
        ],
        [[*(usage[key] for key in _TOTALS[:4]), usage["peak_rss_bytes"] and usage["peak_rss_bytes"] / MB]],
        _WHOLE_RUN if result.profiler else "",
    )
    each = Table(
        "By process",
        [
            Column("Process"),
            Column("Id", "d"),
            Column("CPU (s)", ",.2f", bar=True),
            Column("Peak (MB)", ",.1f"),
        ],
        [
            [process["name"], process["pid"], process["cpu_s"], process["peak_rss_bytes"] / MB]
            for process in usage["processes"]
        ],
        "Sampled, so a short process or a short peak can be missed.",
    )
    return [whole, each] if each.rows else [whole]


def _memory_chart(usage: dict[str, Any]) -> list[Block]:
    if len(usage["sample_times_s"]) < 2:
        return []
    line = {
        "x": usage["sample_times_s"],
        "y": [size / MB for size in usage["sample_rss_bytes"]],
        "mode": "lines",
        "line": {"color": VARIANT_COLOUR},
    }
    layout = {
        "height": 280,
        "xaxis": {"title": {"text": "Seconds into the run"}},
        "yaxis": {"title": {"text": "MB"}, "rangemode": "tozero"},
    }
    return [Chart("Resident memory", [line], layout, "Pages that its processes share count once for each.")]
