"""Exports a call for the widest ranges of sizes in which one graph is shown to be right."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..runtime.exporting import Flattened, export
from ..runtime.handle import Call
from ..runtime.shapes import Form, fixed, shapes_at, sizes_in
from ..runtime.structure import Structure
from ..runtime.unsupported import Unsupported
from .trials import agree


def exported(call: Call, inputs: Structure, tensors: Sequence[Tensor], form: Form) -> tuple[Any, Form]:
    """Return the ExportedProgram, and the form that it serves. `tensors` are those of a real call."""
    attempts, tried = [form], []
    while attempts:
        tried.append(attempt := attempts.pop(0))
        try:
            program = export(call, inputs, attempt)
        except Exception as error:
            # The first narrowing is the one that torch suggests, and the second is to what was seen.
            narrower = [_as_suggested(form, str(error))] * (len(tried) == 1) + [_as_seen(form)]
            attempts = [other for other in narrower if other not in tried]
            if not attempts:
                cause = str(error).strip().partition("\n")[0][:300]
                raise Unsupported(f"torch cannot export it: {type(error).__name__}: {cause}") from error
        else:
            break
    return program, _with_ones_checked(Flattened(call, inputs), program, tensors, attempt)


def _as_suggested(form: Form, message: str) -> Form:
    """Narrow the ranges as torch's message suggests, such as to the number of a model's positions."""
    ranges = dict(form["ranges"])
    for key, limits in re.findall(r"(?m)^\s*(d\d+) = Dim\('\1'(.*)\)$", message):
        given = {name: int(size) for name, size in re.findall(r"(min|max)=(\d+)", limits)}
        if key in ranges:
            ranges[key] = [given.get("min", ranges[key][0]), given.get("max", ranges[key][1])]
    held = {key: int(size) for key, size in re.findall(r"(?m)^\s*(d\d+) = (\d+)$", message)}
    # A dimension that the traffic varies must go on varying.
    constant = {key: size for key, size in held.items() if form["seen"].get(key) == [size, size]}
    return fixed({**form, "ranges": ranges}, constant)


def _as_seen(form: Form) -> Form:
    constant = {key: low for key, (low, high) in form["seen"].items() if low == high}
    return fixed({**form, "ranges": form["seen"]}, constant)


class _AsTraced(torch.fx.Interpreter):
    """Raises if a result has another number of axes than in the trace, which a compiler takes as fixed."""

    def run_node(self, node: torch.fx.Node) -> Any:
        result, traced = super().run_node(node), node.meta.get("val")
        if isinstance(result, Tensor) and isinstance(traced, Tensor) and result.dim() != traced.dim():
            raise Unsupported(f"{node.name} has another number of axes")
        return result


def _with_ones_checked(plain: Call, program: Any, tensors: Sequence[Tensor], form: Form) -> Form:
    """torch traces as if no size were 1. There a model may squeeze, broadcast or take another branch."""
    ones = [key for key, (low, _) in form["ranges"].items() if low <= 1]
    if not ones:
        return form
    sizes, graph = sizes_in(form, [tensor.shape for tensor in tensors]) or {}, program.module()
    ranges = dict(form["ranges"])
    for keys in (keys for count in range(1, len(ones) + 1) for keys in combinations(ones, count)):
        if any(ranges[key][0] > 1 for key in keys):
            continue
        shapes, is_right = shapes_at(form, sizes | dict.fromkeys(keys, 1)), False
        cut = [tensor[tuple(map(slice, shape))] for tensor, shape in zip(tensors, shapes, strict=True)]
        with suppress(Exception), torch.no_grad():
            is_right = agree(*(run(*map(Tensor.clone, cut)) for run in (_AsTraced(graph).run, plain)))
        if not is_right:
            ranges[keys[-1]] = [2, ranges[keys[-1]][1]]
    return {**form, "ranges": ranges}
