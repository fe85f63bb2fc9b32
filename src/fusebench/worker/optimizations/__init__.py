"""What a variant can change. Each is a module with `prepare(workload, backend, options) -> Optimization`."""

from importlib import import_module
from typing import Any

from ..backends.base import Backend
from ..errors import NotApplied
from ..workloads.base import Workload
from .base import Optimization


def prepare_optimization(workload: Workload, backend: Backend, options: dict[str, Any]) -> Optimization:
    module = import_module(f".{options['name']}", __name__)
    try:
        optimization: Optimization = module.prepare(workload, backend, options)
    except NotApplied as error:
        raise NotApplied(f"{options['name']}: {error}") from None
    return optimization
