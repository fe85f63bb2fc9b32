"""One side of a comparison: all that a worker needs in order to build it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Side:
    name: str
    kind: str
    """A key of `worker.workloads.KINDS`."""
    scratch: Path
    device: str = "cpu"
    params: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Such as `factory`."""
    optimizations: Sequence[Mapping[str, Any]] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    python: str = sys.executable
    workspace: Path | None = None

    def can_share_process_with(self, baseline: "Side") -> bool:
        """True if it differs only by optimisations that can be taken off again.

        A control differs by nothing, and still gets processes of its own: it is there to show their noise.
        """
        reversible = all(one["name"] != "python" for one in self.optimizations)
        bare = replace(self, name=baseline.name, optimizations=baseline.optimizations)
        return bool(self.optimizations) and reversible and bare == baseline
