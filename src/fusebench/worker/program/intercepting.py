"""Seeing each call by which a program enters one of its models. A model is a module that has parameters.

The entry is `forward`, unless a method stands between the program and the layers:

- `generate` is an entry, since the calls of `forward` within it depend on each other.
- A method that calls the model's layers itself, as a VAE's `decode` does, is an entry.
- A method that calls the model's own `forward`, as sentence-transformers' `encode` does, only makes batches.
- A pipeline's components are models, and each of their calls knows the pipeline's.
"""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ..import_hooks import when_imported
from .hooks import Function, Hooks

_AUTOCAST_DEVICES = ("cpu", "cuda", "npu")


def _grad_mode() -> str:
    return "inference" if torch.is_inference_mode_enabled() else "on" if torch.is_grad_enabled() else "off"


def _autocast_types() -> dict[str, str]:
    return {
        device: str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        for device in _AUTOCAST_DEVICES
        if hasattr(torch, device) and torch.is_autocast_enabled(device)
    }


@dataclass(eq=False)
class Call:
    owner: Any
    """A module, or a pipeline."""
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: str = field(default_factory=_grad_mode)
    autocast: dict[str, str] = field(default_factory=_autocast_types)
    outer: "tuple[Call, ...]" = ()
    """The methods and the pipelines that are running, and are no entries."""
    makes_batches: bool = False
    output: Any = None
    ending: ExitStack = field(default_factory=ExitStack)

    @property
    def pipeline(self) -> "tuple[Call, str] | None":
        """Return the call of the pipeline that holds this model, and the model's attribute in it."""
        for call in reversed(self.outer):
            for name, value in () if isinstance(call.owner, nn.Module) else vars(call.owner).items():
                if value is self.owner:
                    return call, name
        return None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.in_model = False
        self.open: tuple[Call, ...] = ()
        self.around_layer: Callable[[nn.Module], AbstractContextManager[object]] | None = None


class Interceptor:
    """Runs each call of a model within `around(call)`."""

    def __init__(
        self,
        around: Callable[[Call], AbstractContextManager[object]],
        see_class: Callable[[type], object] = lambda _: None,
    ) -> None:
        self.hooks, self.thread = Hooks(), _Thread()
        self._around, self._see_class, self._is_on = around, see_class, True
        self.hooks.on_new_classes(nn.Module, self._watch_class)
        self.hooks.wrap(nn.Module, "__call__", self._wrap_call)
        self.hooks.spare_torchscript(torch)
        when_imported("diffusers.pipelines.pipeline_utils", self._watch_pipelines)

    def close(self) -> None:
        self._is_on = False
        self.hooks.remove()

    def _watch_class(self, kind: type) -> None:
        self._see_class(kind)
        if issubclass(kind, torch.jit.ScriptModule | torch.fx.GraphModule):
            return
        for base in set(kind.__mro__) - {nn.Module}:
            for name, function in list(vars(base).items()):
                is_added = not (name[0] == "_" or hasattr(nn.Module, name) or base.__module__[:6] == "torch.")
                if (name == "forward" or is_added) and _runs_at_once(function):
                    self.hooks.wrap(base, name, partial(self._wrap_method, name, nn.Module))

    def _watch_pipelines(self, module: Any) -> None:
        def around(register: Function) -> Function:
            def register_and_watch(pipeline: Any, /, **components: Any) -> Any:
                if callable(pipeline):
                    self.hooks.wrap(
                        type(pipeline), "__call__", partial(self._wrap_method, "__call__", object)
                    )
                return register(pipeline, **components)

            return register_and_watch

        if self._is_on:
            self.hooks.wrap(module.DiffusionPipeline, "register_modules", around)

    def _wrap_call(self, plain: Function) -> Function:
        thread = self.thread

        def call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return plain(layer, *args, **kwargs)
            if not thread.in_model:
                return self._forward(plain, layer, args, kwargs)
            if thread.around_layer is None:
                return plain(layer, *args, **kwargs)
            with thread.around_layer(layer):
                return plain(layer, *args, **kwargs)

        return call

    def _wrap_method(self, name: str, owners: type, plain: Function) -> Function:
        thread = self.thread

        def method(*args: Any, **kwargs: Any) -> Any:
            # A mixin's method also serves objects that are no modules.
            if torch.compiler.is_compiling() or thread.in_model or not (args and isinstance(args[0], owners)):
                return plain(*args, **kwargs)
            if name == "forward":
                return self._forward(plain, args[0], args[1:], kwargs)
            call = Call(args[0], name, args[1:], kwargs, outer=thread.open)
            with call.ending:
                call.ending.callback(setattr, thread, "open", thread.open)
                thread.open = (*thread.open, call)
                if name == "generate" and self._is_model(call.owner):
                    self._enter(call)
                call.output = plain(*args, **kwargs)
                return call.output

        return method

    def _forward(self, plain: Function, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_model(layer):
            return plain(layer, *args, **kwargs)
        for outer in self.thread.open:
            outer.makes_batches |= outer.owner is layer
        for outer in self.thread.open:
            if not outer.makes_batches and isinstance(outer.owner, nn.Module) and _holds(outer.owner, layer):
                self._enter(outer)
                around = self.thread.around_layer
                with around(layer) if around else nullcontext():
                    return plain(layer, *args, **kwargs)
        call = Call(layer, "forward", args, kwargs, outer=self.thread.open)
        with call.ending:
            self._enter(call)
            call.output = plain(layer, *args, **kwargs)
            return call.output

    def _is_model(self, layer: nn.Module) -> bool:
        return self._is_on and next(layer.parameters(), None) is not None and not torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]

    def _enter(self, call: Call) -> None:
        call.ending.callback(setattr, self.thread, "in_model", False)
        self.thread.in_model = True
        call.ending.enter_context(self._around(call))


def _holds(model: nn.Module, layer: nn.Module) -> bool:
    return any(inner is layer for inner in model.modules())


def _runs_at_once(function: object) -> bool:
    delayed = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return inspect.isfunction(function) and not any(test(function) for test in delayed)
