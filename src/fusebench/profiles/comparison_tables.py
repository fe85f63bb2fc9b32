"""The tables of a comparison: one figure of each side, row by row."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusebench.profiles import names
from fusebench.profiles.results import Change, DeviceProfile, HostTotal, Total

WALL, OUTSIDE = "Wall time", "Before the first task and after the last"
# Name, detail, count and value.
Rows = Iterable[tuple[str, str, float | None, float | None]]


class Pair(NamedTuple):
    baseline: DeviceProfile
    variant: DeviceProfile

    @property
    def keyed_alike(self) -> bool:
        return self.baseline.kind == self.variant.kind and self.baseline.op_key == self.variant.op_key


class View(NamedTuple):
    """One table of the comparison."""

    rows: Callable[[DeviceProfile], Rows | None]
    """None where a device does not know."""
    absent_is_zero: Callable[[Pair, DeviceProfile], bool]
    per_step: bool = True


def _totals(rows: Sequence[Total] | None) -> Rows | None:
    return None if rows is None else [(row.name, row.detail, row.count, row.total_us) for row in rows]


def _host(rows: Sequence[HostTotal], figure: str) -> Rows | None:
    listed = [(row.name, "", row.count, getattr(row, figure)) for row in rows]
    return listed if any(row[3] is not None for row in listed) else None


def _overall(device: DeviceProfile) -> Rows | None:
    if not (time := device.all_steps):
        return None
    parts = {
        "Step": time.total_us,
        "Computing": time.computing_us,
        "Exposed communication": time.exposed_us,
        "Free": time.free_us,
        "Overlapped communication": time.overlapped_us,
        "Preparing": time.preparing_us,
    }
    if device.step_wall_us is not None and device.step_count:
        parts[WALL] = (wall := device.step_wall_us * device.step_count)
        parts[OUTSIDE] = wall - time.total_us
    return [(name, "", None, value) for name, value in parts.items() if value is not None]


def _path(device: DeviceProfile) -> Rows | None:
    path = device.critical_path
    return [(kind, "", None, us) for kind, us in path.parts_us.items()] if path else None


def _peaks(device: DeviceProfile) -> Rows | None:
    if not (memory := device.memory):
        return None
    peaks = {
        "Allocated": memory.peak_allocated_mb,
        "Reserved": memory.peak_reserved_mb,
        "Whole process": memory.peak_process_mb,
    }
    return [(name, device.label, None, value) for name, value in peaks.items() if value is not None]


def _allocations(device: DeviceProfile) -> Rows | None:
    rows = device.memory.by_operator if device.memory else []
    return [(row.name, "", row.count, row.total_mb) for row in rows] or None


def _collectives(device: DeviceProfile) -> Rows | None:
    if device.collectives is None:
        return None
    return [(names.collective_kind(row.name), "", row.count, row.total_us) for row in device.collectives]


def _traffic(device: DeviceProfile) -> Rows | None:
    rows: list[tuple[str, str, float | None, float | None]] = []
    for row in device.traffic:
        figures = {
            "waiting": row.wait_us,
            f"{row.link or 'all'} transit": row.transit_us,
            "idle": row.idle_us,
        }
        rows += [
            (names.collective_kind(row.name), what, None, us)
            for what, us in figures.items()
            if us is not None
        ]
    return rows or None


def _kernels_alike(pair: Pair, side: DeviceProfile) -> bool:
    return side.ops_whole and pair.keyed_alike


def _same_platform(pair: Pair, side: DeviceProfile) -> bool:
    return side.ops_whole and pair.baseline.kind == pair.variant.kind


def _host_whole(pair: Pair, side: DeviceProfile) -> bool:
    return side.host_whole


def _never(pair: Pair, side: DeviceProfile) -> bool:
    return False


OPS = View(lambda device: _totals(device.ops), _kernels_alike)
VIEWS = {
    "overall": View(_overall, _never),
    "path": View(_path, _never),
    "classes": View(lambda device: _totals(device.by_class or None), lambda pair, side: side.ops_whole),
    "ops": OPS,
    "shapes": View(lambda device: _totals(device.by_shape or None), _kernels_alike),
    "kernel_names": View(lambda device: _totals(device.by_name or None), _same_platform),
    "cores": View(lambda device: _totals(device.by_core or None), _kernels_alike),
    "operators_device": View(lambda device: _host(device.operators, "device_total_us"), _host_whole),
    "operators_host": View(lambda device: _host(device.operators, "self_us"), _host_whole),
    "modules_device": View(lambda device: _host(device.modules, "device_total_us"), _host_whole),
    "modules_device_self": View(lambda device: _host(device.modules, "device_self_us"), _host_whole),
    "modules_host": View(lambda device: _host(device.modules, "total_us"), _host_whole),
    "api": View(lambda device: _host(device.api, "total_us"), _host_whole),
    "api_self": View(lambda device: _host(device.api, "self_us"), _host_whole),
    "collectives": View(_collectives, lambda pair, side: side.ops_whole),
    "traffic": View(_traffic, _never),
    "copies": View(lambda device: _totals(device.copies or None), _host_whole),
    "memory_peaks": View(_peaks, _never, per_step=False),
    "allocations": View(_allocations, _host_whole),
}


def change(name: str, detail: str, counts: Sequence[float | None], values: Sequence[float | None]) -> Change:
    before, after = (None if value is None else round(value, 6) for value in values)
    delta = None if before is None or after is None else round(after - before, 6)
    percent = 100 * delta / before if delta is not None and before else None
    old_count, new_count = (None if count is None else round(count, 6) for count in counts)
    return Change(name, detail, old_count, new_count, before, after, delta, percent)


def compare_table(view: View, pairs: Sequence[Pair], per_step: bool) -> list[Change]:
    """Sum a table over the pairs in which both sides know it. If there is none, one side is shown."""
    listed = [(pair, [view.rows(device) for device in pair]) for pair in pairs]
    both = [entry for entry in listed if None not in entry[1]]
    if not both and view is not OPS:
        return []
    sums: list[dict[tuple[str, str], list[float]]] = [defaultdict(lambda: [0, 0.0, 0]) for _ in range(2)]
    zero = [bool(both), bool(both)]
    for pair, sides in both or listed:
        for side, (device, rows) in enumerate(zip(pair, sides, strict=True)):
            zero[side] &= view.absent_is_zero(pair, device)
            steps = device.step_count if per_step and view.per_step else None
            for name, detail, count, value in rows or ():
                if value is not None:
                    # Two single captures are compared whatever their ranks are called.
                    entry = sums[side][name, "" if not view.per_step and len(pairs) == 1 else detail]
                    entry[0] += (count or 0) / steps if steps else count or 0
                    entry[1] += value / (steps or 1)
                    entry[2] = count is not None
    changes = []
    for key in {**sums[0], **sums[1]}:
        found = [sums[side].get(key, [0, 0.0, True] if zero[side] else None) for side in range(2)]
        counts = [entry[0] if entry and entry[2] else None for entry in found]
        changes.append(change(*key, counts, [entry[1] if entry else None for entry in found]))
    return changes


def largest_first(changes: list[Change]) -> list[Change]:
    return sorted(
        changes,
        key=lambda row: (row.delta is None, -abs(row.delta or 0), -(row.baseline or row.variant or 0)),
    )
