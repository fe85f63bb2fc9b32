"""A side's ranks as one: how they find each other, their replies joined, and the rank that is waited for."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fusebench.files import read_json, write_json
from fusebench.worker.outputs import INDEX
from fusebench.worker.protocol import Examined, MemoryUse, OutputSummary, SideInfo
from fusebench.worker.ranks import FOLDER, RENDEZVOUS
from fusebench.worker.readings import is_rate

ON_RANK = " on rank "
_LEAST_LATE_S = 0.001
_LEAST_LATE_SHARE = 0.1


def environment(rank: int, count: int, rendezvous: Path, first_device: str) -> dict[str, str]:
    """Returns a rank's variables, as torchrun sets them. LOCAL_RANK is the index of its device."""
    local = rank + int(first_device.partition(":")[2] or 0)
    numbers = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    texts = {RENDEZVOUS: str(rendezvous), "GLOO_SOCKET_IFNAME": "lo"}
    return texts | {name: str(number) for name, number in numbers.items()}


def rank_folders(folder: Path) -> list[Path]:
    """Returns each rank's folder of one call's outputs, or `folder` itself."""
    count = len(list(folder.glob(FOLDER.format("*"))))
    return [folder / FOLDER.format(rank) for rank in range(count)] or [folder]


def join_outputs(folder: Path) -> None:
    """Writes one index of what all ranks saved, in which each name says its rank."""
    index = [
        entry
        | {"name": f"{entry['name']}{ON_RANK}{rank}"}
        | ({"file": f"{own.name}/{entry['file']}"} if "file" in entry else {})
        for rank, own in enumerate(rank_folders(folder))
        for entry in read_json(own / INDEX)
    ]
    write_json(folder / INDEX, index)


def joined(request: str, replies: Sequence[Any], device: str) -> Any:
    """Joins the ranks' replies. Where they hold the same model and say the same, it is the first's."""
    if request == "arrivals":
        return [times for (times,) in replies]
    if len(replies) == 1:
        return replies[0]
    if request == "memory":
        return _memory(replies, shared=device == "cpu")
    return _JOINS[request](replies) if request in _JOINS else replies[0]


def _side_info(replies: Sequence[SideInfo]) -> SideInfo:
    items = {name: sum(reply["items"].get(name, 0) for reply in replies) for name in replies[0]["items"]}
    return {
        **replies[0],
        "items": items,
        "has_stepped": any(reply["has_stepped"] for reply in replies),
        "prepare_s": max(reply["prepare_s"] for reply in replies),
    }


def _examined(replies: Sequence[Examined]) -> Examined:
    draws = [reply["draws"] for reply in replies]
    return {
        "seconds": max(reply["seconds"] for reply in replies),
        "added_bytes": sum(reply["added_bytes"] for reply in replies),
        "draws": " ".join(map(str, draws)) if any(draws) else None,
        "trains": any(reply["trains"] for reply in replies),
        "compiled": any(reply["compiled"] for reply in replies),
        "lingers": any(reply["lingers"] for reply in replies),
        "unfinished": any(reply["unfinished"] for reply in replies),
        "overwritten": _all_names([reply["overwritten"] for reply in replies]),
        "reused": _all_names([reply["reused"] for reply in replies]),
        "weight_dtypes": _all_names([reply["weight_dtypes"] for reply in replies]),
        "passes": max(reply["passes"] for reply in replies),
        "summary": _summary(dict(enumerate(reply["summary"] for reply in replies))),
        "media": replies[0]["media"],
    }


def _summary(by_rank: dict[int, OutputSummary]) -> OutputSummary:
    outputs = {
        f"{name}{ON_RANK}{rank}": tensor
        for rank, summary in by_rank.items()
        for name, tensor in summary["outputs"].items()
    }
    return {"call": next(iter(by_rank.values()))["call"], "outputs": outputs}


def _summaries(replies: Sequence[Sequence[OutputSummary]]) -> list[OutputSummary]:
    """Keeps the calls that all ranks summarised, and any in which one of them saw NaN or Inf."""
    by_call: dict[int, dict[int, OutputSummary]] = {}
    for rank, summaries in enumerate(replies):
        for summary in summaries:
            by_call.setdefault(summary["call"], {})[rank] = summary
    return [
        summary
        for _, by_rank in sorted(by_call.items())
        for summary in [_summary(by_rank)]
        if len(by_rank) == len(replies)
        or {"NaN", "Inf"} & {output["flaw"] for output in summary["outputs"].values()}
    ]


def _readings(replies: Sequence[Sequence[dict[str, float]]]) -> list[dict[str, float]]:
    """Joins the metrics. A rate is the ranks' total, and any other is the worst rank's."""
    return [
        {
            name: (sum if is_rate(name) else max)(reading[name] for reading in turn if name in reading)
            for name in dict.fromkeys(name for reading in turn for name in reading)
        }
        for turn in zip(*replies, strict=True)
    ]


def _memory(replies: Sequence[MemoryUse], shared: bool) -> MemoryUse:
    """Joins the memory figures. The peak is the largest rank's."""

    def over(pick: Callable[[list[int]], int], values: Iterator[int | None]) -> int | None:
        known = [value for value in values if value is not None]
        return pick(known) if len(known) == len(replies) else None

    return {
        "peak_bytes": over(max, (reply["peak_bytes"] for reply in replies)),
        "held_bytes": over(sum if shared else max, (reply["held_bytes"] for reply in replies)),
        "free_bytes": over(min, (reply["free_bytes"] for reply in replies)),
    }


def _union(replies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for reply in replies for key, value in reply.items()}


def _all_names(replies: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for reply in replies for name in reply))


_JOINS: dict[str, Callable[[Any], Any]] = {
    "load": _side_info,
    "time": max,
    "threads": max,
    "examine": _examined,
    "summaries": _summaries,
    "readings": _readings,
    "precisions": _all_names,
    "metric_names": _all_names,
    "software": _union,
}


def straggler(steps: Sequence[Sequence[Sequence[float]]], step_s: float) -> tuple[int, float] | None:
    """Returns the rank that is the latest in every one of some steps, and by how many seconds.

    A step is each rank's times of arrival. All ranks end together after a collective, so the ends say little.
    """
    late_s = [_lateness_s(arrivals) for arrivals in steps]
    latest = {ranks_s.index(max(ranks_s)) for ranks_s in late_s}
    leads_s = [max(ranks_s) - statistics.median(sorted(ranks_s)[:-1]) for ranks_s in late_s]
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
