"""What `analyze --json` and `compare --json` print, and result.json holds."""

from typing import Any

import msgspec

from fusebench.profiles.results import Analysis, DeviceProfile, ProfileComparison, Total


def analysis_summary(analysis: Analysis) -> dict[str, Any]:
    return {
        "complete": not analysis.gaps,
        "notes": analysis.gaps + analysis.notes,
        "step_wall_us": analysis.step_wall_us,
        **{
            name: msgspec.to_builtins(getattr(analysis, name))
            for name in ("slow_rank", "links", "long_collectives")
        },
        "devices": [_device_summary(device) for device in analysis.devices],
    }


def _device_summary(device: DeviceProfile) -> dict[str, Any]:
    def listed(rows: list[Total] | None) -> list[dict[str, Any]] | None:
        if rows is None:
            return None
        return [{"op_type": row.name, "count": row.count, "total_us": row.total_us} for row in rows]

    memory = device.memory
    peaks = ("peak_allocated_mb", "peak_reserved_mb", "peak_process_mb", "growth_mb_per_step")
    plain = (
        "rank",
        "device_id",
        "kind",
        "chip",
        "source",
        "steps",
        "op_key",
        "kernel_count",
        "kernel_total_us",
        "step_wall_us",
        "phase",
    )
    nested = ("step_times", "phases", "traffic", "critical_path", "bottleneck", "fusions", "advice")
    return {
        **{name: getattr(device, name) for name in plain},
        **{name: listed(getattr(device, name)) for name in ("ops", "collectives")},
        "copies": listed(device.copies or None),
        "memory": memory and {name: getattr(memory, name) for name in peaks},
        **{name: msgspec.to_builtins(getattr(device, name)) for name in nested},
    }


def comparison_summary(comparison: ProfileComparison) -> dict[str, Any]:
    per_step = {row.name: row for row in comparison.tables.get("ops", []) if comparison.per_step}
    ops = [
        {
            "op_type": row.name,
            "baseline_count": row.baseline_count,
            "variant_count": row.variant_count,
            "baseline_total_us": row.baseline,
            "variant_total_us": row.variant,
            "delta_us": row.delta,
            "baseline_per_call_us": row.baseline_mean,
            "variant_per_call_us": row.variant_mean,
            "baseline_per_step_us": step.baseline if (step := per_step.get(row.name)) else None,
            "variant_per_step_us": step.variant if step else None,
            "delta_per_step_us": step.delta if step else None,
        }
        for row in comparison.op_totals
    ]
    overall = [
        {"part": row.name, "baseline_us": row.baseline, "variant_us": row.variant, "delta_us": row.delta}
        for row in comparison.tables.get("overall", [])
    ]
    phases = [
        {"phase": row.name, "baseline_us": row.baseline, "variant_us": row.variant, "delta_us": row.delta}
        for row in comparison.phases
    ]
    walls = dict(zip(("baseline", "variant"), comparison.walls, strict=True))
    return {
        "step_wall_us": {role: wall and wall.mean_us for role, wall in walls.items()},
        "step_spread": msgspec.to_builtins(walls) | ({"phases": phases} if phases else {}),
        "ranks": comparison.ranks,
        "baseline_steps": comparison.baseline_steps,
        "variant_steps": comparison.variant_steps,
        "complete": not comparison.gaps,
        "notes": comparison.gaps + comparison.notes,
        "per_step": comparison.per_step,
        "overall": overall,
        "replacements": msgspec.to_builtins(comparison.replacements),
        "ops": ops,
    }
