"""How a device is set up, watched and profiled."""

from pydantic import Field

from fusebench.config.base import Model


class Profiling(Model):
    enabled: bool = True
    """Profile each side before it is measured."""
    steps: int = Field(3, ge=1)
    """Steps that the profile records."""
    warmup_steps: int = Field(2, ge=0)
    """Steps that run before the recorded ones."""
    shapes: bool = True
    """Record the shapes of each operator's inputs."""
    memory: bool = False
    """Record allocations."""
    stacks: bool = False
    """Record Python stacks. This slows the host a lot."""


class DeviceOptions(Model):
    wait_s: float = Field(3600, ge=0)
    """The longest wait for another run to release the device."""
