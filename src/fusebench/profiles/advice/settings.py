"""Advice on how the job was set up. It has no figure: the profile does not show the alternative."""

from collections.abc import Callable, Iterator

from fusebench.profiles.advice.evidence import Evidence, named
from fusebench.profiles.results import Advice
from fusebench.render.units import plural

# CANN keeps this many prepared operators, unless ACLNN_CACHE_LIMIT says otherwise.
_DEFAULT_CACHE = 10_000
_FRAGMENTED_MB, _FRAGMENTED_FACTOR = 256, 1.25


def graph_replay(facts: Evidence) -> Iterator[Advice]:
    if facts.replays.empty:
        return
    evidence = f"The host replays a graph {plural(facts.replays['count'].sum(), 'time')}."
    if facts.replayed.any():
        evidence += f" Graphs launch {facts.replayed.sum():,} of the {len(facts.kernels):,} recorded kernels."
    time = facts.device.all_steps
    if time and facts.gaps is not None and facts.whole_us:
        evidence += f" The device is busy for {1 - time.idle_us / facts.whole_us:.1%} of the time."
    title, change = "Graph replay is already on", "Within a graph only faster or fewer kernels help."
    if facts.replayed.any() and not facts.mostly_replayed:
        title += ", for a part of the step"
        change += " Launches are left to save only outside it."
    yield Advice("graph_replay", title, evidence, change)


def dynamic_shapes(facts: Evidence) -> Iterator[Advice]:
    kernels = facts.kernels
    states = set(kernels.state.unique())
    # One operator alone is a benchmark, not a model.
    if "dynamic" in states and "static" not in states and facts.replays.empty and kernels.name.nunique() > 1:
        yield Advice(
            "dynamic_shape",
            "No kernel is compiled for static shapes",
            f"All {(kernels.state == 'dynamic').sum():,} kernels with a state are dynamic, "
            "as is usual in eager mode.",
            "If shapes are fixed, try graph mode with static shapes. If they vary, avoid compiling each one "
            f"with torch_npu.npu.set_compile_mode(jit_compile=False).{facts.remedy('compile')}",
        )


def memory_growth(facts: Evidence) -> Iterator[Advice]:
    growth = facts.device.memory.growth_mb_per_step if facts.device.memory else None
    if growth and growth >= facts.limits.memory_growth_mb:
        evidence = f"A step typically ends with {growth:,.1f} MB more allocated than the one before."
        change = (
            "Look for tensors that outlive the step: outputs or losses kept in a list, or a growing cache."
        )
        yield Advice("memory_growth", "Memory grows with every step", evidence, change)


def _outgrows_cache(value: str, facts: Evidence) -> bool:
    limit = int(value) if value.isdecimal() and len(value) < 19 else _DEFAULT_CACHE
    # A short capture sees only some of a job's shapes.
    return limit < _DEFAULT_CACHE or 4 * len(facts.kernels[["name", "shapes"]].drop_duplicates()) > limit


def _runs_dynamic_graph(value: str, facts: Evidence) -> bool:
    in_graph = len(named(facts.api, "ModelExecute|RunGraph|ExecuteGraph")) > 0
    return value in ("", "0") and in_graph and bool((facts.kernels.state == "dynamic").any())


def _fragments(value: str, facts: Evidence) -> bool:
    memory = facts.device.memory
    used, held = (memory.peak_allocated_mb, memory.peak_reserved_mb) if memory else (None, None)
    wasted = bool(used and held and held > max(used + _FRAGMENTED_MB, used * _FRAGMENTED_FACTOR))
    return wasted and "expandable_segments:true" not in value.lower().replace(" ", "")


# A variable, when its value is a fault in this job, and what to do.
_VARIABLES: tuple[tuple[str, Callable[[str, Evidence], bool], str], ...] = (
    (
        "ASCEND_LAUNCH_BLOCKING",
        lambda value, _: value == "1",
        "Unset it: it makes the host wait for every kernel.",
    ),
    (
        "ASCEND_GLOBAL_LOG_LEVEL",
        lambda value, _: value in ("0", "1", "2"),
        "Set it to 3, to log errors only.",
    ),
    (
        "ACLNN_CACHE_LIMIT",
        _outgrows_cache,
        "With many shapes, set it to 100000, to keep more prepared operators.",
    ),
    ("HOST_CACHE_CAPACITY", _runs_dynamic_graph, "With dynamic shapes in graph mode, try 20."),
    (
        "PYTORCH_NPU_ALLOC_CONF",
        _fragments,
        "The allocator holds far more than is in use: add expandable_segments:True.",
    ),
    *(
        (name, lambda value, _: bool(value), "Unset it unless the network needs it.")
        for name in ("HCCL_ALGO", "HCCL_RDMA_TC", "HCCL_RDMA_SL")
    ),
)


def environment(facts: Evidence) -> Iterator[Advice]:
    values = facts.profile.environment or {}
    for name, is_fault, change in _VARIABLES:
        if name in values and is_fault(values[name].strip(), facts):
            state = f"was '{values[name]}'" if values[name] else "was not set"
            yield Advice("environment", name, f"{name} {state} during the capture.", change)
