"""The config of the kernel flow: a custom kernel under `msprof op`, or what an earlier run of it left."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from fusebench.config.base import DeviceName, Environment, InputPath, JobConfig, Text, checks_files, problem
from fusebench.config.command import CommandLine, check_startable, config_folder
from fusebench.config.device import DeviceOptions, refuse_blog_metrics

KernelMetric = Annotated[
    Literal[
        "Default",
        "PipeUtilization",
        "ArithmeticUtilization",
        "Memory",
        "MemoryL0",
        "MemoryUB",
        "L2Cache",
        "ResourceConflictRatio",
        "Roofline",
        "Occupancy",
        "Source",
        "MemoryDetail",
        "TimelineDetail",
        "PMSampling",
    ],
    BeforeValidator(refuse_blog_metrics),
]
_SIMULATED = ("PipeUtilization", "ResourceConflictRatio", "PMSampling")


def _listed(value: Any) -> Any:
    """Read one item, or several as msprof takes them: `Add|Sub`, `Memory,L2Cache`."""
    items = value if isinstance(value, list | tuple) else [value]
    parts = [re.split(r"\s*[,|]\s*", item.strip()) if isinstance(item, str) else [item] for item in items]
    return [part for split in parts for part in split]


class KernelConfig(JobConfig):
    flow: Literal["kernel"] = "kernel"
    """The kind of job."""
    command: CommandLine | None = None
    """The program that launches the kernel, and its arguments. {python} and {output} are filled in."""
    cwd: InputPath | None = None
    """Where it starts. By default, beside this file."""
    env: Environment = Field(default_factory=dict)
    """Environment variables for the program."""
    device: DeviceName = "npu:0"
    """The NPU to run on. The simulator needs none."""
    simulator: Text | None = None
    """Run under the simulator of this chip, such as Ascend910B2."""
    kernel_name: Annotated[list[Text], BeforeValidator(_listed)] = Field(default_factory=list)
    """Profile the kernels whose names start with any of these; * matches anything. By default, any."""
    launch_count: int = Field(1, ge=1, le=5000)
    """How many launches are profiled."""
    warm_up: int | None = Field(None, ge=0, le=500)
    """On a device, replays before the measured one. By default, 5."""
    aic_metrics: Annotated[list[KernelMetric], BeforeValidator(_listed)] = Field(default_factory=list)
    """The groups of counters. By default, all seven that have a CSV file."""
    core_id: Annotated[list[Annotated[int, Field(ge=0, le=49)]], BeforeValidator(_listed)] = Field(
        default_factory=list
    )
    """Under the simulator, the cores to report. By default, all."""
    timeout_s: float = Field(3600, gt=0)
    """The longest that the program and the profiler may take together."""
    profile: InputPath | None = None
    """In place of `command`: an OPPROF folder to read."""
    baseline: InputPath | None = None
    """An OPPROF folder, or an earlier run's, to compare with."""
    log: InputPath | None = None
    """In place of `command`: a program's output, to pull kernel prints and tensors from."""
    device_options: DeviceOptions = Field(default_factory=DeviceOptions)
    """How the device and CANN are set up."""

    misspellings: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("soc_version", "soc-version", "soc", "chip"), "simulator"),
        **dict.fromkeys(("ai_core_metrics", "ai-core-metrics", "metrics"), "aic_metrics"),
        "application": "command",
    }

    @model_validator(mode="before")
    @classmethod
    def _start_beside_the_file(cls, data: Any, info: ValidationInfo) -> Any:
        launches = isinstance(data, dict) and data.get("command")
        return {"cwd": config_folder(info), **data} if launches else data

    @field_validator("kernel_name")
    @classmethod
    def _check_names(cls, names: list[str]) -> list[str]:
        for name in names:
            if not re.fullmatch(r"[A-Za-z0-9_*]+", name):
                raise problem(f"msprof op refuses '{name}'. Use letters, digits, _ and *.")
        if len("|".join(names)) >= 1024:
            raise problem("msprof op takes fewer than 1,024 characters of names.")
        return names

    @field_validator("simulator")
    @classmethod
    def _check_chip(cls, chip: str | None) -> str | None:
        if chip is not None and not re.fullmatch(r"\w*\d\w*", chip, re.ASCII):
            raise problem(f"'{chip}' is not a chip. Name the one to simulate, such as Ascend910B2.")
        return chip

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> "KernelConfig":
        if bool(self.command) == bool(self.profile or self.log):
            raise problem("give either a 'command' to run, or a 'profile' or 'log' to read.")
        if self.baseline and not (self.command or self.profile):
            raise problem("there is no 'command' or 'profile' to compare it with.", "baseline")
        if not self.simulator and self.device != "auto" and not self.device.startswith("npu"):
            raise problem("msprof op needs an NPU. Without one, set 'simulator' to a chip.", "device")
        for metric in self.aic_metrics:
            if self.simulator and metric not in _SIMULATED:
                raise problem(f"the simulator has only {', '.join(_SIMULATED)}.", "aic_metrics")
            if not self.simulator and metric == "PMSampling":
                raise problem("only the simulator has PMSampling.", "aic_metrics")
        if self.simulator and self.warm_up is not None:
            raise problem("the simulator needs no warm-up, and refuses one.", "warm_up")
        if self.core_id and not (self.simulator or "TimelineDetail" in self.aic_metrics):
            raise problem("this needs 'simulator', or TimelineDetail among the metrics.", "core_id")
        if self.command and checks_files(info):
            check_startable(self.command, self.cwd, self.env)
        return self
