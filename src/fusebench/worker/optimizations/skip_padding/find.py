"""Finds a call that takes a padded batch, and tests that its rows can run apart."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ... import seeds
from ...errors import NotApplied
from ...output_summaries import summarise
from ...protocol import Plan
from ..finding.inference import RECORDS_GRADIENTS
from ..finding.site import Proof, Site, has_forward
from ..finding.swapping import swapped_forwards, watched_forwards
from ..runtime.unsupported import Unsupported
from . import Options
from .apply import AXES, InGroups, arguments_of, has_role, lengths_of

NEVER_RAN = "no batch of the step has padding"
# Earlier entries may round to 8 bits. What is less than this is left to the accuracy gate.
_TOLERANCE = 0.1
# Below this depth are the blocks of a model, which are too small to be worth grouping for.
_DEEPEST = 3
_REPEATS = 3
_ODD_FILLER = 100
_READS_PADDING = (
    "the step reads or returns its padded positions. Pool by the mask within the step, "
    "or for a script within an nn.Module that wraps the model"
)


def find(site: Site, options: Options) -> Plan:
    if any(entry["gradients"] for entry in site.outline["entries"]):
        raise NotApplied(RECORDS_GRADIENTS)
    outcomes: dict[nn.Module, InGroups | str] = {}
    busy: list[nn.Module] = []

    def watch(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if busy or torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        busy.append(layer)
        try:
            if layer not in outcomes and (found := _tried(forward, args, kwargs, site, options)):
                outcomes[layer] = found
            if isinstance(outcomes.get(layer), InGroups):
                return forward(*args, **kwargs)
        finally:
            busy.pop()
        return forward(*args, **kwargs)

    layers = [
        layer for layer, name in site.allowed.items() if has_forward(layer) and name.count(".") < _DEEPEST
    ]
    with watched_forwards((layer, partial(watch, layer)) for layer in layers):
        site.run_traffic()
    steps, refused = [], []
    for layer, outcome in outcomes.items():
        name = site.allowed[layer]
        if isinstance(outcome, InGroups) and not _reads_padding(site, layer, outcome):
            planned = {key: getattr(outcome, key) for key in ("mask", "inputs", "outputs", "call_tokens")}
            steps.append({"layer": name, **planned})
        else:
            why = outcome if isinstance(outcome, str) else _READS_PADDING
            refused.append(f"{name or 'the model'} is left alone: {why}")
    if not steps:
        raise NotApplied(
            refused[0] if refused else "no call takes the mask of a batch that is padded on the right"
        )
    return {"steps": steps, "targets": [step["layer"] for step in steps], "refused": refused}


def _tried(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], site: Site, options: Options
) -> InGroups | str | None:
    """Return how to group a call's rows, or why that is wrong. None if the call has no padding."""
    values, structure = arguments_of(args, kwargs)
    masks = {
        place: lengths
        for place, value in values.items()
        if (lengths := lengths_of(value)) and min(lengths) < value.shape[1]
    }
    if not masks:
        return None
    mask = max(masks, key=lambda place: "mask" in place)
    rows, length = values[mask].shape
    # Each row runs alone, and no longer than it is.
    alone = [([row], own) for row, own in enumerate(masks[mask])]
    shortest = min(alone, key=lambda group: group[1])
    try:
        inputs = {place: _role(value, rows, length, "takes") for place, value in values.items()}
        trial = InGroups(forward, mask, inputs, [], 0, Counter())
        expected = tree_leaves(forward(*args, **kwargs))
        part = tree_leaves(next(trial.parts(values, structure, [shortest]))[2])
        trial.outputs = [_output_role(*pair, rows) for pair in zip(expected, part, strict=True)]
        actual = trial.joined(values, structure, alone)
    except Unsupported as error:
        return str(error)
    except (RuntimeError, ValueError, IndexError) as error:
        return f"it fails on a part of the batch: {str(error).strip().splitlines()[0][:200]}"
    if actual is None:
        return "its outputs do not follow the batch's rows and tokens"
    for ours, theirs, role in zip(tree_leaves(actual), expected, trial.outputs, strict=True):
        if role in AXES and not _is_close(ours, theirs, values[mask] if role == "tokens" else None):
            return "a row's output depends on the other rows, or on the padding"
    if options.call_tokens is None:
        # In turns, since a runtime pays for each change of shape.
        times_s = _times_s(
            site, trial.parts(values, structure, [([*range(rows)], length), shortest] * _REPEATS)
        )
        whole_s, part_s = min(times_s[::2]), min(times_s[1::2])
        token_s = max(whole_s - part_s, 1e-9) / (rows * length - shortest[1])
        return replace(trial, call_tokens=round(max(1, part_s / token_s - shortest[1])))
    return replace(trial, call_tokens=options.call_tokens)


def _role(value: object, rows: int, length: int, verb: str) -> str:
    if isinstance(value, Tensor):
        return next(role for role in AXES if has_role(value, role, rows, length))
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    raise Unsupported(f"it {verb} a {type(value).__name__}, which cannot be divided by rows")


def _output_role(whole: Any, part: Any, rows: int) -> str:
    if not isinstance(whole, Tensor):
        return _role(whole, rows, 0, "returns")
    if whole.shape[:1] != (rows,) or whole.shape[2:] != part.shape[2:]:
        raise Unsupported(
            f"it returns a tensor of the shape {list(whole.shape)}, which cannot be joined by rows"
        )
    return "rows" if whole.shape[1:] == part.shape[1:] else "tokens"


def _is_close(actual: Tensor, expected: Tensor, mask: Tensor | None) -> bool:
    actual, expected = actual.cpu().double(), expected.cpu().double()
    if mask is not None:
        actual, expected = actual[mask.cpu() != 0], expected[mask.cpu() != 0]
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def _times_s(site: Site, calls: Iterable[object]) -> list[float]:
    ends_s = [time.perf_counter()]
    for _ in calls:
        torch.get_device_module(site.device).synchronize()
        ends_s.append(time.perf_counter())
    return [end - start for start, end in pairwise(ends_s)]


def _reads_padding(site: Site, layer: nn.Module, trial: InGroups) -> bool:
    """Run the step with two values at the padded positions, and see whether its output changes."""
    if "tokens" not in trial.outputs:
        return False
    workload = site.workload

    def output_with(filler: float, number: int) -> object:
        seeds.seed_now()
        filling = replace(trial, call=layer.forward, filler=filler)
        with swapped_forwards([(layer, filling)]), workload.inputs.using(number):
            return summarise(workload.probe(), 1)

    # Some inputs may have no padding.
    return any(output_with(0, at) != output_with(_ODD_FILLER, at) for at in workload.inputs.planned or [0])


def count(proof: Proof) -> int:
    return proof.rise_of("grouped")
