"""The config of a benchmark: a workload, its variants, and how they are compared."""

from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fusebench.config.base import DeviceName, JobConfig, Model, Program, checks_files, problem
from fusebench.config.device import DeviceOptions, Profiling
from fusebench.config.measure import Limits, Measure
from fusebench.config.signatures import check_call
from fusebench.config.source import Source
from fusebench.config.variant import Variant
from fusebench.config.workload import Workload, checked_params, merged
from fusebench.files import safe_name

BASELINE = "baseline"


class Accuracy(Model):
    max_relative_l2: float | None = Field(None, ge=0)
    """The largest relative L2 error of any output. By default it follows the lower precision."""
    min_cosine: float | None = Field(None, ge=-1, le=1)
    """A further gate: the least cosine similarity of any output."""
    max_abs_error: float | None = Field(None, ge=0)
    """A further gate: the largest absolute error of any element."""
    final_output: bool = True
    """Also run the whole job on each side, such as all denoising steps, and report its difference."""


class BenchmarkConfig(JobConfig):
    flow: Literal["benchmark"] = "benchmark"
    """The kind of job."""
    device: DeviceName = "auto"
    """auto, cpu, cuda:N or npu:N."""
    workload: Workload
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

    @field_validator("variants", mode="before")
    @classmethod
    def _check_params(cls, variants: Any, info: ValidationInfo) -> Any:
        workload = info.data.get("workload")
        if workload is None or not isinstance(variants, list):
            return variants
        checked = []
        for at, variant in enumerate(variants):
            if isinstance(variant, Variant):
                variant = variant.model_dump(mode="json")
            if isinstance(variant, dict) and isinstance(variant.get("params"), dict):
                params = checked_params(workload.kind, variant["params"], info, at, over=workload.params)
                variant = variant | {"params": params}
            checked.append(variant)
        return checked

    @model_validator(mode="after")
    def _check_variants(self, info: ValidationInfo) -> "BenchmarkConfig":
        checked_params(self.workload.kind, self.workload.params, info, "workload")
        taken = {BASELINE}
        for at, variant in enumerate(self.variants):
            folder = safe_name(variant.name).lower()
            if folder in taken:
                raise problem(f"the name '{variant.name}' is taken. Choose another.", "variants", at, "name")
            taken.add(folder)
            if variant.ref and not self.source:
                raise problem("there is no 'source' to take this ref from.", "variants", at, "ref")
            if variant.patches and not self.source:
                raise problem("there is no 'source' to patch. Set source.url.", "variants", at, "patches")
            if variant.factory and self.workload.kind != "python":
                raise problem("only kind python has a factory.", "variants", at, "factory")
            factory = variant.factory or self.workload.factory
            if factory and checks_files(info):
                check_call(factory, 1, merged(self.workload.params, variant.params), "variants", at)
        return self
