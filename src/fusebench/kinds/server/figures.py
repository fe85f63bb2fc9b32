"""A server's metrics, from the records of its requests."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from .load import Turn
from .stream import Record

THROUGHPUT, GOODPUT, REQUEST_LATENCY = "tokens_per_s", "goodput_per_s", "e2e_p50_s"
_PERCENTILES = {"ttft": (50, 90, 99), "tpot": (50, 90, 99), "itl": (99,), "e2e": (50,)}
NAMES = [*(f"{name}_p{p}_s" for name, own in _PERCENTILES.items() for p in own), THROUGHPUT, GOODPUT]

Slo = Mapping[str, Any] | None


def percentile(values: Sequence[float], percent: int) -> float | None:
    """Return None unless there are enough values for one to lie in the tail."""
    if percent == 50:
        return statistics.median(values) if values else None
    if len(values) * (100 - percent) < 100:
        return None
    return sorted(values)[math.ceil(percent * (len(values) - 1) / 100)]


def is_good(record: Record, slo: Slo) -> bool:
    """Tell whether a request was answered within every limit."""
    limits = [(key, limit) for key in ("ttft_s", "tpot_s", "e2e_s") if (limit := (slo or {}).get(key))]
    return not record.error and all((getattr(record, key) or 0) <= limit for key, limit in limits)


def figures_of(turns: Sequence[Turn], slo: Slo) -> dict[str, float | None]:
    """Pool the turns. A failed request counts as endlessly slow, so that refusing improves no latency."""
    records = [record for turn in turns for record in turn.records]
    answered = [record for record in records if not record.error]
    failed = [math.inf] * (len(records) - len(answered))
    samples = {
        "ttft": [record.ttft_s for record in answered],
        "tpot": [record.tpot_s for record in answered if record.tpot_s is not None],
        "itl": [later - earlier for record in answered for earlier, later in pairwise(record.chunks_s)],
        "e2e": [record.e2e_s for record in answered],
    }
    figures: dict[str, float | None] = {}
    for name, percents in _PERCENTILES.items():
        for percent in percents:
            value = percentile(samples[name] + failed, percent)
            figures[f"{name}_p{percent}_s"] = value if value and value < math.inf else None
    seconds = sum(turn.seconds for turn in turns)
    return figures | {
        THROUGHPUT: sum(record.tokens for record in answered) / seconds,
        GOODPUT: sum(is_good(record, slo) for record in records) / seconds,
    }
