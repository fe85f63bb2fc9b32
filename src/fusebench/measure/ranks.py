"""A side's ranks as one: how they find each other, their replies joined, and the rank that is waited for."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fusebench.files import read_json, write_json
from fusebench.worker.outputs import INDEX
from fusebench.worker.protocol import Abilities, Examined, MemoryUse, OutputSummary
from fusebench.worker.ranks import FOLDER, RENDEZVOUS
from fusebench.worker.readings import is_rate

ON_RANK = " on rank "
_LEAST_LATE_S = 0.001
_LEAST_LATE_SHARE = 0.1


def environment(rank: int, count: int, rendezvous: Path, first_device: str) -> dict[str, str]:
    """As torchrun's. Programs take LOCAL_RANK for their device's index, so that is what it holds."""
    local = rank + int(first_device.partition(":")[2] or 0)
    numbers = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    texts = {RENDEZVOUS: str(rendezvous), "GLOO_SOCKET_IFNAME": "lo"}
    return texts | {name: str(number) for name, number in numbers.items()}


def rank_folders(folder: Path) -> list[Path]:
    """Of one call's outputs: each rank's, or `folder` itself."""
    count = len(list(folder.glob(FOLDER.format("*"))))
    return [folder / FOLDER.format(rank) for rank in range(count)] or [folder]


def join_outputs(folder: Path) -> None:
    """One index of what all ranks saved, in which each name says its rank."""
    index = [
        entry
        | {"name": f"{entry['name']}{ON_RANK}{rank}"}
        | ({"file": f"{own.name}/{entry['file']}"} if "file" in entry else {})
        for rank, own in enumerate(rank_folders(folder))
        for entry in read_json(own / INDEX)
    ]
    write_json(folder / INDEX, index)


def joined(request: str, replies: Sequence[Any], device: str) -> Any:
    """One reply for all ranks. Where they hold the same model and say the same, it is the first's."""
    if request == "arrivals":
        return [times for (times,) in replies]
    if len(replies) == 1:
        return replies[0]
    if request == "memory":
        return _memory(replies, shared=device == "cpu")
    return _JOINS[request](replies) if request in _JOINS else replies[0]


def _abilities(replies: Sequence[Abilities]) -> Abilities:
    items = {name: sum(one["items"].get(name, 0) for one in replies) for name in replies[0]["items"]}
    return {
        **replies[0],
        "items": items,
        "has_stepped": any(one["has_stepped"] for one in replies),
        "prepare_s": max(one["prepare_s"] for one in replies),
    }


def _examined(replies: Sequence[Examined]) -> Examined:
    draws = [one["draws"] for one in replies]
    return {
        "seconds": max(one["seconds"] for one in replies),
        "added_bytes": sum(one["added_bytes"] for one in replies),
        "draws": " ".join(map(str, draws)) if any(draws) else None,
        "trains": any(one["trains"] for one in replies),
        "lingers": any(one["lingers"] for one in replies),
        "unfinished": any(one["unfinished"] for one in replies),
        "overwritten": _all_names([reply["overwritten"] for reply in replies]),
        "reused": _all_names([reply["reused"] for reply in replies]),
        "weight_dtypes": _all_names([reply["weight_dtypes"] for reply in replies]),
        "passes": max(reply["passes"] for reply in replies),
        "summary": _summary(dict(enumerate(one["summary"] for one in replies))),
        "media": replies[0]["media"],
    }


def _summary(by_rank: dict[int, OutputSummary]) -> OutputSummary:
    outputs = {
        f"{name}{ON_RANK}{rank}": seen
        for rank, one in by_rank.items()
        for name, seen in one["outputs"].items()
    }
    return {"call": next(iter(by_rank.values()))["call"], "outputs": outputs}


def _summaries(replies: Sequence[Sequence[OutputSummary]]) -> list[OutputSummary]:
    """The calls that all ranks looked at, and any in which one of them saw NaN or Inf."""
    by_call: dict[int, dict[int, OutputSummary]] = {}
    for rank, summaries in enumerate(replies):
        for one in summaries:
            by_call.setdefault(one["call"], {})[rank] = one
    return [
        summary
        for _, seen in sorted(by_call.items())
        for summary in [_summary(seen)]
        if len(seen) == len(replies) or {"NaN", "Inf"} & {one["flaw"] for one in summary["outputs"].values()}
    ]


def _readings(replies: Sequence[Sequence[dict[str, float]]]) -> list[dict[str, float]]:
    """A rate is the ranks' total, and any other is the worst rank's."""
    return [
        {
            name: (sum if is_rate(name) else max)(one[name] for one in turn if name in one)
            for name in dict.fromkeys(name for one in turn for name in one)
        }
        for turn in zip(*replies, strict=True)
    ]


def _memory(replies: Sequence[MemoryUse], shared: bool) -> MemoryUse:
    """The peak is the largest rank's."""

    def over(pick: Callable[[list[int]], int], values: Iterator[int | None]) -> int | None:
        known = [value for value in values if value is not None]
        return pick(known) if len(known) == len(replies) else None

    return {
        "peak_bytes": over(max, (one["peak_bytes"] for one in replies)),
        "held_bytes": over(sum if shared else max, (one["held_bytes"] for one in replies)),
        "free_bytes": over(min, (one["free_bytes"] for one in replies)),
    }


def _union(replies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for one in replies for key, value in one.items()}


def _all_names(replies: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for one in replies for name in one))


_JOINS: dict[str, Callable[[Any], Any]] = {
    "load": _abilities,
    "time": max,
    "threads": max,
    "examine": _examined,
    "summaries": _summaries,
    "readings": _readings,
    "precisions": _all_names,
    "metric_names": _all_names,
    "imported_sources": _union,
    "software": _union,
}


def straggler(steps: Sequence[Sequence[Sequence[float]]], step_s: float) -> tuple[int, float] | None:
    """The rank that is the latest in every one of some steps, and by how many seconds.

    A step is each rank's times of arrival. All ranks end together after a collective, so the ends say little.
    """
    late_s = [_lateness_s(arrivals) for arrivals in steps]
    latest = {one.index(max(one)) for one in late_s}
    leads_s = [max(one) - statistics.median(sorted(one)[:-1]) for one in late_s]
    if len(latest) > 1 or min(leads_s) < max(_LEAST_LATE_S, _LEAST_LATE_SHARE * step_s):
        return None
    return latest.pop(), statistics.median(leads_s)


def _lateness_s(arrivals: Sequence[Sequence[float]]) -> list[float]:
    if len(set(map(len, arrivals))) > 1:
        arrivals = [times[-1:] for times in arrivals]
    firsts = [min(meeting) for meeting in zip(*arrivals, strict=True)]
    totals = []
    for times in arrivals:
        late = [own - first for own, first in zip(times, firsts, strict=True)]
        # If the others went on without waiting, this rank is still late by what was counted before.
        carried = (late[at] for at in range(len(late) - 1) if firsts[at + 1] < times[at])
        totals.append(sum(late) - sum(carried))
    return totals
