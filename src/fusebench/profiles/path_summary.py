"""The critical path in figures, and as a chain of names for one step."""

import numpy as np
import pandas as pd

from fusebench.profiles.critical_path import host_calls
from fusebench.profiles.intervals import disjoint_parts, split
from fusebench.profiles.results import CriticalPath, PathLink, PathShare, Track
from fusebench.profiles.tables import (
    COPY,
    HOST,
    KIND_NAMES,
    UNKNOWN,
    Profile,
    Table,
    categorical,
    end_ns,
    is_timed,
    pick,
)

BETWEEN_OPERATORS = "(between operators)"
_LARGEST, _CHAIN_LINKS = 200, 2000


def named_pieces(profile: Profile) -> Table:
    """Return the path, with the host's pieces cut at its operators and named after them."""
    path = profile.path
    calls = host_calls(profile.operators[profile.operators.path_us > 0])
    starts, ends = disjoint_parts(calls.start_ns.to_numpy(), end_ns(calls))
    order = np.flatnonzero(ends > starts)
    order = order[np.argsort(starts[order])]
    starts, ends, called = starts[order], ends[order], calls.name.to_numpy()[order]
    cuts = np.concatenate([starts, ends])
    cuts = cuts[pick(path.kind, np.searchsorted(path.start_ns, cuts, "right") - 1) == HOST]
    rows, begins, stops = split(path.start_ns.to_numpy(), end_ns(path), cuts)
    pieces = path.iloc[rows].reset_index(drop=True)
    at = np.searchsorted(starts, begins, "right") - 1
    unknown = BETWEEN_OPERATORS if is_timed(profile.operators) else ""
    doing = pick(called, np.where(begins < pick(ends, at), at, UNKNOWN), unknown)
    names = categorical(np.where(pieces.kind == HOST, doing, pieces.name))
    return pieces.assign(start_ns=begins, duration_us=(stops - begins) / 1000, name=names)


def summarize_path(pieces: Table, origin_ns: int) -> CriticalPath | None:
    if pieces.empty:
        return None
    by_kind = pieces.duration_us.groupby(pieces.kind).sum().round(4)
    # A launch or a gap is named after the task that follows it, which did not cause it.
    work = pieces[(pieces.kind <= COPY) | (pieces.kind == HOST)]
    largest = work.groupby(["kind", "name"], observed=True).duration_us.sum().nlargest(_LARGEST).round(4)
    lengths = pieces.duration_us.groupby(pieces.step).sum().sort_values(kind="stable")
    step = int(lengths.index[(len(lengths) - 1) // 2])
    chain = pieces[pieces.step == step]
    kept = chain.nlargest(_CHAIN_LINKS, "duration_us").sort_index()
    kinds, starts = [KIND_NAMES[kind] for kind in kept.kind], (kept.start_ns - origin_ns) / 1000
    return CriticalPath(
        length_us=round(float(lengths.sum()), 4),
        parts_us={name: float(by_kind.get(kind, 0)) for kind, name in enumerate(KIND_NAMES)},
        largest=[PathShare(KIND_NAMES[kind], name, us) for (kind, name), us in largest.items()],
        step=None if step == UNKNOWN else step,
        chain=list(map(PathLink, kinds, kept.name.tolist(), starts.tolist(), kept.duration_us.tolist())),
        chain_links=len(chain),
    )


def path_lane(pieces: Table, origin_ns: int, slices: int) -> Track:
    """Draw the path for the timeline. In a long one, neighbours are merged and named after the longest."""
    bins = np.arange(len(pieces))
    starts, ends = pieces.start_ns.to_numpy(), pd.Series(end_ns(pieces))
    if len(pieces) > slices:
        width = pieces.duration_us.sum() / slices
        along = (pieces.duration_us.cumsum().to_numpy() // (width or 1)).astype(np.int64)
        long = (pieces.duration_us >= width).to_numpy()
        apart = (np.diff(along) > 0) | long[1:] | long[:-1] | (starts[1:] > ends.to_numpy()[:-1])
        bins = np.concatenate([[0], np.cumsum(apart)])
    longest = pieces.loc[pieces.duration_us.groupby(bins).idxmax()]
    firsts = pieces.start_ns.groupby(bins).min()
    return Track(
        "Critical path",
        longest.name.tolist(),
        ((firsts - origin_ns) / 1000).tolist(),
        ((ends.groupby(bins).max() - firsts) / 1000).tolist(),
        [KIND_NAMES[kind] for kind in longest.kind],
    )
