"""Sequences of kernels that one fused kernel could replace."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fusebench.profiles import names
from fusebench.profiles.advice import sequences
from fusebench.profiles.advice.evidence import Evidence
from fusebench.profiles.advice.labels import bare, is_light
from fusebench.profiles.results import Advice, Fusion
from fusebench.profiles.step_time import host_work
from fusebench.profiles.tables import COLLECTIVE, Array, Table, end_ns, is_timed, mapped
from fusebench.render.units import plural

_ATTENTION = "Decomposed attention"
# Name, pattern, and the fused form. A matmul in the midst of an activation is not part of it.
_KNOWN = (
    (
        "Decomposed RMSNorm",
        r"PRA?(QD?M{1,2}|qD{1,2}M{0,2}|QD)|MRA?QM{1,2}",
        "torch_npu.npu_rms_norm",
        "F.rms_norm",
    ),
    (
        _ATTENTION,
        r"B[MDAw]{0,4}X[wl]{0,2}B",
        "torch_npu.npu_fusion_attention",
        "F.scaled_dot_product_attention",
    ),
    ("Decomposed rotary embedding", r"M?l{0,2}Nl?CM{1,2}A", "torch_npu.npu_rotary_mul", ""),
    ("SwiGLU", r"l{0,2}(S|sM)[lBb]?M", "torch_npu.npu_swiglu", ""),
    ("GeGLU", r"l{1,2}Gl?M", "torch_npu.npu_geglu", ""),
    ("Add + LayerNorm", r"AL", "torch_npu.npu_add_layer_norm", ""),
    ("Add + RMSNorm", r"Ar", "torch_npu.npu_add_rms_norm", ""),
    ("GroupNorm + SiLU", r"nS", "torch_npu.npu_group_norm_silu", ""),
)


class _Calls(NamedTuple):
    """Kernels, or a host's outermost operators, stream by stream. The index is that of `facts.kernels`."""

    table: Table
    labels: Array
    last: Array
    free: Array


def _in_order(facts: Evidence) -> _Calls | None:
    calls, tasks = facts.kernels, facts.profile.tasks
    if facts.on_host:
        operators = facts.counted(host_work(facts.profile))
        calls = calls.assign(duration_us=operators.duration_us.to_numpy())[operators.outermost.to_numpy()]
    if not is_timed(calls):
        return None
    calls = calls[["stream", "step", "start_ns", "duration_us", "shapes"]].sort_values(["stream", "start_ns"])
    last = sequences.last_of_runs(calls, tasks[(tasks.kind == COLLECTIVE) & (tasks.start_ns >= 0)])
    return _Calls(calls, facts.labels[calls.index], last, ~facts.budget.explained[calls.index])


def known_sequences(facts: Evidence) -> Iterator[Advice]:
    if not (calls := _in_order(facts)):
        return
    platform, roles = facts.profile.platform, mapped(calls.labels, sequences.role_of).astype("U1")
    for name, pattern, npu_form, torch_form in _KNOWN:
        by_form = defaultdict(list)
        for rows in sequences.occurrences(
            pattern, np.where(calls.free, roles, "."), calls.labels, calls.last
        ):
            rows = rows if name == _ATTENTION else rows[(roles[rows] != "B") & (roles[rows] != "b")]
            by_form[tuple(calls.labels[rows])].append(rows)
            calls.free[rows] = False
        # On a CPU, F.rms_norm is the same operators under one name.
        unfused = platform == "cpu" and torch_form == "F.rms_norm"
        fused = npu_form if platform == "npu" else "" if unfused else torch_form
        change = f"Replace it with {fused}." if fused else "Compile this part with torch.compile."
        change += facts.remedy(name) if fused else facts.remedy("compile", name)
        yield from _advise(facts, calls, name, [np.stack(rows) for rows in by_form.values()], change)


def repeated_sequences(facts: Evidence) -> Iterator[Advice]:
    if not (calls := _in_order(facts)):
        return
    light = calls.free & mapped(calls.labels, is_light, bool)
    last = calls.last | sequences.unrelated_to_next(calls.table)
    how = "graph mode with autofuse" if facts.device.kind == "npu" else "torch.compile"
    change = f"Let the compiler fuse it ({how}), or write one kernel.{facts.remedy('compile')}"
    durations = calls.table.duration_us.to_numpy()
    repeats = sequences.repeats(calls.labels, durations, light, last, facts.limits.fusion_min_count)
    forms = [
        sequences.passes(rows, calls.labels) for rows in repeats if durations[rows].sum() >= facts.worth_us
    ]
    if sum(durations[rows].sum() - durations[rows].max(axis=1).sum() for rows in forms) >= facts.worth_us:
        yield from _advise(facts, calls, "Repeated sequence", forms, change)


def _advise(facts: Evidence, calls: _Calls, name: str, forms: list[Array], change: str) -> Iterator[Advice]:
    """Advise one kind of fusion.

    Each form has a row per occurrence. The longest kernel's work remains, or attention's products.
    """
    durations = calls.table.duration_us.to_numpy()
    fusions, most = [], 0.0
    for rows in sorted(forms, key=lambda rows: -durations[rows].sum()):
        times, sequence = durations[rows], calls.labels[rows[0]].tolist()
        stays = np.arange(rows.shape[1]) == times.argmax(axis=1)[:, None]
        if name == _ATTENTION:
            stays[:] = [sequences.role_of(label) == "B" for label in sequence]
        most += float(times[~stays].sum())
        gain = _take(facts, calls.table.iloc[rows[~stays]], 1)
        _take(facts, calls.table.iloc[rows[stays]], 0)
        fusions.append(Fusion(name, sequence, len(rows), float(times.sum()), gain, change))
    facts.device.fusions += fusions
    spent, gain = sum(fusion.total_us for fusion in fusions), sum(fusion.gain_us for fusion in fusions)
    if fusions and spent >= facts.worth_us:
        listed = ", ".join(names.shortened(label, 40) for label in fusions[0].sequence)
        alike = f", and {plural(len(forms) - 1, 'more such sequence')}" * (len(forms) > 1)
        evidence = (
            f"{listed}{alike}: {plural(sum(fusion.count for fusion in fusions), 'time')}, {spent:,.0f} us."
        )
        yield Advice("fusion", name, evidence + facts.off_the_path(gain, most), change, spent, gain)


def _take(facts: Evidence, calls: Table, fraction: float) -> float:
    rows = calls.index.to_numpy()
    if facts.on_host and len(rows):
        # An operator's callees follow it in the table, and their self times are its time.
        starts, threads = facts.kernels.start_ns.to_numpy(), facts.kernels.stream.to_numpy()
        order = np.argsort(rows)
        outer = order[(np.searchsorted(rows[order], np.arange(len(starts)), "right") - 1).clip(0)]
        within = (starts >= starts[rows[outer]]) & (starts < end_ns(calls)[outer])
        rows = np.flatnonzero(within & (threads == threads[rows[outer]]))
    return facts.budget.take_kernels(rows, fraction)


def written_out_softmax(facts: Evidence) -> Iterator[Advice]:
    """Advise fusing a large softmax.

    A loss over a large vocabulary runs once a step, between other kernels, so it is found by its shape.
    """
    exponents = mapped(facts.labels, lambda label: bare(label) == "exp", bool)
    if not exponents.any() or facts.on_host:
        return
    kernels = facts.undiagnosed(long=True)
    kernels = kernels[mapped(facts.labels[kernels.index], is_light, bool)]
    shapes = mapped(kernels.shapes, lambda text: text.partition(";")[0])
    for shape in sorted(set(shapes[exponents[kernels.index]]) - {""}):
        found = kernels[shapes == shape]
        types = mapped(facts.labels[found.index], bare)
        if "sub" in types and {"realdiv", "div"} & set(types):
            fused = "torch_npu.npu_cross_entropy_loss" if facts.device.kind == "npu" else "F.cross_entropy"
            yield from facts.advise(
                "fusion",
                "Decomposed softmax or cross-entropy",
                found,
                f"Use one kernel for it, such as {fused}, and keep the logits in 16 bits outside it.",
                # One pass forward and one backward remain.
                ~np.isin(types, ["exp", "realdiv", "div"]),
                f"Each of them is a pass over a tensor of {shape}.",
            )
