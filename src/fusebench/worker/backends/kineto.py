"""torch.profiler, for the CPU and CUDA."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

TRACE = "trace.json"


def profile_steps(
    step: Callable[[], object],
    synchronize: Callable[[], None],
    folder: Path,
    options: dict[str, Any],
    cuda: bool,
) -> None:
    from torch import profiler

    # The profiler's own first step is slow, so it always gets one to discard.
    warmup = max(1, options["warmup_steps"])
    activities = [profiler.ProfilerActivity.CPU] + [profiler.ProfilerActivity.CUDA] * cuda
    with profiler.profile(
        activities=activities,
        schedule=profiler.schedule(wait=0, warmup=warmup, active=options["steps"], repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / TRACE)),
        record_shapes=options["shapes"],
        profile_memory=options["memory"],
        with_stack=options["stacks"],
    ) as recording:
        for _ in range(warmup + options["steps"]):
            step()
            synchronize()
            recording.step()
