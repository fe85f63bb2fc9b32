"""A roofline from the counters alone, so that no chip's peak figures have to be known."""

from collections.abc import Sequence

from fusebench.custom_kernels.counters import BasicInfo, Core
from fusebench.custom_kernels.model import Roofline

# The paths between a core and global memory: the bytes on each, and the share of its peak that they took.
_PATHS = {
    "gm_to_ub_datas(kb)": "gm_to_ub_bw_usage_rate(%)",
    "ub_to_gm_datas(kb)": "ub_to_gm_bw_usage_rate(%)",
    "gm_to_l1_datas(kb)": "gm_to_l1_bw_usage_rate(%)",
    "l0c_to_gm_datas(kb)": "l0c_to_gm_bw_usage_rate(%)",
    "l1_to_gm_datas(kb)(estimate)": "l1_to_gm_bw_usage_rate(%)(estimate)",
}


def rooflines(info: BasicInfo, cores: Sequence[Core]) -> list[Roofline]:
    """Work out a roofline for each unit that computed. It takes the duration, and both files of each core."""
    counted = [core for core in cores if {"ArithmeticUtilization", "Memory"} <= core.counters.keys()]
    if not info.duration_us or len(counted) != info.cores:
        return []
    lines = []
    for unit, prefix in (("cube", "cube"), ("vector", "vec")):
        group = [core for core in counted if core.value(f"{prefix}_fops") is not None]
        operations = sum(core.value(f"{prefix}_fops") or 0 for core in group)
        moved = 1024 * sum(core.value(path) or 0 for core in group for path in _PATHS)
        if operations <= 0 or moved <= 0:
            continue
        # The least that the slowest core could take, were it held up by this alone.
        computing_us = max(_base_us(core, info) * (core.value(f"{prefix}_ratio") or 0) for core in group)
        moving_us = max(
            _base_us(core, info) * (core.value(usage) or 0) / 100
            for core in group
            for usage in _PATHS.values()
        )
        lines.append(
            Roofline(
                unit=unit,
                operations=operations,
                bytes=moved,
                ops_per_byte=operations / moved,
                achieved_gops=operations / info.duration_us / 1e3,
                compute_roof_gops=operations / computing_us / 1e3 if computing_us > 0 else None,
                memory_roof_gb_s=moved / moving_us / 1e3 if moving_us > 0 else None,
            )
        )
    return lines


def _base_us(core: Core, info: BasicInfo) -> float:
    """Return the time that this core's ratios are shares of: its own, or in a mix kernel the task's."""
    ratio, busy = max(
        (core.value(f"{pipe}_ratio") or 0, core.value(f"{pipe}_time(us)") or 0)
        for pipe in ("cube", "vec", "scalar", "mte2", "mte3")
    )
    if ratio > 0 and busy > 0:
        return busy / ratio
    return (info.duration_us if info.kind == "mix" else core.time_us) or 0
