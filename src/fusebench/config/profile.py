"""The config of the profile flow: one command, and what its profiler records."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from fusebench.config.base import DeviceName, Environment, InputPath, JobConfig, Model, checks_files
from fusebench.config.command import CommandLine, check_startable, config_folder
from fusebench.config.device import DeviceOptions, TorchMetrics, refuse_blog_metrics

# msprof has one group more than torch_npu's profiler.
MetricGroup = Annotated[
    Literal[TorchMetrics, "PipelineExecuteUtilization"], BeforeValidator(refuse_blog_metrics)
]


def _task_time(level: Any) -> Any:
    return "l1" if level is True or level == "on" else level


class MsprofOptions(Model):
    task_time: Annotated[Literal["l0", "l1", "l2"], BeforeValidator(_task_time)] = "l1"
    """l0 records only times, at the least cost; l1 adds types, shapes and counters; l2 adds attributes."""
    aic_metrics: MetricGroup | None = None
    """The group of AI Core counters. By default PipeUtilization, and none at l0."""
    aicpu: bool = False
    """Record the details of AI CPU operators."""
    hccl: bool = False
    """Record communication. Recent releases do so at l1 anyway."""
    runtime_api: bool = False
    """Record calls of the runtime API."""
    dvpp: bool = False
    """Record the media processing units."""
    msproftx: bool = False
    """Record the program's own MSTX ranges."""

    misspellings: ClassVar[dict[str, str]] = {
        "ai_core_metrics": "aic_metrics",
        "ai-core-metrics": "aic_metrics",
        "communication": "hccl",
        "dvpp_profiling": "dvpp",
        "dvpp-profiling": "dvpp",
        "mstx": "msproftx",
    }


class TorchOptions(Model):
    shapes: bool = True
    """Record the shapes of each operator's inputs."""
    memory: bool = False
    """Record allocations."""
    stacks: bool = False
    """Record Python stacks and modules. This slows the program a lot."""


class ProfileConfig(JobConfig):
    flow: Literal["profile"] = "profile"
    """The kind of job."""
    command: CommandLine
    """The program and its arguments. {output}, {device} and {python} are filled in."""
    cwd: InputPath | None = None
    """Where it starts. By default, beside this file."""
    env: Environment = Field(default_factory=dict)
    """Environment variables for the program."""
    device: DeviceName = "auto"
    """auto, cpu, cuda:N or npu:N. An NPU is profiled with msprof, any other with torch.profiler."""
    ranks: int = Field(1, ge=1, le=64)
    """How many accelerators the program uses, from `device` on. They are locked, and it sees no other."""
    msprof: MsprofOptions = Field(default_factory=MsprofOptions)
    """What msprof records."""
    torch: TorchOptions = Field(default_factory=TorchOptions)
    """What torch.profiler records."""
    timeout_s: float = Field(3600, gt=0)
    """The longest that the program may run, and then the longest that the export may take."""
    device_options: DeviceOptions = Field(default_factory=DeviceOptions)
    """How the device is set up and watched."""

    @model_validator(mode="before")
    @classmethod
    def _start_beside_the_file(cls, data: Any, info: ValidationInfo) -> Any:
        return {"cwd": config_folder(info), **data} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _check_program(self, info: ValidationInfo) -> "ProfileConfig":
        if checks_files(info):
            check_startable(self.command, self.cwd, self.env)
        return self
