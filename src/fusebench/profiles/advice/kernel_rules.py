"""Advice that follows from single kernels. A new rule is one function, added to `ranking.RULES`."""

import re
from collections.abc import Iterator

import numpy as np

from fusebench.profiles import names
from fusebench.profiles.advice.evidence import Evidence, named
from fusebench.profiles.advice.labels import bare, is_light
from fusebench.profiles.intervals import Cover
from fusebench.profiles.pipes import ratios_of
from fusebench.profiles.results import Advice
from fusebench.profiles.tables import PIPES, Array, Table, contains, is_timed, mapped, op_keys

# The core counts of Ascend's 310P and 910 families.
_CORE_COUNTS = {"cube": (8, 20, 24, 25, 30, 32), "vector": (40, 48, 50)}
_CORES = {"cube": ("AI_CORE", "MIX_AIC"), "vector": ("AI_VECTOR_CORE", "MIX_AIV")}
# The scalar unit also spins while it waits for another pipe, so it is the bound only if they are all slack.
_SLACK_RATIO = 0.5
_CALLS_PER_PARAMETER_LOOP = 50
_BATCH_NORM = re.compile("batch_?norm|bn_?(fw_)?inf")
_OWN_KERNEL = "`fusebench kernel` shows where a kernel of your own spends its time."


def ai_cpu(facts: Evidence) -> Iterator[Advice]:
    kernels = facts.kernels
    found = kernels[kernels.core.isin(["AI_CPU", "AICPU", "KERNEL_AICPU"])]
    found = found[found.duration_us >= facts.limits.min_kernel_us * found["count"]]
    if found.empty:
        return
    spent, evidence = float(found.duration_us.sum()), facts.describe(found)
    if facts.is_hidden(found):
        evidence += " They run beside other kernels, as a scheduler or a mask's generator does."
        change = "Leave them, unless the kernels beside them become faster."
    else:
        wide = sorted({"INT64", "DOUBLE", "COMPLEX64"} & set(";".join(set(found["dtypes"])).split(";")))
        cause = f"Their inputs include {', '.join(wide)}: use INT32 or FLOAT. " if wide else ""
        change = f"{cause}Use a dtype or an operator that the AI Core supports, or move them out of the step."
    gain = facts.budget.take_kernels(found.index.to_numpy())
    yield Advice("ai_cpu", "Operators run on the AI CPU", evidence, change, spent, gain)


def scalar_bound(facts: Evidence) -> Iterator[Advice]:
    kernels = facts.undiagnosed(long=True)
    others = np.delete(np.nan_to_num(ratios_of(kernels)), PIPES.index("scalar"), axis=0).max(axis=0)
    rows = (kernels.scalar >= facts.limits.bound_ratio).to_numpy() & (others < _SLACK_RATIO)
    if (found := kernels[rows]).empty:
        return
    weights = found.duration_us / (found.duration_us.sum() or 1)
    change = (
        "Replace loops over single elements (GetValue, SetValue) with vector instructions on whole tiles, "
        "and move index arithmetic out of the inner loop. "
    )
    if ((facts.classes[found.index] == names.MATMUL) & ~(found.mac > 0)).any():
        change += "A matrix product among them never uses the cube: write it with the Matmul API. "
    change += f"For a built-in operator, try another shape, dtype or operator. {_OWN_KERNEL}"
    why = (
        f"The scalar unit is busy for {found.scalar @ weights:.0%} of their time, "
        f"and no other pipe for more than {others[rows] @ weights:.0%}."
    )
    yield from facts.advise("scalar_bound", "Kernels are scalar bound", found, change, 1 - others[rows], why)


def optimizer(facts: Evidence) -> Iterator[Advice]:
    updates = named(facts.operators, r"^Optimizer\.step#")
    if not is_timed(updates):
        return
    kernels = facts.undiagnosed()
    launches = (kernels.start_ns if facts.on_host else kernels.launch_ns).to_numpy()
    kernels = kernels[Cover.of(updates).covers(launches)]
    found = kernels[mapped(facts.labels[kernels.index], is_light, bool)]
    spent = float(found.duration_us.sum())
    if len(found) >= _CALLS_PER_PARAMETER_LOOP * len(updates) and spent >= facts.worth_us:
        facts.budget.take_kernels(found.index.to_numpy(), 0)
        fused = (
            "one of torch_npu.optim, such as NpuFusedAdamW" if facts.device.kind == "npu" else "fused=True"
        )
        yield Advice(
            "optimizer",
            "The optimizer updates one parameter at a time",
            f"An update makes {len(found) / len(updates):,.0f} calls. {facts.describe(found)}",
            f"Create the optimizer with foreach=True, or use {fused}.",
            spent,
        )


def batch_norm(facts: Evidence) -> Iterator[Advice]:
    """Advise folding batch norm into convolutions.

    Without a backward pass, its statistics are taken to be fixed.
    """
    if facts.trains or names.CONVOLUTION not in facts.classes:
        return
    kernels = facts.undiagnosed()
    yield from facts.advise(
        "batch_norm",
        "Batch norm runs apart from its convolution",
        kernels[contains(mapped(facts.labels[kernels.index], bare), _BATCH_NORM)],
        f"In eval mode, fold it into the convolution's weights.{facts.remedy('batch_norm')}",
        why="No backward pass is recorded.",
    )


def conversions(facts: Evidence) -> Iterator[Advice]:
    kernels = facts.undiagnosed()
    kernels = kernels[facts.classes[kernels.index] == names.CONVERSIONS]
    layout = contains(op_keys(kernels), "(?i)transdata|nchw|transpose")
    keep_format = (
        "Keep tensors in one format between cube operators: try the other setting of "
        "torch.npu.config.allow_internal_format, or convert weights once with torch_npu.npu_format_cast."
        if facts.device.kind == "npu"
        else "Keep the model and its inputs in one memory format, such as channels_last."
    )
    keep_format += facts.remedy("format")
    keep_type = "Keep one dtype along the chain: drop .float() and .to() around norms"
    keep_type += ". Mixed precision needs some of them." if facts.trains else ", and cast weights once."
    yield from facts.advise("format", "Format conversions", kernels[layout], keep_format)
    yield from facts.advise("cast", "Casts", kernels[~layout], keep_type + facts.remedy("cast"))


def _memory_ratio(kernels: Table) -> Array:
    """Return how busy each kernel keeps the memory.

    A vector kernel's loads and stores share the memory's bandwidth, so together they can fill it.
    """
    loads, stores = np.nan_to_num(kernels.mte2.to_numpy(float)), np.nan_to_num(kernels.mte3.to_numpy(float))
    ratio: Array = np.where(kernels.mac > 0, loads, loads + stores)
    return ratio


def block_count(facts: Evidence) -> Iterator[Advice]:
    for kind, given in (("cube", facts.limits.cube_cores), ("vector", facts.limits.vector_cores)):
        blocks = facts.kernels.blocks.to_numpy()[facts.kernels.core.isin(_CORES[kind])]
        seen = {count: int((blocks == count).sum()) for count in _CORE_COUNTS[kind] if count in blocks}
        # The largest of the usual counts that is in common use: kernels rarely ask for more than there is.
        cores = given or max((count for count in seen if 4 * seen[count] >= max(seen.values())), default=None)
        if not cores:
            continue
        kernels = facts.undiagnosed(long=True)
        found = kernels[kernels.core.isin(_CORES[kind]) & (kernels.blocks > 0) & (kernels.blocks % cores > 0)]
        idle = (1 - found.blocks / (np.ceil(found.blocks / cores) * cores)).to_numpy()
        # Half of the cores can fill the memory's bandwidth, and then more gain nothing.
        rows = (_memory_ratio(found) < facts.limits.bound_ratio) | (idle > 0.5)
        source = "" if given else f" (inferred; set thresholds.{kind}_cores)"
        yield from facts.advise(
            "block_count",
            f"Kernels leave {kind} cores idle",
            found[rows],
            "Batch or pad the work so that it splits evenly, or tune these operators' tiling with AOE.",
            idle[rows],
            f"Their block count is no multiple of {cores} cores{source}.",
        )


def unbound(facts: Evidence) -> Iterator[Advice]:
    kernels = facts.undiagnosed(long=True)
    busiest = np.maximum(np.fmax.reduce(ratios_of(kernels)), _memory_ratio(kernels))
    rows = busiest < facts.limits.bound_ratio
    yield from facts.advise(
        "unbound",
        "Kernels keep no pipe busy",
        kernels[rows],
        "Their pipes wait for each other. For a built-in operator, give each call more work or try a newer "
        f"CANN. In your own, tune tiling and double buffering. {_OWN_KERNEL}",
        1 - busiest[rows],
        f"No pipe reaches {facts.limits.bound_ratio:.0%} in them.",
    )


def low_frequency(facts: Evidence) -> Iterator[Advice]:
    clock, kernels = facts.profile.clock, facts.kernels
    clock = clock[clock.mhz > 0]
    if clock.empty or not is_timed(kernels) or not facts.kernel_us:
        return
    clock = clock.sort_values("start_ns")
    # An idle chip slows its clock too, so only the clock under each kernel counts.
    mhz = clock.mhz.to_numpy()[(np.searchsorted(clock.start_ns, kernels.start_ns, "right") - 1).clip(0)]
    rated, mean = (
        facts.limits.rated_mhz or float(clock.mhz.max()),
        float(mhz @ kernels.duration_us) / facts.kernel_us,
    )
    if mean < rated and 100 * (1 - mean / rated) >= facts.limits.frequency_drop_pct:
        yield Advice(
            "low_frequency",
            "The cores ran under their rated clock",
            f"Kernels ran at {mean:,.0f} MHz on average, against {rated:,.0f} MHz.",
            "Check the card's temperature and power limit with npu-smi, and measure again when it is cool.",
            float(kernels.duration_us[mhz < rated].sum()),
            facts.budget.take_kernels(kernels.index.to_numpy(), 1 - mhz / rated),
        )
