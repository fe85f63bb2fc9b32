"""An analysis and a comparison as DataFrames, for the Python API."""

from collections.abc import Iterable

import pandas as pd
from msgspec import Struct
from msgspec.structs import astuple

from fusebench.profiles import results
from fusebench.profiles.comparison_tables import VIEWS
from fusebench.profiles.results import Analysis, DeviceProfile, ProfileComparison

_WHERE = ["rank", "device_id"]
_DEVICE = [*_WHERE, "kind", "chip", "step_count", "step_wall_us", "kernel_count", "kernel_total_us"]
# Each table's field of a device, and the type of its rows.
_OF_A_DEVICE: dict[str, tuple[str, type[Struct]]] = {
    "steps": ("step_times", results.StepTime),
    "ops": ("ops", results.Total),
    "shapes": ("by_shape", results.Total),
    "classes": ("by_class", results.Total),
    "collectives": ("collectives", results.Total),
    "traffic": ("traffic", results.Traffic),
    "copies": ("copies", results.Total),
    "operators": ("operators", results.HostTotal),
    "modules": ("modules", results.HostTotal),
    "api": ("api", results.HostTotal),
    "advice": ("advice", results.Advice),
}


def analysis_frames(analysis: Analysis) -> dict[str, pd.DataFrame]:
    devices = analysis.devices
    return {
        "devices": pd.DataFrame(
            [[getattr(device, name) for name in _DEVICE] for device in devices], columns=_DEVICE
        ),
        **{
            name: _by_device(kind, [(device, getattr(device, field)) for device in devices])
            for name, (field, kind) in _OF_A_DEVICE.items()
        },
        "critical_path": _by_device(
            results.PathShare,
            [(device, device.critical_path.largest) for device in devices if device.critical_path],
        ),
        "phases": _by_device(results.PhaseTime, [(device, device.phases) for device in devices]),
        "links": _of(results.Bandwidth, analysis.links),
        "long_collectives": _of(results.LongCollective, analysis.long_collectives),
        "notes": _notes(analysis),
    }


def comparison_frames(comparison: ProfileComparison) -> dict[str, pd.DataFrame]:
    sides = zip(("baseline", "variant"), comparison.walls, strict=True)
    walls = [(role, *astuple(wall)) for role, wall in sides if wall]
    return {
        "step_wall": pd.DataFrame(walls, columns=["side", *results.Spread.__struct_fields__]),
        **{
            name: _of(results.Change, comparison.tables.get(name, ())).assign(
                per_step=comparison.per_step and view.per_step
            )
            for name, view in VIEWS.items()
        },
        "phases": _of(results.Change, comparison.phases),
        "replacements": _of(results.Replacement, comparison.replacements),
        "notes": _notes(comparison),
    }


def _of(kind: type[Struct], rows: Iterable[Struct]) -> pd.DataFrame:
    return pd.DataFrame(list(map(astuple, rows)), columns=kind.__struct_fields__)


def _by_device(
    kind: type[Struct], each: Iterable[tuple[DeviceProfile, Iterable[Struct] | None]]
) -> pd.DataFrame:
    rows = [(device.rank, device.device_id, *astuple(row)) for device, own in each for row in own or ()]
    return pd.DataFrame(rows, columns=[*_WHERE, *kind.__struct_fields__])


def _notes(found: Analysis | ProfileComparison) -> pd.DataFrame:
    rows = [(True, gap) for gap in found.gaps] + [(False, note) for note in found.notes]
    return pd.DataFrame(rows, columns=["incomplete", "text"])
