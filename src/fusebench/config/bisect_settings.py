"""What `bisect` looks for, between which commits, and for how long."""

from typing import Literal

from pydantic import Field

from fusebench.config.base import Model, Name
from fusebench.config.source import Ref


class BisectSettings(Model):
    good: Ref | None = None
    """A commit, tag or branch from before the regression."""
    bad: Ref | None = None
    """One that has it."""
    find: Literal["slower", "wrong"] = "slower"
    """The commit that made a step slower, or the one that changed its output."""
    variant: Name | None = None
    """Run every commit with this variant's changes. By default, the baseline is run."""
    budget_s: float = Field(7200, gt=0)
    """Wall time for the whole search, building and loading included."""
    attempts: int = Field(3, ge=1, le=6)
    """How often an unclear probe is measured, each time with twice the budget and processes."""
    on_regression: bool = False
    """When a deployed benchmark's run reveals a regression, start its bisection on the same pool."""
