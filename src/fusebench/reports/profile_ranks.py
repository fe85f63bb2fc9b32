"""The views of what happens between ranks: their links, and who keeps the others waiting."""

from collections import defaultdict
from collections.abc import Sequence

from fusebench.profiles.links import place_of
from fusebench.profiles.results import Analysis, Bandwidth
from fusebench.render.document import Block, Chart, Column, Table, Text, table_of
from fusebench.reports.profile_charts import BLUES
from fusebench.reports.profile_tables import US

_NAMED_LINKS = 5
_LABELLED_CELLS = 16


def links_table(analysis: Analysis) -> Table:
    columns = {
        "source": Column("From"),
        "target": Column("To"),
        "transport": Column("Link"),
        "size_mb": Column("Size (MB)", ",.3f"),
        "transit_us": Column("Transit (us)", US),
        "gb_per_s": Column("GB/s", ",.2f", bar=True),
        "of_usual_pct": Column("Of like links (%)", ".0f"),
    }
    slowest_first = sorted(analysis.links, key=lambda link: not link.slow)
    note = (
        "A member is a rank whose capture is missing. Under 1 MB a link shows its latency, and is not judged."
    )
    return table_of("Links between ranks", slowest_first, columns, note)


def collectives_table(analysis: Analysis) -> Table:
    columns = [
        Column("Collective"),
        Column("Step", "d"),
        Column("Longest (us)", US),
        Column("Waited (us)", US, bar=True),
        Column("Late"),
        Column("It was doing"),
    ]
    rows = [
        (call.name, call.step, call.duration_us, call.wait_us, call.late or "not known", call.doing or "")
        for call in analysis.long_collectives
    ]
    return Table("Long collectives", columns, rows, "Among the ranks that were captured.")


def findings(analysis: Analysis) -> list[Block]:
    found: list[Block] = []
    if slow := sorted(
        (link for link in analysis.links if link.slow), key=lambda link: link.of_usual_pct or 0
    ):
        lines = [
            f"{link.source} to {link.target} ({link.transport}): {link.gb_per_s:.1f} GB/s, "
            f"{link.of_usual_pct:.0f}% of the speed of like links."
            for link in slow[:_NAMED_LINKS]
        ]
        lines += [f"And {len(slow) - _NAMED_LINKS} more."] * (len(slow) > _NAMED_LINKS)
        found.append(Text("\n".join(lines), "warn", "Slow links"))
    if worst := next((call for call in analysis.long_collectives if call.late), None):
        text = (
            f"The others waited {worst.wait_us:,.0f} us for it, of the {worst.duration_us:,.0f} us that "
            f"{worst.name} took. {worst.doing}"
        )
        found.append(Text(text, heading=f"Late: {worst.late}"))
    return found


def bandwidth_maps(analysis: Analysis) -> list[Chart]:
    by_transport = defaultdict(list)
    for link in analysis.links:
        by_transport[link.transport].append(link)
    return [_bandwidth_map(*entry) for entry in by_transport.items()]


def _bandwidth_map(transport: str, links: Sequence[Bandwidth]) -> Chart:
    rates = {(link.source, link.target): round(link.gb_per_s, 2) for link in links}
    sources, targets = (sorted(set(ends), key=place_of) for ends in zip(*rates, strict=True))
    trace = {
        "type": "heatmap",
        "x": targets,
        "y": sources,
        "z": [[rates.get((source, target)) for target in targets] for source in sources],
        "zmin": 0,
        "zmax": max(rates.values()),
        "colorscale": BLUES,
        "xgap": 1,
        "ygap": 1,
        "hoverongaps": False,
        "texttemplate": "%{z:.1f}" * (len(targets) <= _LABELLED_CELLS),
        "colorbar": {"title": {"text": "GB/s"}},
        "hovertemplate": "%{y} to %{x}: %{z:.2f} GB/s<extra></extra>",
    }
    layout = {
        "height": 200 + min(30 * len(sources), 700),
        "xaxis": {"title": {"text": "To"}, "type": "category", "showgrid": False},
        "yaxis": {"title": {"text": "From"}, "type": "category", "autorange": "reversed", "showgrid": False},
    }
    return Chart(f"Bandwidth between ranks: {transport}", [trace], layout)
