"""The ranges that a side gets under the profiler: its changed modules, all modules, and compiled kernels."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from .loaded_side import LoadedSide, in_order
from .optimizations.finding.site import outermost
from .optimizations.finding.swapping import watched_forwards
from .optimizations.runtime.handle import observer

TARGET = "fusebench::target"
MODULE = "fusebench::module::"
_CPU_KERNEL = re.compile(r"cpp_fused\w*_\d+")


@contextmanager
def labelled(side: LoadedSide, targets: list[dict[str, Any]], modules: bool) -> Iterator[None]:
    """Mark the modules of the optimisations in `targets`, whether or not this side has them on."""
    ordered = in_order(targets)
    changed = outermost([layer for at in range(len(ordered)) for layer in _targets(side, ordered[: at + 1])])
    compiled = _generated_code()
    with ExitStack() as stack:
        stack.enter_context(watched_forwards((layer, partial(_in_range, TARGET)) for layer in changed))
        for names in compiled:
            # Inductor's kernels for a CPU are plain functions, which the profiler does not see.
            kernels = {name: kernel for name, kernel in names.items() if _CPU_KERNEL.fullmatch(name)}
            names.update({name: partial(_in_range, name, kernel) for name, kernel in kernels.items()})
            stack.callback(names.update, kernels)
        # A hook would make the compiler start again.
        if modules and not compiled:
            stack.enter_context(_module_ranges(side.workload.module))
        yield


def _generated_code() -> list[dict[str, Any]]:
    """Return the globals of each module that Inductor has written."""
    return [
        vars(module)
        for name, module in list(sys.modules.items())
        if name.startswith("torch._inductor.runtime.compile_tasks.")
    ]


@contextmanager
def _module_ranges(root: Any) -> Iterator[None]:
    """Give each module a range, named by its path of calls, to match the other side's."""
    from torch.nn.modules import module as hooks
    from torch.profiler import record_function

    names = {} if root is None else {id(module): name for name, module in root.named_modules()}
    open_ranges: dict[int, list[tuple[str, Any]]] = {}

    def enter(module: Any, inputs: Any) -> None:
        calls = open_ranges.setdefault(threading.get_ident(), [])
        name = names.get(id(module)) or type(module).__name__
        path = f"{calls[-1][0]}/{name}" if calls else name
        calls.append((path, record_function(MODULE + path).__enter__()))

    def leave(module: Any, inputs: Any, output: Any) -> None:
        if calls := open_ranges.get(threading.get_ident()):
            calls.pop()[1].__exit__(None, None, None)

    with (
        hooks.register_module_forward_pre_hook(observer(enter)),
        hooks.register_module_forward_hook(observer(leave), always_call=True),
    ):
        yield


def _targets(side: LoadedSide, so_far: list[dict[str, Any]]) -> list[Any]:
    options = so_far[-1]
    plan: Any
    if options in side.options:
        plan = side.optimizations[side.options.index(options)].plan
    else:
        # The reference has only the variant's plan to go by.
        plan = side.plans.get(so_far) if side.plans else None
    names = [*plan["targets"], *plan.get("also_affects", ())] if plan else []
    # A derived layer exists only during a call, within that of the layer which holds it.
    return [side.workload.module.get_submodule(name.removesuffix(".derived")) for name in names]


def _in_range(label: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from torch.profiler import record_function

    with record_function(label):
        return call(*args, **kwargs)
