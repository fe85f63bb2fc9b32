"""The views of a kernel run."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fusebench import runs
from fusebench.custom_kernels.comparing import Kernel, KernelPair, kernels_of
from fusebench.custom_kernels.model import Launch
from fusebench.custom_kernels.runs import Details, read_details
from fusebench.render.document import Block, Document, Link, Section, Table, Text, filled, next_step
from fusebench.render.html import write_html
from fusebench.render.xlsx import write_xlsx
from fusebench.reports import kernel_charts as charts
from fusebench.reports import kernel_tables as tables
from fusebench.reports import unfinished
from fusebench.reports.outcome import Outcome
from fusebench.result import KernelResult

_KERNELS_IN_BRIEF = 3
_KERNELS_IN_PAGE = 12
_LAUNCHES_IN_BOOK = 30
_ROWS_IN_BRIEF = 8
_GROUPS = ("PipeUtilization", "ArithmeticUtilization", "Memory", "L2Cache", "ResourceConflictRatio")
_REPEAT = "Run both again before you trust a small gain, and see below which pipes changed."


def outcome(run_dir: Path) -> Outcome:
    result, details = runs.load_result(run_dir, KernelResult), read_details(run_dir)
    keys = ("kernels", "pairs", "prints", "timing_valid", "warnings")
    summary = {"run_dir": str(run_dir), **{key: getattr(result, key) for key in keys}}
    sections = [_overview(result, details, _ROWS_IN_BRIEF)]
    for pair in _matched(details.pairs)[:_KERNELS_IN_BRIEF]:
        shown = [change for change in pair.differences if change.topic in ("Pipes", "Blocks", "Instructions")]
        blocks = [*_warnings(pair.warnings), tables.differences(shown[: 2 * _ROWS_IN_BRIEF])]
        sections.append(Section(_pair_title(pair), blocks))
    for kernel in [] if details.pairs else kernels_of(details.launches)[:_KERNELS_IN_BRIEF]:
        launch = kernel.typical
        own = [line for line in launch.lines if not line.in_toolkit] or launch.lines
        short = [
            tables.pipes(launch),
            tables.balance(launch),
            tables.instructions(launch.instructions[:_ROWS_IN_BRIEF], detail=False),
            tables.lines(own[:_ROWS_IN_BRIEF]),
        ]
        sections.append(Section(_title(kernel), [*_findings(launch), *filled(short), *_files(launch)]))
    sections += _prints(result, run_dir, _ROWS_IN_BRIEF)
    sections.append(Section("", [Text(f"Report: {run_dir / runs.HTML}")]))
    return Outcome(summary, Document(result.name, sections, _subtitle(result)))


def write_reports(run_dir: Path) -> None:
    result, details = runs.load_result(run_dir, KernelResult), read_details(run_dir)
    kernels = kernels_of(details.launches)
    overview = _overview(result, details, None)
    more = f"The {_KERNELS_IN_PAGE} longest kernels are shown in detail. " * (len(kernels) > _KERNELS_IN_PAGE)
    link = Link(f"{more}The workbook has the counters of each block.", runs.XLSX)
    sections = [Section("Summary", [*_answer(details, kernels), *overview.blocks, link])]
    for pair in _matched(details.pairs)[:_KERNELS_IN_PAGE]:
        blocks = [
            *_warnings(pair.warnings),
            *(charts.pipes_compared(pair) if pair is not _matched(details.pairs)[0] else []),
            tables.differences(pair.differences),
        ]
        sections.append(Section(_pair_title(pair), blocks))
    sections += [
        Section(_title(kernel), list(_in_full(kernel.typical))) for kernel in kernels[:_KERNELS_IN_PAGE]
    ]
    sections += _prints(result, run_dir, None)
    write_html(Document(result.name, sections, _subtitle(result)), run_dir / runs.HTML)
    write_xlsx(_sheets(result, details), run_dir / runs.XLSX)


def _answer(details: Details, kernels: Sequence[Kernel]) -> list[Block]:
    """Give the main finding about the longest kernel."""
    for pair in _matched(details.pairs)[:1]:
        if pair.improvement_pct is not None:
            times = f"{pair.baseline_us:,.3f} us before and {pair.variant_us:,.3f} us after"
            text = f"{times}: a gain of {pair.improvement_pct:+.1f}%, with no interval."
            return [Text(text, heading=_pair_title(pair)), next_step(_REPEAT), *charts.pipes_compared(pair)]
    for launch in (kernel.typical for kernel in kernels[:1]):
        lasts = "" if launch.duration_us is None else f"It takes {launch.duration_us:,.3f} us. "
        advice = next(
            iter(launch.advice), "Change the kernel, and profile it again with this run as its baseline."
        )
        text = lasts + (launch.bound.text if launch.bound else "")
        return [
            *([Text(text, heading=launch.name)] if text else []),
            next_step(advice),
            *charts.pipe_shares(launch),
        ]
    return []


def _subtitle(result: KernelResult) -> str:
    return " · ".join(filter(None, ["Custom kernel", result.device, result.run_id]))


def _title(kernel: Kernel) -> str:
    launch, count = kernel.typical, len(kernel.launches)
    which = f" (launch {launch.index}, the median of {count})" if count > 1 else ""
    return launch.name + (" (simulated)" if launch.source == "simulator" else "") + which


def _matched(pairs: Sequence[KernelPair]) -> list[KernelPair]:
    return [pair for pair in pairs if pair.baseline_name and pair.variant_name]


def _pair_title(pair: KernelPair) -> str:
    same = pair.baseline_name == pair.variant_name
    return f"{pair.variant_name} against {'its baseline' if same else pair.baseline_name}"


def _warnings(warnings: Sequence[str]) -> list[Block]:
    return [Text(warning, "warn") for warning in warnings]


def _overview(result: KernelResult, details: Details, rows: int | None) -> Section:
    blocks: list[Block] = [*unfinished.notice(result), *_warnings(result.warnings)]
    if details.pairs:
        blocks.append(tables.pairs(details.pairs[:rows]))
    elif result.kernels:
        blocks.append(tables.kernels(result.kernels, rows))
    return Section("", blocks)


def _findings(launch: Launch) -> list[Block]:
    bound = (
        [Text(launch.bound.text, heading=f"{launch.bound.kind.capitalize()} bound")] if launch.bound else []
    )
    return [*bound, *(Text(advice) for advice in launch.advice), *_warnings(launch.warnings)]


def _files(launch: Launch) -> list[Block]:
    insight = f"Open in MindStudio Insight: {launch.insight_file}"
    absent = "This folder has no visualize_data.bin, the file that MindStudio Insight opens."
    trace = [Text(f"The trace, for Perfetto: {launch.trace_file}")] if launch.trace_file else []
    return [Text(insight if launch.insight_file else absent), *trace]


def _in_full(launch: Launch) -> Iterator[Block]:
    yield from _findings(launch)
    yield from filled([tables.pipes(launch)])
    yield from charts.pipe_map(launch)
    yield from filled([tables.balance(launch)])
    yield from charts.block_times(launch)
    yield from charts.bandwidth_map(launch)
    yield from charts.roofline(launch)
    yield from filled([tables.rooflines(launch), *tables.figures(launch)])
    yield from charts.timeline(launch)
    yield from filled([tables.instructions(launch.instructions)])
    yield from filled([tables.lines(launch.lines)])
    if launch.source == "device":
        absent = [group for group in _GROUPS if not any(group in core.counters for core in launch.cores)]
        if absent:
            yield Text(f"Not in this profile: {', '.join(absent)}. The metric group Default collects them.")
        if not launch.rooflines:
            yield Text("No roofline: it takes ArithmeticUtilization and Memory, for every core.")
    yield from _files(launch)


def _prints(result: KernelResult, run_dir: Path, rows: int | None) -> list[Section]:
    prints = result.prints
    if not prints:
        return []
    problems = prints["problems"]
    unshown = [f"{len(problems) - rows:,} more tensors are left out."] if rows and problems[rows:] else []
    folder = run_dir / prints["folder"]
    blocks = [
        *_warnings([*problems[:rows], *unshown]),
        *filled([tables.texts(prints["text"], rows), tables.tensors(prints["tensors"], rows)]),
        Text(
            f"To check them: fusebench accuracy REFERENCE {folder}" if prints["tensors"] else f"In {folder}"
        ),
    ]
    return [Section("Prints", blocks)]


def _sheets(result: KernelResult, details: Details) -> list[Table]:
    launches, prints = details.launches, result.prints or {"text": [], "tensors": []}
    differences = [
        (pair.variant_name or "", None, tables.differences(pair.differences))
        for pair in _matched(details.pairs)
    ]
    makers: dict[str, Callable[[Launch], Table]] = {
        "Pipes": tables.pipes,
        "Balance": tables.balance,
        "Counters": tables.all_figures,
        "Roofline": tables.rooflines,
        "Blocks": tables.blocks,
        "Instructions": lambda launch: tables.instructions(launch.instructions),
        "Source lines": lambda launch: tables.lines(launch.lines),
    }
    notes = [result.error, *(result.warnings)]
    detailed = launches
    if len(launches) > _LAUNCHES_IN_BOOK:
        detailed = [kernel.typical for kernel in kernels_of(launches)[:_LAUNCHES_IN_BOOK]]
        notes.append(
            f"The detailed sheets have the median launch of up to {_LAUNCHES_IN_BOOK} kernels. "
            "kernels.json has every launch."
        )
    sheets = [
        tables.pairs(details.pairs),
        tables.stacked("Differences", differences),
        tables.kernels(result.kernels or [], None),
        tables.launches(launches),
        *(
            tables.stacked(title, [(launch.name, launch.index, make(launch)) for launch in detailed])
            for title, make in makers.items()
        ),
        tables.texts(prints["text"], None),
        tables.tensors(prints["tensors"], None),
        tables.notes(notes, launches),
    ]
    return filled(sheets)
