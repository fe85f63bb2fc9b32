"""A model, called as its program called it. Its calls are the traffic.

A call's `use` may be `further`, to be checked and not timed, or `final`, for a pipeline's whole job.
"""

import copy
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ...worker import sending
from ...worker.errors import WorkloadError
from ...worker.program.taking import take_model
from ...worker.workloads.base import Request, Workload
from ...worker.workloads.traffic import traffic_inputs

_USES = ("timed", "further", "final")
_CONSTANTS = (bool, int, float, str, bytes, torch.dtype, torch.device, type(None))
_GRAD_MODES = {"off": torch.no_grad, "inference": torch.inference_mode, "on": torch.enable_grad}


def build(request: Request) -> Workload:
    params, device_kind = request.params, request.device.partition(":")[0]
    sys.path[:0] = [folder for folder in params["import_path"] if folder not in sys.path]
    model = _model(request)
    calls = _load(Path(params["calls"]), params["saved_on"], request.device)
    calls = [{"entry": params["entry"], "use": "timed"} | call for call in calls]
    try:
        module = attrgetter(params["module"])(model) if params["module"] else model
        attrgetter(*(call["entry"] for call in calls))(model)
    except AttributeError as error:
        raise WorkloadError(f"the model does not fit the parameters and the calls: {error}") from None
    timed, further, final = ([call for call in calls if call["use"] == use] for use in _USES)
    inputs = traffic_inputs([(call["args"], call["kwargs"]) for call in timed])
    inputs = replace(
        inputs, choices=[_Call(call, device_kind) for call in timed + further], fresh=_Call.fresh
    )

    def step() -> object:
        return inputs.now.make(model)

    return Workload(
        new_stepper=lambda: step,
        probe=step,
        module=module if isinstance(module, torch.nn.Module) else None,
        inputs=inputs,
        final=partial(_Call(final[0], device_kind).make, model) if final else None,
        may_train=any(call.get("grad") == "on" for call in timed),
    )


def _model(request: Request) -> Any:
    params = request.params
    if not (program := params["program"]):
        return _load(Path(params["model"]), params["saved_on"], request.device)
    if request.device != params["saved_on"]:
        raise WorkloadError(
            f"the program puts its model on {params['saved_on']}, and the device is {request.device}"
        )
    return take_model(
        program["run"], program["cwd"], program["class_name"], program["number"], request.scratch
    )


def _load(path: Path, saved_on: str, device: str) -> Any:
    try:
        return sending.load(path, saved_on, device)
    except (ImportError, AttributeError) as error:
        raise WorkloadError(
            f"{path.name} names code that this process cannot import: {error}. "
            "Add its folder to workload.params.import_path"
        ) from None


class _Call:
    """One saved call. It gets copies of its arguments, until it is seen to leave them as they were."""

    def __init__(self, saved: dict[str, Any], device_kind: str) -> None:
        self._saved, self._device_kind = saved, device_kind
        self._arguments = tuple(saved["args"]), dict(saved["kwargs"])
        self._original: _Call | None = None
        self._is_left_alone = self._is_fresh = False

    def fresh(self) -> "_Call":
        copied = copy.copy(self)
        copied._is_fresh = True
        if self._is_left_alone:
            # A model may take items out of a dict or a list.
            copied._arguments = tree_map(lambda leaf: leaf, self._arguments)
        else:
            copied._arguments, copied._original = copy.deepcopy(self._arguments), self
        return copied

    def make(self, model: Any) -> object:
        if not self._is_fresh:
            return self.fresh().make(model)
        # Looked up in each call, since an optimisation gives the instance a method of its own.
        function = attrgetter(self._saved["entry"])(model)
        args, kwargs = self._arguments
        before = _versions(self._arguments) if self._original else None
        with ExitStack() as modes:
            modes.enter_context(_GRAD_MODES[self._saved.get("grad") or "off"]())
            if dtype := self._saved.get("autocast"):
                modes.enter_context(torch.autocast(self._device_kind, getattr(torch, dtype)))
            output = function(*args, **kwargs)
        if self._original and before is not None:
            self._original._is_left_alone = before == _versions(self._arguments)
        return output


def _versions(arguments: object) -> list[int] | None:
    """Return the count of writes to each tensor, or None if a change to some argument would not show."""
    changeable = [leaf for leaf in tree_leaves(arguments) if not isinstance(leaf, _CONSTANTS)]
    if all(isinstance(leaf, torch.Tensor) and not leaf.requires_grad for leaf in changeable):
        return [leaf._version for leaf in changeable]
    return None
