"""A variant: the workload with named changes."""

from pydantic import Field

from fusebench.config.base import (
    Environment,
    FunctionReference,
    Model,
    Name,
    Params,
)
from fusebench.config.gate import VariantAccuracy
from fusebench.config.optimization import Optimizations
from fusebench.config.source import Patches, Ref


class Variant(Model):
    name: Name
    """Names the variant in reports. With nothing else set it is a control: the baseline against itself."""
    optimizations: Optimizations = Field(default_factory=list)
    """Changes to the loaded model, which go on in a fixed order of their own."""
    params: Params = Field(default_factory=dict)
    """Merged over the workload's parameters."""
    env: Environment = Field(default_factory=dict)
    """Merged over the workload's environment."""
    factory: FunctionReference | None = None
    """For kind python: another factory in place of the workload's."""
    patches: Patches = Field(default_factory=list)
    """Changes to this side's copy of the source."""
    ref: Ref | None = None
    """Another commit, tag or branch of the source."""
    accuracy: VariantAccuracy = "check"
    """Limits of its own, with keys of the benchmark's `accuracy`. skip is for a change made on purpose."""

    @property
    def is_control(self) -> bool:
        return not (self.optimizations or self.params or self.env or self.factory or self.patches or self.ref)
