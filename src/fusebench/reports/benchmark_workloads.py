"""What a benchmark's report shows of some workloads alone: metrics, phases, losses, texts and pictures."""

import re
from collections.abc import Sequence
from pathlib import Path

from fusebench.files import read_json
from fusebench.render.document import (
    BASELINE_DOTS,
    VARIANT_COLOUR,
    Block,
    Cell,
    Chart,
    Column,
    Marked,
    Pictures,
    Table,
    gain_columns,
)
from fusebench.render.units import plural
from fusebench.result import Comparison
from fusebench.worker.readings import LATENCY, PEAK_MEMORY, unit_of

_TEXTS = "texts.json"
_SHOWN_IN = {"s": ("ms", 1e3), "bytes": ("MB", 2**-20), "1/s": ("a second", 1)}
_WORDS = {"faster": "better", "slower": "worse"}
_LABELS = {
    LATENCY: "a step",
    PEAK_MEMORY: "peak memory",
    "ttft_s": "time to the first token",
    "tpot_s": "time per later token",
    "denoising_step_s": "the denoiser in one denoising step",
    "other_s": "between the components",
}


def has_own_metrics(comparison: Comparison) -> bool:
    return bool(comparison.metrics.keys() - {LATENCY, PEAK_MEMORY}) or comparison.deciding_metric != LATENCY


def metrics(comparisons: Sequence[Comparison]) -> Table:
    columns = [
        Column("Variant"),
        Column("Metric"),
        Column("Unit"),
        Column("Before", ",.2f"),
        Column("After", ",.2f"),
        *gain_columns(),
        Column("Verdict", toned=True),
    ]
    rows: list[list[Cell]] = []
    for comparison in comparisons:
        for name, metric in comparison.metrics.items():
            unit, scale = _SHOWN_IN[unit_of(name) or "s"]
            remarks = [
                *filter(None, [_LABELS.get(name)]),
                *["decides"] * (name == comparison.deciding_metric),
            ]
            label = f"{name} ({'; '.join(remarks)})" if remarks else name
            if metric is None:
                rows.append([comparison.variant, label, unit, *[None] * 5, "too few requests"])
                continue
            figures = (metric.improvement_pct, metric.ci_low_pct, metric.ci_high_pct)
            verdict = "no interval" if figures[1] is None and metric.verdict != "wrong" else metric.verdict
            values = (scale * metric.baseline, scale * metric.variant)
            rows.append([comparison.variant, label, unit, *values, *figures, _WORDS.get(verdict, verdict)])
    table = Table(
        "Metrics", columns, rows, "A positive gain is better: less time or memory, or a higher rate."
    )
    return table.without("Variant") if len(comparisons) == 1 else table


def requests(comparisons: Sequence[Comparison]) -> Table:
    shares = ("Failed %, 95% low", "Failed %, 95% high", "Within limits %", "Cached %", "Client lag ms")
    counts = (Column(title, ",d") for title in ("Sent", "Failed", "Short"))
    columns = [Column("Variant"), Column("Side"), *counts, *(Column(title, ".1f") for title in shares)]
    rows: list[list[Cell]] = [
        [
            *(comparison.variant, role, side.sent, side.failed, side.short),
            *(side.failed_ci_low_pct, side.failed_ci_high_pct, side.within_limits_pct, side.cached_pct),
            1e3 * side.lag_p99_s,
        ]
        for comparison in comparisons
        for role, side in comparison.requests.items()
    ]
    table = Table("Requests", columns, rows, "The run's folder `requests` has a record of each.")
    return table.without("Variant") if len(comparisons) == 1 else table


def quality(comparisons: Sequence[Comparison]) -> Table:
    figures = (Column(title, ".4g") for title in ("Value", "The baseline's", "At least", "At most"))
    rows: list[list[Cell]] = [
        [
            comparison.variant,
            score.function,
            "infinite" if (score.value or 0) > 1e308 else score.value,
            *("" if value is None else value for value in (score.baseline, score.min, score.max)),
            "no limit" if score.min is None and score.max is None else "passed" if score.met else "failed",
        ]
        for comparison in comparisons
        for score in (comparison.accuracy_detail.quality if comparison.accuracy_detail else ())
    ]
    table = Table(
        "Quality", [Column("Variant"), Column("Figure"), *figures, Column("Check", toned=True)], rows
    )
    return table.without("Variant") if len(comparisons) == 1 else table


def evaluation(comparisons: Sequence[Comparison]) -> Table:
    titles = ("Baseline's score", "Variant's score", "Drop", "95% low", "95% high", "Drop allowed")
    columns = [Column("Variant"), Column("Examples", ",d"), *(Column(title, ".4g") for title in titles)]
    rows: list[list[Cell]] = [
        [
            comparison.variant,
            *(found.examples, found.baseline, found.variant),
            *(found.drop, found.ci_low, found.ci_high, found.max_drop),
            "passed" if found.met else "failed",
        ]
        for comparison in comparisons
        if (found := comparison.evaluation)
    ]
    table = Table("Your examples", [*columns, Column("Check", toned=True)], rows)
    return table.without("Variant") if len(comparisons) == 1 else table


def phases(comparison: Comparison) -> list[Table]:
    """List the operators of each part of a step."""
    columns = [
        Column("Operator", operator=True),
        Column("Saving", "+,.1f", bar=True),
        Column("Low", "+,.1f"),
        Column("High", "+,.1f"),
        Column("Baseline", ",.1f"),
        Column("Variant", ",.1f"),
        Column("Above the noise"),
    ]
    keys = ("op_type", "saving_us", "ci_low_us", "ci_high_us", "baseline_us", "variant_us")
    tables = []
    for name, phase in (comparison.explanation or {}).get("phases", {}).items():
        operators, total = sorted(phase["operators"], key=lambda row: not row["resolved"]), phase["total"]
        rows = [[*(row[key] for key in keys), "yes" if row["resolved"] else "no"] for row in operators]
        interval = (
            ""
            if total["ci_low_us"] is None
            else f" ({total['ci_low_us']:+,.0f} to {total['ci_high_us']:+,.0f})"
        )
        note = f"In us a step. Together they save {total['saving_us']:+,.0f}{interval}."
        tables += [Table(f"{name}: operators of {comparison.variant}", columns, rows, note)] if rows else []
    return tables


def losses(comparison: Comparison) -> list[Chart]:
    traces = [
        {
            "name": name,
            "x": list(range(1, len(comparison.losses[role]) + 1)),
            "y": comparison.losses[role],
            "mode": "lines+markers",
            "line": {"color": colour, **line},
            "hovertemplate": "Step %{x}<br>Loss: %{y:.5g}",
        }
        for role, name, colour, line in (
            ("baseline", "baseline", BASELINE_DOTS, {"width": 5}),
            ("variant", comparison.variant, VARIANT_COLOUR, {"dash": "dot"}),
        )
        if comparison.losses.get(role)
    ]
    layout = {
        "xaxis": {"title": {"text": "training step"}, "tickformat": "d"},
        "yaxis": {"title": {"text": "loss"}},
    }
    note = "The steps that were checked, from the same weights. accuracy.calls sets how many."
    return [Chart("Loss", traces, layout, note)] if traces else []


def side_by_side(comparison: Comparison, of_baseline: Sequence[str], run_dir: Path) -> list[Block]:
    """Show what both sides wrote or drew."""
    before, after = (
        {Path(path).name: run_dir / path for path in paths if (run_dir / path).is_file()}
        for paths in (of_baseline, comparison.media)
    )
    pairs = {name: (before[name], after[name]) for name in after if name in before}
    blocks: list[Block] = []
    if _TEXTS in pairs:
        ours, theirs = map(read_json, pairs[_TEXTS])
        pairs_of_texts = dict.fromkeys(zip(ours["prompts"], ours["texts"], theirs["texts"], strict=False))
        rows = [[prompt, *_parting(*texts)] for prompt, *texts in pairs_of_texts]
        columns = list(map(Column, ("Prompt", "The texts", "Baseline", comparison.variant)))
        note = "What each side writes by itself. Greedy text may fork at a near-tie, which is no fault."
        blocks.append(Table("Texts", columns, rows, note))
    pictures = [
        (f"{side}, {Path(name).stem.replace('-', ' ')}", file.read_bytes())
        for name, files in pairs.items()
        if name.endswith(".png")
        for side, file in zip(("baseline", comparison.variant), files, strict=True)
    ]
    return [*blocks, *([Pictures("Outputs", pictures)] if pictures else [])]


def _parting(ours: str, theirs: str) -> list[Cell]:
    """Say whether two texts are equal, and mark each from the word at which they part."""
    if ours == theirs:
        return ["are equal", ours, theirs]
    same = next(
        (at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b),
        len(min(ours, theirs, key=len)),
    )
    at = len(re.sub(r"[A-Za-z0-9]{1,30}\Z", "", ours[:same]))
    where = f"part after {plural(at, 'character')}" if at else "part at once"
    return [where, *(Marked(text, text[at:]) for text in (ours, theirs))]


def is_shown(media: str) -> bool:
    return media.endswith((".png", _TEXTS))
