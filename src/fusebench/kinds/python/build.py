"""A user's own function: `build(device, **params)` returns the step, and can hand over its module."""

import math
import sys
from typing import Any

from ...worker.errors import WorkloadError
from ...worker.readings import checked
from ...worker.references import load_function
from ...worker.workloads.base import Inputs, Request, Workload

_FURTHER = "further_inputs"


def build(request: Request) -> Workload:
    factory = load_function(request.settings["factory"])
    built = factory(request.device, **request.params)
    step, module = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if _is_module(step) and module is not None and not _is_module(module):
        step, module = module, step
    if not callable(step):
        raise WorkloadError(
            f"{request.settings['factory']} must return a callable that does one step, or (step, module); "
            f"it returned {type(built).__name__}"
        )
    if module is None:
        handed = (getattr(step, "module", None), getattr(step, "__self__", None))
        module = next((value for value in (step, *handed) if _is_module(value)), None)
    elif not _is_module(module):
        raise WorkloadError(f"the second value from the factory must be an nn.Module, not {type(module)}")
    further = _declared(step, _FURTHER, ())
    if not isinstance(further, list | tuple):
        raise WorkloadError(f"step.{_FURTHER} must be a list, not {type(further).__name__}")
    inputs = Inputs([None, *further])
    metrics, items = _declared(step, "last_metrics"), _declared(step, "items_per_step")
    if items is not None and not (isinstance(items, int | float) and 0 < items < math.inf):
        raise WorkloadError(f"step.items_per_step must be a positive number, not {items!r:.60}")

    def with_inputs() -> object:
        return step(inputs.now) if inputs.chosen else step()

    call = with_inputs if further else step
    return Workload(
        new_stepper=lambda: call,
        probe=call,
        module=module,
        inputs=inputs,
        metrics=(lambda: checked(metrics())) if callable(metrics) else None,
        items={"items": items} if items else {},
        may_train=True,
        can_profile="torch" in sys.modules,
    )


def _declared(step: Any, name: str, default: object = None) -> Any:
    return getattr(step, name, getattr(getattr(step, "__self__", None), name, default))


def _is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)
