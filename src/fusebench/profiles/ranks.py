"""Which rank holds the others up: over whole steps, and at each long collective."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fusebench.profiles import names
from fusebench.profiles.critical_path import host_calls
from fusebench.profiles.intervals import Cover
from fusebench.profiles.results import DeviceProfile, LongCollective, SlowRank
from fusebench.profiles.tables import (
    COLLECTIVE,
    COPY,
    UNKNOWN,
    Profile,
    Table,
    end_ns,
    is_timed,
    op_keys,
    starts_with,
)

# A collective is long from this share of a step. A rank is late if the others waited this share of it.
_LONG_SHARE, _LATE_SHARE = 0.01, 0.05
# If ranks are missing, the last of those that were captured may itself have waited for most of the call.
_LATE_SHARE_OF_SOME = 0.5
_MOST_LISTED = 100
# The members of a collective leave it within this time, or this share of its duration, of each other.
_TOGETHER_US, _TOGETHER_SHARE = 100, 0.25


def slow_rank(devices: Sequence[DeviceProfile], spread: float) -> SlowRank | None:
    """Find the rank that the others wait for: it spends least time in collectives, and most outside them."""
    timed = [(device, device.all_steps) for device in devices if device.all_steps]
    if len(timed) < 2 or any(device.started_early for device in devices):
        return None
    steps = np.array([[device.step_count or 1] for device, _ in timed])
    # A wait for data lies outside the device's tasks. Wall times count it, if all ranks have them.
    walls = all(time.wall_us is not None for _, time in timed)
    figures = (
        np.array([[t.computing_us, t.idle_us if walls else t.free_us, t.exposed_us] for _, t in timed])
        / steps
    )
    own, mean_step = figures[:, :2].sum(axis=1), figures.sum(axis=1).mean()
    # Where a rank's marks begin moves its idle time, but not how long the others wait for it.
    lateness = -figures[:, 2] if figures[:, 2].any() else own
    # Without collectives or steps, idle time shows only how long each rank was recorded.
    if not figures[:, 2].any() and not all(device.steps for device, _ in timed):
        lateness = figures[:, 0]
    slow, quick = int(lateness.argmax()), int(lateness.argmin())
    lag = own[slow] - own[quick]
    if min(lag, np.ptp(lateness)) <= spread * mean_step or not mean_step:
        return None
    computing, idle, _ = figures[slow] - figures[quick]
    device = timed[slow][0]
    evidence = (
        f"Outside communication it spends {lag:,.0f} us a step more than {timed[quick][0].label} "
        f"({lag / mean_step:.1%} of the step): {computing:+,.0f} us computing and {idle:+,.0f} us idle."
    )
    return SlowRank(device.label, device.rank, device.device_id, evidence)


class Activity(NamedTuple):
    """The little that is kept of a rank while the others are read."""

    device: DeviceProfile
    collectives: Table
    tasks: Table
    host: Table


def activity_of(profile: Profile, device: DeviceProfile) -> Activity | None:
    tasks, operators = profile.tasks, profile.operators
    if not is_timed(tasks) or not (tasks.kind == COLLECTIVE).any():
        return None
    calls = tasks[(tasks.kind == COLLECTIVE) & ~tasks.step.isin(profile.left_out_steps)].sort_values(
        "start_ns"
    )
    if calls.empty:
        return None
    # HCCL numbers each group's calls in their names. Elsewhere only their order tells them apart.
    numbered = starts_with(calls.name, "hcom_")
    calls = pd.DataFrame(
        {
            "step": calls.step,
            "name": np.where(numbered, calls.name, calls.op_type),
            "group": calls.group.to_numpy(),
            "start_ns": calls.start_ns,
            "end_ns": end_ns(calls),
            "us": calls.duration_us,
        }
    )
    calls["turn"] = calls.groupby(["step", "name", "group"]).cumcount()
    work, kept = tasks[tasks.kind != COPY], ["name", "start_ns", "duration_us"]
    host = host_calls(operators) if is_timed(operators) else operators.iloc[:0]
    return Activity(device, calls, work[kept].assign(name=op_keys(work)), host[kept])


def long_collectives(ranks: Sequence[Activity], job_ranks: int | None) -> list[LongCollective]:
    """List the long collectives, and who came late to each.

    Longest wait first. All leave a collective together, so the rank that is in it least came last.
    """
    if len(ranks) < 2:
        return []
    calls = pd.concat([rank.collectives.assign(rank=at) for at, rank in enumerate(ranks)], ignore_index=True)
    calls["call"] = calls.groupby(["step", "name", "group", "turn"]).ngroup()
    calls = calls[calls.groupby("call").call.transform("size") > 1]
    # Hosts' clocks differ. Each rank's offset is how its ends usually lie against those of the first.
    lead = calls.end_ns - calls.groupby("call").end_ns.transform("first")
    calls = calls.assign(lead_us=(lead - lead.groupby(calls["rank"]).transform("median")) / 1000)
    longest = (
        calls.sort_values("us").groupby("call")[["us", "lead_us"]].transform("last").reindex(calls.index)
    )
    together = (calls.lead_us - longest.lead_us).abs() <= np.maximum(
        _TOGETHER_US, _TOGETHER_SHARE * longest.us
    )
    steps = [
        rank.device.all_steps.whole_us / (rank.device.step_count or 1)
        for rank in ranks
        if rank.device.all_steps
    ]
    calls = calls.assign(longest_us=longest.us)[
        together & (longest.us >= _LONG_SHARE * max(steps, default=0))
    ]
    calls = calls.assign(members=calls.groupby("call").call.transform("size"))
    last = calls[calls.members > 1].sort_values("us", kind="stable").drop_duplicates("call")
    last = last.assign(wait_us=last.longest_us - last.us).nlargest(_MOST_LISTED, ["wait_us", "longest_us"])
    late_share = _LATE_SHARE_OF_SOME if (job_ranks or 0) > len(ranks) else _LATE_SHARE
    head_start_us = max(rank.device.head_start_us for rank in ranks)
    skewed = any(rank.device.started_early for rank in ranks)
    rows = []
    for call in last.itertuples():
        rank = ranks[call.rank]
        wait_us = call.wait_us - head_start_us * (call.step == rank.collectives.step.iloc[0])
        late = not skewed and wait_us > 0 and wait_us >= late_share * call.longest_us
        rows.append(
            LongCollective(
                name=call.name,
                step=None if call.step == UNKNOWN else call.step,
                ranks=call.members,
                duration_us=round(call.longest_us, 3),
                wait_us=round(call.wait_us, 3),
                late=rank.device.label if late else None,
                late_rank=rank.device.rank if late else None,
                doing=_doing(rank, call.start_ns - round(call.wait_us * 1000), call.start_ns)
                if late
                else None,
            )
        )
    return rows


def _doing(rank: Activity, start: int, end: int) -> str:
    """Say what a late rank did while the others waited."""

    def during(table: Table) -> tuple[float, str]:
        starts, ends = table.start_ns.to_numpy().clip(start, end), end_ns(table).clip(start, end)
        inside = ends > starts
        spent = pd.Series(ends[inside] - starts[inside]).groupby(table.name[inside].to_numpy()).sum()
        top = f"{names.shortened(spent.idxmax(), 50)} ({spent.max() / 1000:,.0f} us)" if len(spent) else ""
        return Cover(starts[inside], ends[inside]).length_us * 1000 / max(end - start, 1), top

    (busy, task), (in_operators, operator) = during(rank.tasks), during(rank.host)
    if busy >= 0.5:
        return f"Busy for {busy:.0%} of the wait, most with {task}."
    idle = "" if rank.device.kind == "host" else f"The device was idle for {1 - busy:.0%} of the wait. "
    if rank.host.empty:
        return f"{idle}The host's operators are not recorded."
    most = f", most in {operator}" if operator else ""
    return f"{idle}The host was in operators for {in_operators:.0%} of it{most}."
