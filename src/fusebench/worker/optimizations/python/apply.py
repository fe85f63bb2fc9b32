"""Call a function of the user's, which changes a module in place or returns another to stand for it."""

import os
import sys
import threading
from collections.abc import Mapping
from functools import partial, wraps
from importlib import import_module
from types import FunctionType
from typing import Any

from ..runtime.handle import Call, Handle
from ..runtime.unsupported import Unsupported

_NO_COPY = (
    "A function of yours has tied this model to its weights. Copy or pickle it before the recipe is applied."
)


def apply(
    module: Any,
    function: Call | Mapping[str, Any],
    params: dict[str, Any],
    secrets: Mapping[str, list[Any]] | None = None,
) -> Handle:
    """`secrets` maps variables of the environment to the paths of the parameters that take their values."""
    change = partial(function if callable(function) else _carried(**function), **_with(params, secrets or {}))
    handle = Handle()
    if module is None:
        handle.wrap(None, partial(_new_step, change))
        return handle
    before = _closures(module)
    returned = change(module)
    if callable(returned) and returned is not module:
        _redirect(module, returned)
    elif type(returned) is int:
        handle.counts["changes"] = returned
    if _closures(module) - before:
        from ..runtime.patch import Uncopyable

        # A copy would share the closure, and so compute with the original's weights.
        vars(module)["_has_closures"] = Uncopyable(_NO_COPY)
    return handle


def _carried(name: str, source: str, shared_as: str | None = None) -> Call:
    """Import a recipe's function. A file that also defines the model is not loaded a second time."""
    shared = sys.modules.get(shared_as or "")
    function: Call = getattr(shared if hasattr(shared, name) else import_module(source, __package__), name)
    return function


def _with(params: dict[str, Any], secrets: Mapping[str, list[Any]]) -> dict[str, Any]:
    for variable, (*path, last) in secrets.items():
        if variable not in os.environ:
            raise RuntimeError(
                f"A recipe holds no secret. Set {variable} to the value of the parameter {last}."
            )
        holder: Any = params
        for key in path:
            holder = holder[key]
        holder[last] = os.environ[variable]
    return params


def _new_step(change: Call, step: Call) -> Call:
    changed = change(step)
    if changed is step or not callable(changed):
        raise Unsupported("the workload has no module, so the function must return a new step; it did not")
    new_step: Call = changed
    return new_step


def _closures(module: Any) -> set[Call]:
    forwards = (vars(layer).get("forward") for layer in module.modules())
    return {forward for forward in forwards if isinstance(forward, FunctionType)}


class _Redirection(threading.local):
    def __init__(self) -> None:
        self.is_open = False


def _redirect(module: Any, replacement: Call) -> None:
    original, state = module.forward, _Redirection()

    @wraps(original, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        # The replacement may wrap the module itself.
        if state.is_open:
            return original(*args, **kwargs)
        state.is_open = True
        try:
            return replacement(*args, **kwargs)
        finally:
            state.is_open = False

    module.forward = forward
