"""A recipe at work: the steps of its plan.json, put on a model."""

import json
import os
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from .handle import Handle

FORMAT_VERSION = 1
_MARK = "_recipe"


def maker(part: str, module: Any, arguments: dict[str, Any]) -> Callable[[], Handle]:
    """Return the call of one optimisation's `apply`. A variant and a recipe both go through this."""
    return partial(import_module(f"..{part}.apply", __package__).apply, module, **arguments)


class _InUse:
    def __init__(self, recipe: "Recipe", plain: Any) -> None:
        self.recipe, self.plain = recipe, plain
        self.stack: Any = None

    def __reduce__(self) -> Any:
        """A copy of the model is a plain one, and has None here."""
        return type(None), ()


class Recipe:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.plan: dict[str, Any] = json.loads((folder / "plan.json").read_bytes())

    def apply(self, module: Any) -> Any:
        """Optimise the module in place, and return it. If the workload had none, return a new step."""
        if in_use := getattr(module, _MARK, None):
            if in_use.recipe is self:
                return module
            raise RuntimeError("This model has another recipe already. Call that one's remove() first.")
        for name, value in self.plan["environment"].items():
            if os.environ.get(name) != os.path.expandvars(value):
                warnings.warn(f"This recipe needs {name}={value} before Python starts.", stacklevel=2)
        in_use = _InUse(self, module)
        if self.plan["has_module"]:
            in_use.stack = self._put_on(module)
        else:
            for step in self.plan["steps"]:
                module = self._maker(step, None)().around_step(module)
            module = partial(module)
        vars(module)[_MARK] = in_use
        return module

    def _maker(self, step: dict[str, Any], module: Any) -> Callable[[], Handle]:
        files = {name: self._folder / path for name, path in step.get("files", {}).items()}
        return maker(step["part"], module, step["plan"] | files)

    def _put_on(self, module: Any) -> Any:
        for step in self.plan["steps"]:
            if step["permanent"]:
                self._maker(step, module)()
        if not self.plan["model"]:
            return None
        from .stack import Stack

        stack = Stack(module, self.plan["model"])
        for step in self.plan["steps"]:
            if not step["permanent"]:
                stack.add(self._maker(step, module))
        stack.on()
        return stack

    def remove(self, module: Any) -> Any:
        """Give the plain model back, or the plain step. Settings of the process stay."""
        in_use = self._in_use(module)
        if any(step["part"] == "python" for step in self.plan["steps"]):
            raise RuntimeError(
                "This recipe runs a function of yours, which it cannot undo. Load the model again."
            )
        if in_use.stack:
            in_use.stack.close()
        del vars(module)[_MARK]
        return in_use.plain

    def reset(self, module: Any) -> None:
        """Derive everything anew, as is needed after a write to a weight from outside torch."""
        if stack := self._in_use(module).stack:
            stack.reset()

    def warm_up(self, module: Any) -> None:
        """Pay now for compiling and capturing, by calling the model with the shapes that it was tuned on."""
        if stack := self._in_use(module).stack:
            from .warming import warm_up

            waiting = [done for handle in stack.handles for done in handle.warmed]
            if any(handle.needs_warm_up for handle in stack.handles):
                warm_up(module, stack.outline, compiles=bool(waiting))
            for done in waiting:
                done()
        elif self.plan["steps"] and not self.plan["has_module"]:
            module()

    def _in_use(self, module: Any) -> _InUse:
        in_use: _InUse | None = getattr(module, _MARK, None)
        if not in_use or in_use.recipe is not self:
            raise RuntimeError("This recipe is not applied to that model. Call apply() first.")
        return in_use
