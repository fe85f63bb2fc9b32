"""Takes small summaries of a step's output between the turns of a timing."""

import math
import re
import sys
import time
import zlib
from contextlib import suppress
from itertools import islice
from typing import Any

from .leaves import is_numeric, leaves, name_of
from .outputs import plain_tensor, stride_for
from .protocol import OutputSummary, TensorSummary

_MOST_LEAVES = 64
_SAMPLES = 128
_BLOCKS = 32
_TIME_SHARE = 0.05
_FREE_S = 0.02
_KEPT_TURNS = 32
_THEN_EVERY = 16


class OutputMonitor:
    """Summarises every turn while that takes under 5% of the steps' time, and else every 16th."""

    def __init__(self) -> None:
        self._kept: list[OutputSummary] = []
        self._turns = 0
        self._allowed_s = _FREE_S

    @property
    def wants_next(self) -> bool:
        """Tell whether the next turn is to be summarised."""
        return _is_agreed(self._turns + 1) or self._allowed_s >= 0

    def summarise(self, output: object, call: int, number: int = 0) -> OutputSummary:
        """Summarise a turn's output, or that of one of its timed inputs."""
        start = time.perf_counter()
        summary = of_input(summarise(output, call), number)
        self._allowed_s -= time.perf_counter() - start
        return summary

    def end_turn(self, summaries: list[OutputSummary], stepped_s: float) -> None:
        self._turns += 1
        self._allowed_s += _TIME_SHARE * stepped_s
        if not summaries:
            return
        latest = merged(summaries)
        if self._turns <= _KEPT_TURNS or _is_agreed(self._turns) or _stands_out(latest, self._kept):
            self._kept.append(latest)

    def report(self) -> list[OutputSummary]:
        kept, self._kept, self._turns = self._kept, [], 0
        return kept


def _is_agreed(turn: int) -> bool:
    """Both sides keep these turns, so that they have some calls in common."""
    return turn % _THEN_EVERY == 0 or turn.bit_count() == 1


def of_input(summary: OutputSummary, number: int) -> OutputSummary:
    """Name the outputs after their timed input. The first one's keep their names."""
    suffix = f" of timed_inputs[{number}]" if number else ""
    outputs = {name + suffix: tensor for name, tensor in summary["outputs"].items()}
    return {"call": summary["call"], "outputs": outputs}


def without_input(name: str) -> str:
    return re.sub(r" of timed_inputs\[\d+\]", "", name)


def merged(summaries: list[OutputSummary]) -> OutputSummary:
    outputs = {name: tensor for summary in summaries for name, tensor in summary["outputs"].items()}
    return {"call": summaries[0]["call"], "outputs": outputs}


def _stands_out(latest: OutputSummary, kept: list[OutputSummary]) -> bool:
    """Tells a new flaw, or a change after a stretch of equal outputs."""
    last = [summary["outputs"] for summary in kept[-2:]]
    if len(last) < 2 or last[0] == last[1] != latest["outputs"]:
        return True
    return [tensor["flaw"] for tensor in latest["outputs"].values()] != [
        tensor["flaw"] for tensor in last[1].values()
    ]


def summarise(output: object, call: int) -> OutputSummary:
    found = {}
    for path, value in islice(leaves(output), _MOST_LEAVES):
        # What cannot be read was named as not compared by the check itself.
        with suppress(TypeError, ValueError, NotImplementedError, AttributeError, ImportError):
            if isinstance(value, str | bytes):
                data = value.encode(errors="replace") if isinstance(value, str) else value
                found[name_of(path)] = _of_numbers([zlib.crc32(data)])
            elif isinstance(value, int | float | list) and is_numeric(value):
                found[name_of(path)] = _of_numbers(value if isinstance(value, list) else [value])
            elif is_numeric(value):
                found[name_of(path)] = _of_array(value)
    return {"call": call, "outputs": found}


def _of_numbers(values: list[Any]) -> TensorSummary:
    finite = [float(value) if math.isfinite(value) else 0.0 for value in values]
    return {
        "size": len(values),
        "exact": all(isinstance(value, int) for value in values),
        "flaw": _flaw({str(float(value)) for value in values if not math.isfinite(value)}),
        "rms": min(math.hypot(*finite), sys.float_info.max) / math.sqrt(len(values)),
        "samples": finite[:: stride_for(len(values), _SAMPLES)],
        "sums": [],
    }


def _of_array(value: Any) -> TensorSummary:
    """Summarises an array on its own device, with calls that torch and NumPy share."""
    xp: Any = sys.modules.get("torch")
    if xp and isinstance(value, xp.Tensor):
        flat = plain_tensor(value).reshape(-1)
        exact, pixels = not (flat.is_floating_point() or flat.is_complex()), flat.dtype == xp.uint8
        flat = flat.abs() if flat.is_complex() else flat.float() if exact else flat
    else:
        import numpy as xp

        flat = xp.asarray(value).reshape(-1)
        exact, pixels = flat.dtype.kind in "biu", flat.dtype == xp.uint8
        flat = abs(flat) if flat.dtype.kind == "c" else flat
        flat = flat if flat.dtype in (xp.float32, xp.float64) else flat.astype(xp.float32)
    size, flaw = len(flat), ""
    if not math.isfinite(float(flat.sum())):
        tests = {"nan": xp.isnan(flat), "inf": flat == math.inf, "-inf": flat == -math.inf}
        flaw = _flaw({name for name, found in tests.items() if found.any()})
        flat = xp.where(xp.isfinite(flat), flat, xp.zeros_like(flat))
    length = size // _BLOCKS
    sums = flat[size - length * _BLOCKS :].reshape(_BLOCKS, length).sum(1) / math.sqrt(length or 1)
    # From one value in seven, since this is the only step that needs memory.
    part = flat[:: 1 if size <= 1 << 16 else 7]
    rms = math.sqrt(float((part * part).sum()) / (len(part) or 1))
    return {
        "size": size,
        "exact": exact and not pixels,
        "flaw": flaw,
        "rms": min(rms, sys.float_info.max),
        "samples": flat[:: stride_for(size, _SAMPLES)].tolist(),
        "sums": [value if math.isfinite(value) else 0.0 for value in sums.tolist()],
    }


def _flaw(kinds: set[str]) -> str:
    return "NaN" if "nan" in kinds else "Inf" if "inf" in kinds else "-Inf" if kinds else ""
