"""A figure for an output's quality, with its limits."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from fusebench.accuracy.outputs import Outputs
from fusebench.result import QualityScore

Pairs = Sequence[tuple[str, Outputs, Outputs]]
"""The name of each call, and its outputs on both sides."""


@dataclass(frozen=True)
class Score:
    name: str
    value: float
    min: float | None = None
    max: float | None = None
    where: str = ""
    baseline: float | None = None
    """The reference's own, where it has one."""

    @property
    def margin(self) -> float:
        """Return the distance to the nearest limit, which is below 0 if it misses one."""
        if math.isnan(self.value):
            return -math.inf
        above = math.inf if self.min is None else self.value - self.min
        return min(above, math.inf if self.max is None else self.max - self.value)

    def sentence(self, subject: str) -> str:
        """Put it into words, such as: psnr() gives 31 in call 2, and must be at least 30."""
        shown = (
            "NaN"
            if math.isnan(self.value)
            else "infinity"
            if abs(self.value) > 1e308
            else f"{self.value:.6g}"
        )
        own = "" if self.baseline is None else f"against the reference's {self.baseline:.6g}"
        limits = [
            f"at {word} {limit:g}"
            for word, limit in (("least", self.min), ("most", self.max))
            if limit is not None
        ]
        said = " ".join(filter(None, [subject, shown, self.where, own]))
        return f"{said}, and must be {' and '.join(limits)}." if limits else f"{said}."

    @property
    def stored(self) -> QualityScore:
        value = (
            None if math.isnan(self.value) else max(-sys.float_info.max, min(self.value, sys.float_info.max))
        )
        limits = {"min": self.min, "max": self.max, "baseline": self.baseline}
        return QualityScore(function=self.name, value=value, met=self.margin >= 0, **limits)
