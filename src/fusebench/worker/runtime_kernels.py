"""Adds the kernels that a runtime has timed itself to torch's trace, where they show as operators."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def recorded_into(trace: Path) -> Iterator[None]:
    """Have the runtimes profile the calls that are made in the block, which writes `trace`."""
    # Each recipe has a copy of that module.
    copies: list[Any] = [
        module for name, module in list(sys.modules.items()) if name.endswith(".runtime.kernel_times")
    ]
    recordings = [module.Recording() for module in copies]
    for module, recording in zip(copies, recordings, strict=True):
        module.recording = recording
    try:
        yield
    finally:
        for module in copies:
            module.recording = None
    if calls := {label: call for recording in recordings for label, call in recording.by_range().items()}:
        content = json.loads(trace.read_bytes())
        for event in [event for event in content["traceEvents"] if event.get("name") in calls]:
            event["name"], kernels = calls[event["name"]]
            content["traceEvents"] += _within(event, kernels)
        trace.write_text(json.dumps(content))


def _within(call: dict[str, Any], kernels: list[Any]) -> Iterator[dict[str, Any]]:
    """Lay the kernels end to end in their call's range. Only their lengths were measured."""
    start_us = call["ts"]
    for kernel in kernels:
        name = f"{call['name']}::{kernel.kind} {kernel.precision}".strip()
        length_us = min(kernel.us, call["ts"] + call["dur"] - start_us)
        if length_us >= 0.5:
            place = {key: call[key] for key in ("ph", "pid", "tid")}
            # The gap keeps rounding from making one kernel the parent of the next.
            yield place | {
                "cat": "cpu_op",
                "name": name,
                "ts": start_us + 0.01,
                "dur": length_us - 0.02,
                "args": {},
            }
            start_us += length_us
