"""What the ranks of a job show only together: which are missing, and which began to record early."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from fusebench.profiles.results import Analysis, DeviceProfile, StepTime

# A head start matters from this share of the steps' time. With more steps than one, little is lost by it.
_ONLY_STEP_SHARE, _MANY_STEPS_SHARE = 0.05, 0.01


def measure_head_starts(devices: Sequence[DeviceProfile]) -> None:
    """Set how long each rank waited in its first step for a rank that began that step later.

    Ranks end a step together, so that is the extra length of its step, as far as it was spent in collectives.
    This needs no common clock.
    """
    by_step = defaultdict(list)
    for device in devices:
        for time in device.step_times:
            by_step[time.step].append(time)
    for device in devices:
        waits = [(_extra_wait_us(time, by_step[time.step]), time.whole_us or 1) for time in device.step_times]
        shares = [wait_us / whole_us for wait_us, whole_us in waits]
        # A difference that the later steps have too does not come from the start.
        if waits and shares[0] > 2 * statistics.median(shares[1:] or [0]):
            device.head_start_us = waits[0][0]


def _extra_wait_us(time: StepTime, peers: Sequence[StepTime]) -> float:
    # Without the host's marks, not every rank's step need have a wall time.
    by_wall = all(peer.wall_us is not None for peer in peers)
    return max(
        min(
            time.whole_us - peer.whole_us if by_wall else time.total_us - peer.total_us,
            time.exposed_us - peer.exposed_us,
        )
        for peer in peers
    )


def early_ranks(devices: Sequence[DeviceProfile]) -> list[DeviceProfile]:
    """Return the ranks whose head start is long enough to change their figures."""
    return [
        device
        for device in devices
        if device.all_steps
        and device.head_start_us
        > device.all_steps.whole_us * (_MANY_STEPS_SHARE if len(device.step_times) > 1 else _ONLY_STEP_SHARE)
    ]


def withhold_head_start(device: DeviceProfile) -> None:
    """Withhold all that a rank's wait for the others to begin would pass for."""
    device.started_early = True
    device.step_wall_us, device.walls_us, device.bottleneck = None, [], None
    device.step_times = [replace(time, wall_us=None) for time in device.step_times]
    device.all_steps = device.critical_path = None
    device.advice = [
        replace(advice, max_gain_pct=None)
        for advice in device.advice
        if advice.rule not in ("communication", "dispatch")
    ]


def withhold_unlike_bottlenecks(devices: Sequence[DeviceProfile]) -> None:
    """Withhold the bottleneck of a rank without pipe counters, if its peers are memory bound."""
    if any(device.bottleneck and device.bottleneck.kind == "memory" for device in devices):
        for device in devices:
            if device.bottleneck and device.bottleneck.kind == "compute" and not device.pipes_by_core:
                device.bottleneck = None


def note_absent_ranks(analysis: Analysis, ranks: set[int], world_size: int | None, group_size: int) -> None:
    """Name the ranks that are missing between these or from a job of known size, or else count them."""
    edges = [-1, *sorted(ranks), world_size] if ranks and world_size else sorted(ranks)
    holes = [
        str(low + 1) if high - low == 2 else f"{low + 1} to {high - 1}"
        for low, high in pairwise(edges)
        if high - low > 1
    ]
    if holes:
        analysis.gaps.append(f"No capture of rank {', '.join(holes)}.")
    elif group_size > len(ranks) > 1:
        analysis.notes.append(
            f"The job has at least {group_size} ranks, but only {len(ranks)} were captured. "
            "The rank that the others wait for may be among the rest."
        )
