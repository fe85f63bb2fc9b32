"""One model of a watched program: its time, its layers' times, and what is kept for tuning it."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..optimizations.runtime.outline import pattern_of
from .frames import whereabouts
from .identity import shapes_of
from .intercepting import Call
from .records import ModelRecord
from .stopwatch import Stopwatch

if TYPE_CHECKING:
    from .sampling import CallSample

_DEEPEST_LAYER = 4
_GRADIENTS = "Its calls record gradients, which rules out several optimisations. Use torch.no_grad()."
_TRAINING_MODE = "It is in training mode, so its dropout is on. Call eval() if that is not meant."
_CHANGED = "The program changes its type, device or mode later. It is tuned as it was at its first call."
_TRAINS = "the program trains it, or takes gradients through it. Use kind: train"


class WatchedModel:
    """It holds the model weakly, so that the program can still free it."""

    def __init__(self, call: Call, earlier: Sequence["WatchedModel"]) -> None:
        model: nn.Module = call.owner
        self.model, self.stopwatch = weakref.ref(model), Stopwatch()
        self.sample: CallSample | None = None
        self.state = state_of(model)
        self._records_gradients = False
        self._layer_names = {
            id(layer): (pattern_of(name), type(layer).__name__) for name, layer in model.named_modules()
        }
        self._layer_times: defaultdict[tuple[str, str], Stopwatch] = defaultdict(Stopwatch)
        class_name, shapes = type(model).__name__, shapes_of(model)
        namesakes = [other.record["identity"] for other in earlier]
        namesakes = [identity for identity in namesakes if identity["class_name"] == class_name]
        expression, place = whereabouts(model)
        pipeline, caller = call.pipeline, call.outer[0] if call.outer else None
        self.record: ModelRecord = {
            "identity": {
                "class_name": class_name,
                "shapes": shapes,
                "number": 1 + sum(identity["shapes"] == shapes for identity in namesakes),
            },
            "number_in_class": 1 + len(namesakes),
            "expression": expression,
            "place": place,
            "entries": [],
            "called_by": f"{type(caller.owner).__name__}.{caller.method}" if caller else None,
            "device": str(self.state[0]),
            "parameters": sum(w.numel() for w in model.parameters() if not nn.parameter.is_lazy(w)),
            "threads": torch.get_num_threads(),
            "calls": 0,
            "total_s": 0.0,
            "layers": [],
            "overlaps": [at for at, other in enumerate(earlier) if self._overlaps(other)],
            "obstacle": _obstacle(model),
            "notes": [_TRAINING_MODE] if any(map(_drops_out, model.modules())) else [],
            "component": pipeline[1] if pipeline else None,
            "model_file": None,
            "calls_file": None,
            "timed_calls": 0,
            "first_call_file": None,
            "first_output": None,
        }

    def _overlaps(self, other: "WatchedModel") -> bool:
        theirs = other.model()
        return theirs is not None and (
            id(theirs) in self._layer_names or id(self.model()) in other._layer_names
        )

    def see(self, call: Call) -> None:
        record = self.record
        if call.method not in record["entries"]:
            record["entries"].append(call.method)
        if call.method == "forward" and call.grad == "on" and not self._records_gradients:
            self._records_gradients = any(weight.requires_grad for weight in call.owner.parameters())
        if state_of(call.owner) != self.state:
            record["notes"] += [_CHANGED] * (_CHANGED not in record["notes"])
        elif self.sample:
            self.sample.offer(call, self.entry_of(call))

    def entry_of(self, call: Call) -> str:
        """Return the attributes that lead to the called method, from the model or from its pipeline."""
        method = "__call__" if call.method == "forward" else call.method
        return ".".join(filter(None, [self.record["component"], method]))

    def timing_layer(self, layer: nn.Module) -> AbstractContextManager[object]:
        key = self._layer_names.get(id(layer))
        if not (key and key[0]) or key[0].replace(".*", "").count(".") >= _DEEPEST_LAYER:
            return nullcontext()
        return self._layer_times[key].timing(self.state[0])

    def finish(self, calls_file: Path, backward_ran: bool) -> ModelRecord:
        record = self.record
        record["calls"], record["total_s"] = self.stopwatch.calls, self.stopwatch.total_s()
        record["layers"] = [
            {"name": name, "class_name": class_name, "calls": times.calls, "total_s": times.total_s()}
            for (name, class_name), times in self._layer_times.items()
        ]
        if self._records_gradients and backward_ran:
            record["obstacle"] = record["obstacle"] or _TRAINS
        elif self._records_gradients:
            record["notes"].append(_GRADIENTS)
        if sample := self.sample:
            record["timed_calls"] = sample.finish(calls_file, record["total_s"] / max(1, record["calls"]))
            if record["timed_calls"]:
                record["calls_file"] = str(calls_file)
                record["notes"] += [f"Some calls could not be kept: {sample.fault}"] * bool(sample.fault)
            else:
                record["obstacle"] = record["obstacle"] or f"its inputs cannot be kept: {sample.fault}"
        return record


def state_of(model: nn.Module) -> tuple[Any, ...]:
    """Return the model's device, then its type and its mode."""
    weight = next(model.parameters())
    return weight.device, weight.dtype, model.training


def _drops_out(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Dropout) and layer.training and layer.p > 0


def _obstacle(model: nn.Module) -> str | None:
    if isinstance(model, torch.jit.ScriptModule):
        return "it is TorchScript, whose layers cannot be changed"
    if hasattr(model, "_orig_mod") or getattr(model, "_compiled_call_impl", None):
        return "the program compiles it. Take torch.compile out, and the search will try it with the rest"
    devices = sorted({str(weight.device) for weight in model.parameters()})
    if len(devices) > 1 or devices[0].partition(":")[0] not in ("cpu", "cuda", "npu"):
        return f"its weights are on {' and '.join(devices)}, and a tuning needs one CPU, GPU or NPU"
    return None
