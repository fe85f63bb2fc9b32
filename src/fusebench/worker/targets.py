"""Profiler ranges around the modules that optimisations change, on either side."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .arm import Arm
from .optimizations import prepare_optimization
from .optimizations.base import swapped_forwards

RANGE = "fusebench::target::"


@contextmanager
def labelled_targets(arm: Arm, labels: dict[str, list[dict[str, Any]]]) -> Iterator[None]:
    with ExitStack() as stack:
        for label, options in labels.items():
            modules = _outermost(_targets(arm, options))
            stack.enter_context(swapped_forwards([(one, _ranged(one.forward, label)) for one in modules]))
        yield


def _targets(arm: Arm, options: list[dict[str, Any]]) -> list[Any]:
    optimizations = arm.optimizations
    if not optimizations:
        # The baseline. Preparing changes nothing; whatever goes wrong is for the variant to report.
        with suppress(Exception):
            optimizations = [prepare_optimization(arm.workload, arm.backend, one) for one in options]
    return [module for optimization in optimizations for module in optimization.targets]


def _outermost(modules: list[Any]) -> list[Any]:
    inner = {id(child) for module in modules for child in module.modules() if child is not module}
    return list({id(module): module for module in modules if id(module) not in inner}.values())


def _ranged(forward: Callable[..., Any], label: str) -> Callable[..., Any]:
    from torch.profiler import record_function

    def ranged(*args: Any, **kwargs: Any) -> Any:
        with record_function(RANGE + label):
            return forward(*args, **kwargs)

    return ranged
