"""A user's own function: `build(device, **params)` returns the step, and can hand over its module."""

import math
import sys
from typing import Any

from ...worker.errors import WorkloadError
from ...worker.readings import checked
from ...worker.references import load_function
from ...worker.workloads.base import Inputs, Request, Workload
from ...worker.workloads.traffic import traffic_inputs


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
    further, timed = _listed(step, "further_inputs") or (), _listed(step, "timed_inputs")
    inputs = Inputs([None, *further]) if timed is None else traffic_inputs(timed, further)
    metrics, items = _declared(step, "last_metrics"), _declared(step, "items_per_step")
    if items is not None and not (isinstance(items, int | float) and 0 < items < math.inf):
        raise WorkloadError(f"step.items_per_step must be a positive number, not {items!r:.60}")

    def with_inputs() -> object:
        return step(inputs.now) if inputs.chosen or timed else step()

    call = with_inputs if further or timed else step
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


def _listed(step: Any, name: str) -> list[Any] | None:
    values = _declared(step, name)
    if not isinstance(values, list | tuple | None):
        raise WorkloadError(f"step.{name} must be a list, not {type(values).__name__}")
    return None if values is None else list(values)


def _declared(step: Any, name: str, default: object = None) -> Any:
    return getattr(step, name, getattr(getattr(step, "__self__", None), name, default))


def _is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)
