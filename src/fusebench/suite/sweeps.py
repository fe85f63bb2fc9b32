"""A sweep's cells as curves of the gain, and where a curve changes its sign."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fusebench.config.sweep import point_name
from fusebench.suite.matrix import CellRecord


@dataclass(frozen=True)
class SweptPoint:
    cell: CellRecord
    at: dict[str, Any]
    improvement_pct: float
    ci_low_pct: float | None
    ci_high_pct: float | None

    @property
    def name(self) -> str:
        return point_name(self.at)

    @property
    def sign(self) -> int:
        """Return the gain's sign, or 0 unless its interval leaves out zero."""
        return ((self.ci_low_pct or 0) > 0) - ((self.ci_high_pct or 0) < 0)


def curves(cells: Sequence[CellRecord]) -> dict[str, list[SweptPoint]]:
    """Group the gains by variant, and by model, type and size if they vary. A wrong variant has none."""
    found: dict[str, list[SweptPoint]] = {}
    for name, cell in _named(cells):
        if cell.swept and cell.comparison and _has_gain(cell):
            figures = (cell.comparison[key] for key in ("improvement_pct", "ci_low_pct", "ci_high_pct"))
            found.setdefault(name, []).append(SweptPoint(cell, cell.swept, *figures))
    if all(isinstance(position(point), int | float) for points in found.values() for point in points):
        return {name: sorted(points, key=position) for name, points in found.items()}
    return found


def holes(cells: Sequence[CellRecord]) -> dict[str, list[CellRecord]]:
    """List each curve's cells that have no gain, because they were wrong, failed or never ran."""
    named = _named(cells)
    return {
        name: [cell for own, cell in named if own == name and not _has_gain(cell)] for name in dict(named)
    }


def _named(cells: Sequence[CellRecord]) -> list[tuple[str, CellRecord]]:
    swept = [cell for cell in cells if cell.swept]
    keys = [key for key in ("model", "dtype", "size") if len({getattr(cell, key) for cell in swept}) > 1]
    return [
        (" ".join(filter(None, [*(getattr(cell, key) for key in keys), cell.variant])), cell)
        for cell in swept
    ]


def _has_gain(cell: CellRecord) -> bool:
    result = cell.comparison or {}
    return result.get("improvement_pct") is not None and result["verdict"] not in ("wrong", "failed")


def position(point: SweptPoint) -> Any:
    """Return the value of the first parameter."""
    return next(iter(point.at.values()))


def sign_changes(points: Sequence[SweptPoint]) -> list[tuple[SweptPoint, SweptPoint]]:
    """List the changes of sign, each between the nearest points whose signs are certain."""
    certain = [point for point in points if point.sign]
    return [(before, after) for before, after in pairwise(certain) if before.sign != after.sign]
