"""What a step reports besides its time. A metric's name ends with its unit, which says what is better."""

import math
from collections.abc import Mapping
from typing import Any

from .errors import WorkloadError

LATENCY = "latency_s"
PEAK_MEMORY = "peak_memory_bytes"
RATE = "_per_s"
SHAPE = "shape "
"""With the name of a shape after it, the seconds that a step spends on the timed inputs of that shape."""
_UNITS = {RATE: "1/s", "_s": "s", "_bytes": "bytes"}


def unit_of(metric: str) -> str | None:
    return next((unit for ending, unit in _UNITS.items() if metric.endswith(ending)), None)


def is_rate(metric: str) -> bool:
    """Tell whether a metric is a rate, of which more is better. Of everything else less is."""
    return metric.endswith(RATE)


def checked(reading: Any) -> dict[str, float]:
    """Validate a user's own metrics."""
    if not isinstance(reading, Mapping):
        raise WorkloadError(f"step.last_metrics() must return a dict, not {type(reading).__name__}")
    values = {}
    for name, value in reading.items():
        if name in (LATENCY, PEAK_MEMORY):
            raise WorkloadError(f"step.last_metrics(): fusebench measures {name} itself. Choose another name")
        if not (isinstance(name, str) and unit_of(name)):
            raise WorkloadError(f"step.last_metrics(): the name {name!r} must end with _s, _per_s or _bytes")
        try:
            values[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            values[name] = math.nan
        if not 0 < values[name] < math.inf:
            raise WorkloadError(
                f"step.last_metrics(): {name} must be a positive number, and was {value!r:.60}"
            )
    return values
