"""What collectives spent waiting and sending, and the bandwidth between ranks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fusebench.profiles import names
from fusebench.profiles.results import Bandwidth, Traffic
from fusebench.profiles.tables import UNKNOWN, Profile, Table, known, mapped

# A link is slow if it is this much under those that carry like loads. Small loads show only the latency.
_SLOW_PCT, _LEAST_MB = 20, 1


def traffic(transfers: Table) -> list[Traffic]:
    if transfers.empty:
        return []
    links, calls = (
        transfers[(transfers.link != "") & (transfers.size_mb > 0)],
        transfers[transfers.link == ""],
    )
    # For some collectives the profiler's table of times has no transit, though that of links does.
    on_links = links.groupby(["step", "name"], observed=True).transit_us.max()
    on_links = on_links.reindex(pd.MultiIndex.from_frame(calls[["step", "name"]])).to_numpy()
    waits = calls.wait_us.clip(upper=calls.duration_us)
    transits = calls.transit_us.mask(~(calls.transit_us > 0) & (on_links > 0), on_links)
    transits = transits.clip(upper=calls.duration_us - waits)
    calls = calls.assign(wait_us=waits, transit_us=transits, idle_us=calls.duration_us - waits - transits)
    rows = pd.concat([calls, links]).sort_index()
    rows = rows.assign(name=mapped(rows.name, names.collective_type))
    figures = ["wait_us", "transit_us", "size_mb", "idle_us", "duration_us"]
    sums = rows.groupby(["name", "link"], observed=True, sort=False)[figures].sum(min_count=1)
    return [
        # The profiler's megabytes are decimal here.
        Traffic(
            name, link, *map(known, (wait, transit, size, size / transit * 1e3 if transit else np.nan, *rest))
        )
        for (name, link), wait, transit, size, *rest in sums.itertuples()
    ]


def links_of(profile: Profile) -> Table:
    """Sum one rank's transfers over all its steps. Its own copies, from itself to itself, tell its place."""
    keys = ["name", "group", "transport", "source", "target"]
    links = profile.links.assign(**{key: profile.links[key].to_numpy() for key in keys[:3]})
    links["name"] = mapped(links.name, names.collective_kind)
    links = links.groupby(keys, as_index=False)[["size_mb", "transit_us"]].sum()
    return links.assign(rank=UNKNOWN if profile.rank is None else profile.rank)


def bandwidths(ranks: Sequence[Table], groups: dict[str, list[int]]) -> list[Bandwidth]:
    """Work out the bandwidth between each two ranks.

    The tables number ranks within each group. `groups` has the members of some.
    """
    if not ranks:
        return []
    links = pd.concat(ranks, ignore_index=True)
    # A rank reports its own links, so it is their source, unless its copies say otherwise.
    own = links.assign(copy=links.source == links.target)[links["rank"] != UNKNOWN]
    own = own.sort_values("copy", kind="stable").drop_duplicates(["group", "rank"], keep="last")
    members = dict(zip(zip(own.group, own.source, strict=True), own["rank"], strict=True))
    members |= {(group, at): rank for group, listed in groups.items() for at, rank in enumerate(listed)}
    links = links[(links.source != links.target) & (links.size_mb > 0) & (links.transit_us > 0)]
    if links.empty:
        return []

    def named(places: pd.Series) -> list[str]:
        return [
            f"rank {members[group, at]}" if (group, at) in members else f"member {at} of group {group[-3:]}"
            for group, at in zip(links.group, places, strict=True)
        ]

    rates = (links.size_mb / links.transit_us).where(links.size_mb >= _LEAST_MB)
    alike = rates.groupby([links.name, links.transport, np.log2(links.size_mb).round()])
    usual = alike.transform("quantile", 0.5, interpolation="higher")
    judged = rates.notna() & (alike.transform("count") > 1)
    links = links.assign(
        source=named(links.source),
        target=named(links.target),
        judged_us=links.transit_us.where(judged),
        usual_us=(links.size_mb / usual).where(judged),
    )
    figures = ["size_mb", "transit_us", "judged_us", "usual_us"]
    sums = links.groupby(["source", "target", "transport"])[figures].sum(min_count=1)
    ranks_by_name = {f"rank {rank}": int(rank) for rank in members.values()}
    rows = [
        Bandwidth(
            source=source,
            target=target,
            source_rank=ranks_by_name.get(source),
            target_rank=ranks_by_name.get(target),
            transport=transport,
            size_mb=size,
            transit_us=transit,
            gb_per_s=size / transit * 1e3,
            of_usual_pct=known(100 * usual_us / judged_us),
            slow=100 * usual_us / judged_us <= 100 - _SLOW_PCT,
        )
        for (source, target, transport), size, transit, judged_us, usual_us in sums.itertuples()
    ]
    return sorted(rows, key=lambda row: (place_of(row.source), place_of(row.target)))


def place_of(label: str) -> tuple[bool, list[str], int]:
    """Return a key that sorts ranks by number, and after them the members whose rank is not known."""
    word, number, *group = label.split()
    return word != "rank", group, int(number)
