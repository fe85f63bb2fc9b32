"""A setting of the whole process. It has no calls to count, so its proof is that it holds after a step."""

import os
from collections.abc import Callable
from typing import Any

from ...errors import NotApplied
from ...protocol import Plan
from ..traits import Traits
from .site import Proof


def setting(*steps: dict[str, Any]) -> Plan:
    """Return the plan of a setting. An environment variable needs no step."""
    return {"steps": list(steps), "targets": [], "refused": []}


def holding(holds: Callable[[], bool] = lambda: True) -> Callable[[Proof], int | None]:
    """Return a `count` that checks the setting after a step."""

    def count(proof: Proof) -> int | None:
        proof.step()
        return None if holds() else 0

    return count


def require_environment(traits: Traits) -> None:
    for name, value in traits["environment"].items():
        if os.environ.get(name) != value:
            raise NotApplied(f"it needs {name}={value}, and its side has {name}={os.environ.get(name, '')}")


def require_task_queue() -> None:
    for name, value in (("ASCEND_LAUNCH_BLOCKING", "1"), ("TASK_QUEUE_ENABLE", "0")):
        if os.environ.get(name) == value:
            raise NotApplied(f"it needs torch_npu's task queue, which {name}={value} turns off")
