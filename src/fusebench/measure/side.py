"""One side of a comparison: all that a worker needs in order to build it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fusebench.config.benchmark import UNCHANGED
from fusebench.config.kind import Kind, kind_of
from fusebench.config.variant import Variant
from fusebench.measure.launcher import Launcher, launcher_of
from fusebench.worker.optimizations.traits import Traits, traits_of
from fusebench.worker.protocol import SideSpec


@dataclass(frozen=True)
class Side:
    name: str
    kind: str
    scratch: Path
    device: str = "cpu"
    params: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Such as `factory`."""
    optimizations: Sequence[Mapping[str, Any]] = field(default_factory=list)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """It may hold secrets, so it is never stored or sent."""
    python: str = sys.executable
    ranks: int | None = None
    """They take `device` and the ones after it."""
    workspace: Path | None = None
    commit: str | None = None
    tree: str | None = None
    """Git's hash of all that the workspace holds."""
    patched: list[str] = field(default_factory=list)
    """The files that its own patches changed."""
    watched: bool = False
    """Its worker summarises the outputs of the timed steps."""
    holds_out: bool = False
    """It is checked on only half of the workload's further inputs."""
    # Not (): Prefect tells values by identity, and would draw an edge to any stage with empty arguments.
    within: Sequence[Mapping[str, Any]] = field(default_factory=list)
    """The optimisations that its own code holds, as a recipe's does."""
    variant: Variant = field(default_factory=lambda: UNCHANGED, compare=False)
    """What it was made from."""

    @property
    def definition(self) -> Kind:
        return kind_of(self.kind, self.settings.get("factory"))

    @property
    def launcher(self) -> Launcher:
        return launcher_of(self.definition)

    @property
    def worker_ranks(self) -> int:
        """Return how many ranks its worker has. A program of the user's starts its ranks itself."""
        return self.ranks or 0 if self.launcher.in_process else 0

    @property
    def traits(self) -> list[Traits]:
        return list(map(traits_of, (*self.optimizations, *self.within)))

    @property
    def compiles(self) -> bool:
        return any(traits.get("compiles") for traits in self.traits)

    @property
    def captures(self) -> bool:
        """Tell whether it may capture a graph of the device's kernels."""
        return self.device != "cpu" and (
            self.compiles or any(traits.get("captures") for traits in self.traits)
        )

    @property
    def spec(self) -> SideSpec:
        return {
            "kind": self.kind,
            "device": self.device,
            "in_process": self.launcher.in_process,
            "watched": self.watched,
            "holds_out": self.holds_out,
            "params": dict(self.params),
            "settings": {"python": self.python, "ranks": self.ranks, **self.settings},
            "optimizations": list(map(dict, self.optimizations)),
            "workspace": str(self.workspace) if self.workspace else None,
            "scratch": str(self.scratch),
        }

    def can_share_process_with(self, baseline: "Side") -> bool:
        """Tell whether it differs only by optimisations that can be taken off again.

        A control differs by nothing, and still gets processes of its own: it is there to show their noise.
        """
        reversible = not any(traits.get("permanent") for traits in (*self.traits, *baseline.traits))
        bare = replace(self, name=baseline.name, optimizations=baseline.optimizations)
        return list(self.optimizations) != list(baseline.optimizations) and reversible and bare == baseline
