"""How a device is set up, watched and profiled."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from fusebench.config.base import InputPath, Model, problem


def refuse_blog_metrics(name: object) -> object:
    # The other wrong names in circulation are near enough to the right ones to be guessed.
    if isinstance(name, str) and name.lower().replace("_", "").replace("-", "") == "memorybandwidth":
        raise problem(f"'{name}' is not valid. Did you mean 'Memory'?")
    return name


def _level(level: object) -> object:
    return f"Level{level}" if isinstance(level, int) and not isinstance(level, bool) else level


TorchMetrics = Literal[
    "PipeUtilization",
    "ArithmeticUtilization",
    "Memory",
    "MemoryL0",
    "MemoryUB",
    "MemoryAccess",
    "ResourceConflictRatio",
    "L2Cache",
]
AicMetrics = Annotated[TorchMetrics, BeforeValidator(refuse_blog_metrics)]


class Profiling(Model):
    # The names that torch_npu and blogs use for these settings.
    misspellings: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("ai_core_metrics", "ai-core-metrics", "metrics", "l2_cache"), "aic_metrics"),
        **dict.fromkeys(("active", "profiler_active", "schedule", "repeat"), "steps"),
        **dict.fromkeys(("warmup", "wait", "skip_first"), "warmup_steps"),
        **dict.fromkeys(("with_stack", "profiler_with_stack"), "stacks"),
        "profiler_level": "level",
        "record_shapes": "shapes",
        "profile_memory": "memory",
        "export_type": "export",
    }

    enabled: bool = True
    """Profile both sides in turns, after the timed steps of a process."""
    steps: int = Field(3, ge=1)
    """Steps that each profile records."""
    warmup_steps: int = Field(2, ge=0)
    """Steps that run before the recorded ones."""
    budget_s: float | None = Field(None, ge=0)
    """On a CPU, further time to find the operators behind a gain. By default, as much as measure.budget_s."""
    shapes: bool = True
    """Record the shapes of each operator's inputs."""
    memory: bool = False
    """Record allocations."""
    stacks: bool = False
    """Record Python stacks. This slows the host a lot."""
    level: Annotated[Literal["Level0", "Level1", "Level2"], BeforeValidator(_level)] = "Level1"
    """On an NPU, how much is recorded. Level0 has neither operator types nor AI Core counters."""
    aic_metrics: AicMetrics = "PipeUtilization"
    """On an NPU, the group of AI Core counters."""
    export: Literal["text", "db"] = "text"
    """On an NPU, whether the profile is written as CSV and JSON, or as SQLite."""

    @model_validator(mode="after")
    def _check_level(self) -> "Profiling":
        if self.level == "Level0" and self.aic_metrics != "PipeUtilization":
            raise problem("Level0 records no counters. Set level to Level1.", "aic_metrics")
        return self


class DeviceOptions(Model):
    wait_s: float = Field(3600, ge=0)
    """The longest wait for another run to release the device."""
    set_env: InputPath | None = None
    """CANN's set_env.sh or its folder. By default it is looked for in the usual places."""
    sample_s: float | None = Field(None, ge=0.05, le=3600)
    """Seconds between health samples. By default, 1 on the CPU and 5 on an accelerator."""
    hot_c: float = Field(85, gt=0)
    """The temperature, in degrees Celsius, from which a run is flagged as hot."""
