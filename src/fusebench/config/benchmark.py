"""The config of a benchmark: a workload, its variants, and how they are compared."""

from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fusebench.config.base import DeviceName, JobConfig, OutputPath, Program, checks_files, problem
from fusebench.config.bisect_settings import BisectSettings
from fusebench.config.command import check_startable
from fusebench.config.device import DeviceOptions, Profiling
from fusebench.config.gate import Accuracy
from fusebench.config.launcher import COMMAND, launcher_of
from fusebench.config.measure import Limits, Measure
from fusebench.config.signatures import check_call
from fusebench.config.source import Source
from fusebench.config.tune_settings import TuneSettings
from fusebench.config.variant import Variant
from fusebench.config.workload import (
    WorkloadConfig,
    checked_params,
    complete_params,
    merged,
    with_command_in_params,
)
from fusebench.files import safe_name

BASELINE = "baseline"
UNCHANGED = Variant(name=BASELINE)


class BenchmarkConfig(JobConfig):
    flow: Literal["benchmark"] = "benchmark"
    """The kind of job."""
    device: DeviceName = "auto"
    """auto, cpu, cuda:N or npu:N."""
    workload: WorkloadConfig
    """What is run."""
    variants: list[Variant] = Field(min_length=1)
    """Each is compared with the unchanged workload."""
    source: Source | None = None
    """The repository that the workload's code comes from."""
    python: Program | None = None
    """The interpreter of the workers, if not fusebench's own. It needs only the model's packages."""
    measure: Measure = Field(default_factory=Measure)
    """How long and under what conditions steps are timed."""
    accuracy: Accuracy = Field(default_factory=Accuracy)
    """When an output counts as wrong."""
    profile: Profiling = Field(default_factory=Profiling)
    """What the profiler records."""
    limits: Limits = Field(default_factory=Limits)
    """When a worker counts as hung."""
    device_options: DeviceOptions = Field(default_factory=DeviceOptions)
    """How the device is set up and watched."""
    tune: TuneSettings | None = None
    """For `fusebench tune`. A benchmark ignores it."""
    bisect: BisectSettings | None = None
    """For `fusebench bisect`. A benchmark ignores it."""
    # It need not exist: a resumed cell may go to a worker other than the one that has its folder.
    earlier_run: OutputPath | None = None
    """The folder of the run that this one repeats. `fusebench rerun` sets it."""
    resume: bool = False
    """Keep the stages that `earlier_run` finished, if the machine and the software are the same."""

    def _refuse_memory_as_the_question(self) -> None:
        if (metric := self.measure.metric) and metric.endswith("_bytes"):
            raise problem(f"{self.flow} is about time, so {metric} cannot decide.", "measure", "metric")

    @model_validator(mode="before")
    @classmethod
    def _take_the_workloads_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(workload := data.get("workload"), dict):
            return data
        kind = workload.get("kind")
        # A step that is a whole generation holds many calls of the model already.
        defaults = {
            "measure": dict(launcher_of(kind).measure_defaults),
            "profile": {"steps": 1, "warmup_steps": 1} if kind in ("generate", "pipeline") else {},
        }
        return data | {
            key: values | own
            for key, values in defaults.items()
            if values and isinstance(own := data.get(key) or {}, dict)
        }

    @field_validator("variants", mode="before")
    @classmethod
    def _check_params(cls, variants: Any, info: ValidationInfo) -> Any:
        workload = info.data.get("workload")
        if not isinstance(variants, list):
            return variants
        if workload is None:
            # It has a fault of its own, and may be a command.
            return [with_command_in_params(one) for one in variants]
        checked = []
        for at, variant in enumerate(variants):
            if isinstance(variant, Variant):
                variant = variant.model_dump(mode="json")
            if workload.launcher is COMMAND:
                variant = with_command_in_params(variant)
            if isinstance(variant, dict) and isinstance(variant.get("params"), dict) and variant["params"]:
                params = checked_params(
                    workload.params_kind, variant["params"], info, at, over=workload.params
                )
                variant = variant | {"params": params}
            checked.append(variant)
        return checked

    @model_validator(mode="after")
    def _check_variants(self, info: ValidationInfo) -> "BenchmarkConfig":
        checked_params(self.workload.params_kind, self.workload.params, info, "workload")
        if self.resume and not self.earlier_run:
            raise problem("there is no 'earlier_run' to resume.", "resume")
        self.accuracy.check_kind(self.workload.kind)
        taken = {BASELINE}
        for at, variant in enumerate(self.variants):
            folder = safe_name(variant.name).lower()
            if folder in taken:
                raise problem(f"the name '{variant.name}' is taken. Choose another.", "variants", at, "name")
            taken.add(folder)
            criteria = self.accuracy.of_variant(variant.accuracy)
            criteria.check_kind(
                self.workload.kind, *(() if isinstance(variant.accuracy, str) else ("variants", at))
            )
            self._check_tokens(variant, at)
            if (
                criteria.closeness is False
                and not criteria.has_figures(self.workload.kind)
                and variant.accuracy != "skip"
            ):
                raise problem(
                    "closeness is false and there is no 'quality', so nothing would be checked.",
                    "variants",
                    at,
                    "accuracy",
                )
            if variant.ref and not self.source:
                raise problem("there is no 'source' to take this ref from.", "variants", at, "ref")
            if variant.patches and not self.source:
                raise problem("there is no 'source' to patch. Set source.url.", "variants", at, "patches")
            if variant.factory and not self.workload.factory:
                raise problem(
                    "the workload has no factory to replace, as kind python has.", "variants", at, "factory"
                )
            factory = variant.factory or self.workload.factory
            if factory and checks_files(info):
                own = (
                    merged(self.workload.params, variant.params)
                    if self.workload.params_kind == "python"
                    else {}
                )
                check_call(factory, 1, own, "variants", at)
            if variant.optimizations and not self.workload.launcher.holds_model:
                raise problem(
                    "a command has no model to change. Use params.", "variants", at, "optimizations"
                )
        if self.workload.launcher is COMMAND and not self.source and checks_files(info):
            self._check_commands()
        return self

    def _check_tokens(self, variant: Variant, at: int) -> None:
        if self.workload.kind != "generate":
            return
        before, after = (
            complete_params("generate", merged(self.workload.params, one)) for one in ({}, variant.params)
        )
        for key in ("prompts", "new_tokens", "prompt_tokens", "chat"):
            if before[key] != after[key]:
                message = "both sides must generate the same tokens. To try other values, use 'sweep'."
                raise problem(message, "variants", at, "params", key)

    def _check_commands(self) -> None:
        sides: list[tuple[WorkloadConfig | Variant, tuple[str | int, ...]]] = [(self.workload, ("workload",))]
        sides += [(variant, ("variants", at)) for at, variant in enumerate(self.variants)]
        for side, place in sides:
            params = merged(self.workload.params, side.params)
            folder = params.get("cwd") or params.get("config_dir")
            check_startable(params["command"], folder, self.workload.env | side.env, *place, "params")
