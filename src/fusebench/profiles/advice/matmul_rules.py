"""Advice on matrix products, attention and convolutions."""

import math
import re
from collections.abc import Iterator

import numpy as np

from fusebench.profiles import names
from fusebench.profiles.advice.evidence import Evidence, named
from fusebench.profiles.advice.labels import dimensions
from fusebench.profiles.results import Advice
from fusebench.profiles.tables import Array, Table, contains, mapped

_BOUND_SHARE, _FP32_SHARE = 0.5, 0.2
# With fewer multiplications than this for each element read, a product waits for memory on any accelerator.
_LEAST_INTENSITY = 64
_NARROW = re.compile(r"(?i)(DT_|c10::)?(float8|int[48](?!\d))|fp[48]|e4m3|e5m2|w[48]a\d|marlin|quant")
_ALIGNED_BYTES = 512
_ATTENTION_TILE = 128
_FLASH_ATTENTION = ("FlashAttentionScore", "FlashAttentionScoreGrad", "PromptFlashAttention")
_ELEMENT_BYTES = {"FLOAT": 4, "FLOAT16": 2, "DT_BF16": 2, "BF16": 2, "INT8": 1}


def matmul_bound(facts: Evidence) -> Iterator[Advice]:
    """Advise on matrix products that take much of the step.

    Neither this nor `precision` has a gain: what a cheaper product saves is not in the profile.
    """
    kernels = facts.undiagnosed()
    whole_us = facts.whole_us or math.inf
    found = kernels[facts.classes[kernels.index] == names.MATMUL]
    spent, on_path = float(found.duration_us.sum()), facts.budget.kernel_us[found.index].sum()
    # The time of a tiny product is that of starting it.
    tiny = found.duration_us < facts.limits.min_kernel_us * found["count"] * (not facts.on_host)
    if found.empty or on_path < _BOUND_SHARE * whole_us or found.duration_us[tiny].sum() > spent / 2:
        yield from _precision(facts, kernels)
        return
    rate, thin = _achieved_rate(facts, found)
    evidence = f"{facts.describe(found)} They bound {on_path / whole_us:.1%} of the time.{rate}"
    if (counted := found[found.mac.notna()]).duration_us.sum() > spent / 2:
        evidence += (
            f" The cube is busy for {np.average(counted.mac, weights=counted.duration_us):.0%} of their time."
        )
    narrow = contains(found.name, _NARROW) | mapped(found["dtypes"], _NARROW.match, bool)
    change, findings = "If the model tolerates it, try a lower precision.", ["products"]
    if found.duration_us[_in_fp32(found)].sum() > spent / 2:
        change, findings = (
            f"They run in fp32, so try bf16 or fp16 first, {_if_it_can(facts)}.",
            ["precision", "products"],
        )
    elif found.duration_us[narrow].sum() > spent / 2:
        change = "They are quantised already."
    change += (
        " Most have so few rows that they wait for their weights: try a larger batch."
        if thin
        else " Make fewer and larger products (such as Q, K and V in one), or do less work."
    )
    change += f" Fusing other operators can gain only the rest.{facts.remedy(*findings)}"
    yield Advice("matmul_bound", "Matrix products take most of the time", evidence, change, spent)


def _if_it_can(facts: Evidence) -> str:
    return "if the processor has them" if facts.on_host else "if the model tolerates it"


def _precision(facts: Evidence, kernels: Table) -> Iterator[Advice]:
    found = kernels[np.isin(facts.classes[kernels.index], names.HEAVY) & _in_fp32(kernels)]
    if len(found) and facts.budget.kernel_us[found.index].sum() >= _FP32_SHARE * (facts.whole_us or math.inf):
        change = f"Try bf16 or fp16, {_if_it_can(facts)}."
        yield Advice(
            "precision",
            "Products and convolutions run in fp32",
            facts.describe(found),
            change + facts.remedy("precision"),
            float(found.duration_us.sum()),
        )


def _in_fp32(kernels: Table) -> Array:
    by_type = mapped(kernels["dtypes"], lambda text: text.lower().partition(";")[0] == "float", bool)
    by_name = contains(kernels.name, "_sgemm_|_scudnn|tf32")
    wide: Array = by_type | (by_name & (kernels["dtypes"] == "").to_numpy())
    return wide


def _achieved_rate(facts: Evidence, found: Table) -> tuple[str, bool]:
    """Describe the FLOP/s if shapes are known, and tell whether most of the time is in thin products."""
    if facts.device.kind == "npu":
        plain = ~contains(found.formats, "FRACTAL")
        typed = mapped(found.op_type, lambda name: bool(re.fullmatch(r"(Batch)?MatMul(V\d)?", name)), bool)
        calls = found[plain & typed]
        sizes, times = [mapped(calls.shapes, _either_way_round, float)], calls.duration_us.to_numpy()
    else:
        # One product may be several kernels, so the operator's row is used.
        operators = facts.operators
        parts = [named(operators, r"^aten::(b?mm|_scaled_mm)$"), named(operators, r"^aten::(addmm|baddbmm)$")]
        sizes = [
            mapped(part.shapes, read, float) for part, read in zip(parts, (_product, _biased), strict=True)
        ]
        times = np.concatenate(
            [part.duration_us if facts.on_host else part.device_total_us for part in parts]
        )
    shapes = np.concatenate([size.reshape(-1, 4) for size in sizes])
    known = (shapes.prod(axis=1) > 0) & (times > 0)
    if not known.any():
        return " Their shapes were not recorded, or cannot be read, so their rate is not known.", False
    shapes, times = shapes[known], times[known]
    flop, thin = 2 * shapes.prod(axis=1), (1 / shapes[:, 1:]).sum(axis=1) > 1 / _LEAST_INTENSITY
    distinct, codes = np.unique(shapes, axis=0, return_inverse=True)
    codes = codes.ravel()
    batch, rows, inner, columns = distinct[top := np.bincount(codes, times).argmax()]
    sentence = f" The {times.sum():,.0f} us with known shapes run at {_rate(flop, times)}"
    largest = f"{batch:.0f} times " * bool(batch > 1) + f"{rows:.0f}x{inner:.0f} by {inner:.0f}x{columns:.0f}"
    if len(distinct) > 1:
        own = _rate(flop[codes == top], times[codes == top])
        sentence += f", and the shape that takes longest ({largest}) at {own}."
    else:
        sentence += f" ({largest})."
    return sentence, bool(times[thin].sum() > found.duration_us.sum() / 2)


def _rate(flop: Array, times_us: Array) -> str:
    giga = flop.sum() / times_us.sum() / 1e3
    return f"{giga / 1e3:,.1f} TFLOP/s" if giga >= 1000 else f"{giga:,.1f} GFLOP/s"


_Size = tuple[float, float, float, float]
_NO_SIZE = (0.0, 0.0, 0.0, 0.0)


def _product(shapes: str) -> _Size:
    """Return a product's batch, rows, inner size and columns."""
    left, right, *_ = *dimensions(shapes), ()
    if min(len(left), len(right)) < 2 or left[-1] != right[-2]:
        return _NO_SIZE
    return math.prod(left[:-2]), left[-2], left[-1], right[-1]


def _biased(shapes: str) -> _Size:
    return _product(shapes.partition(";")[2])


def _either_way_round(shapes: str) -> _Size:
    """Find a product's sizes from inputs that may be transposed.

    Ascend records its inputs before they are transposed. The inner size is the one that both have.
    """
    left, right, *_ = *dimensions(shapes), ()
    if min(len(left), len(right)) < 2 or len(shared := set(left[-2:]) & set(right[-2:])) != 1:
        return _NO_SIZE
    if not (inner := shared.pop()):
        return _NO_SIZE
    batch = max(math.prod(left[:-2]), math.prod(right[:-2]))
    return batch, math.prod(left[-2:]) / inner, inner, math.prod(right[-2:]) / inner


def alignment(facts: Evidence) -> Iterator[Advice]:
    kernels = facts.undiagnosed(long=True)
    # Only a matmul that is short of arithmetic can gain from better loads.
    kernels = kernels[
        (facts.classes[kernels.index] == names.MATMUL) & (kernels.mac < facts.limits.bound_ratio)
    ]
    found = kernels[
        np.array(list(map(_misaligned, kernels.shapes, kernels["dtypes"], kernels.formats)), bool)
    ]
    if len(found):
        longest = found.shapes[found.duration_us.idxmax()]
        yield from facts.advise(
            "alignment",
            "Matmuls with an unaligned inner axis",
            found,
            "Pad the last axis of both inputs (to 256 elements of 16 bits), or hold weights in NZ format.",
            1 - found.mac.to_numpy(float),
            f"Rows are no multiple of {_ALIGNED_BYTES} bytes, as in {longest}.",
        )


def _misaligned(shapes: str, dtypes: str, formats: str) -> bool:
    for shape, dtype, form in list(
        zip(shapes.split(";"), dtypes.split(";"), formats.split(";"), strict=False)
    )[:2]:
        inner = shape.rpartition(",")[2]
        plain = form.endswith("ND") and inner.isdecimal() and len(inner) < 19
        if plain and int(inner) * _ELEMENT_BYTES.get(dtype, 0) % _ALIGNED_BYTES:
            return True
    return False


def attention_shape(facts: Evidence) -> Iterator[Advice]:
    kernels = facts.undiagnosed(long=True)
    kernels = kernels[kernels.op_type.isin(_FLASH_ATTENTION) & ~(kernels.mac >= facts.limits.bound_ratio)]
    faults = np.array(list(map(_untiled_axes, kernels.name, kernels.shapes)), object)
    found = kernels[faults != ""]
    if len(found) and (spent := float(found.duration_us.sum())) >= facts.worth_us:
        counted = found.mac.notna().all()
        gain = facts.budget.take_kernels(
            found.index.to_numpy(), 1 - found.mac.to_numpy(float) if counted else 0
        )
        yield Advice(
            "attention_shape",
            "Flash attention with an unaligned shape",
            f"The query {found.shapes.iloc[0].partition(';')[0]} has no multiple of {_ATTENTION_TILE} as its "
            f"{faults[faults != ''][0]}. {facts.describe(found)}",
            f"Try multiples of {_ATTENTION_TILE}: pad the sequence and mask the padding, "
            "or pad each head with zeros and keep the scale.",
            spent,
            gain if counted else None,
        )


def _untiled_axes(name: str, shapes: str) -> str:
    """Find the axes of attention that do not fill a tile.

    The layout is not recorded. In all, the last axis holds whole heads and another is the sequence.
    """
    axes = shapes.partition(";")[0].split(",")
    if len(axes) < 3 or not all(axis.isdecimal() and len(axis) < 19 for axis in axes):
        return ""
    *leading, last = (int(axis) % _ATTENTION_TILE for axis in axes)
    # Sequences of varying length are packed into one axis, whose size says nothing of theirs.
    faults = {"head size": last, "sequence length": all(leading) and "varlen" not in name.lower()}
    return " or ".join(axis for axis, fault in faults.items() if fault)
