"""The threads, cores and allocator that both sides get on a CPU."""

import os
from collections.abc import Mapping
from dataclasses import replace

from fusebench.config.measure import Measure
from fusebench.measure.side import Side

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Never mmap and never trim: otherwise page faults give each process a speed of its own.
_STEADY_ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0xffffffffffff"


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _is_controlled(side: Side, settings: Measure) -> bool:
    return side.device == "cpu" and side.launcher.sets_threads(settings)


def _threads_in(env: Mapping[str, str]) -> int | None:
    return max((int(env[name]) for name in _THREAD_VARIABLES if env.get(name, "").isdecimal()), default=None)


def threads_of(side: Side, settings: Measure) -> int:
    """Choose a side's threads. Its own variables come first, since the variant may be about them."""
    # One core is left to the host and Prefect.
    default = max(1, (len(_cores()) or os.cpu_count() or 1) - 1) // (side.ranks or 1) or 1
    return _threads_in(side.env) or settings.threads or _threads_in(os.environ) or default


def with_conditions(side: Side, settings: Measure) -> Side:
    """Return `side` with the environment that it is measured in."""
    if not _is_controlled(side, settings):
        return side
    env = dict.fromkeys(_THREAD_VARIABLES, str(threads_of(side, settings))) | dict(side.env)
    if settings.steady_allocator:
        own = env.get("GLIBC_TUNABLES", os.environ.get("GLIBC_TUNABLES", ""))
        env["GLIBC_TUNABLES"] = own if _STEADY_ALLOCATOR in own else f"{_STEADY_ALLOCATOR}:{own}".rstrip(":")
    return replace(side, env=env)


def cores_for(side: Side, settings: Measure, threads: int) -> list[int] | None:
    """Choose the cores to pin to: the last ones, since the first ones serve most interrupts."""
    pinned = settings.pin_cores and _is_controlled(side, settings)
    return _cores()[-threads * (side.ranks or 1) :] or None if pinned else None


def describe_conditions(side: Side, settings: Measure) -> dict[str, str | None]:
    controlled = _is_controlled(side, settings)
    return {
        "threads": str(threads_of(side, settings)) if controlled else None,
        "pinned": str(cores_for(side, settings, 1) is not None).lower(),
        "allocator": "steady" if controlled and settings.steady_allocator else "default",
    }
