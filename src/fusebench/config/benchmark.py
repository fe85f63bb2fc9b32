"""The config of a benchmark: a workload, its variants, and how they are compared."""

from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fusebench.config.base import DeviceName, JobConfig, OutputPath, Program, checks_files, problem
from fusebench.config.bisect_settings import BisectSettings
from fusebench.config.device import DeviceOptions, Profiling
from fusebench.config.gate import Accuracy
from fusebench.config.kind import kind_of
from fusebench.config.measure import Limits, Measure
from fusebench.config.signatures import check_call
from fusebench.config.source import Source
from fusebench.config.tune_settings import TuneSettings
from fusebench.config.variant import Variant
from fusebench.config.workload import DEFAULT_KIND, WorkloadConfig, checked_params, merged, with_inline_params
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
        return data | {
            key: {**values, **own}
            for key, values in kind_of(workload.get("kind", DEFAULT_KIND)).defaults.items()
            if isinstance(own := data.get(key) or {}, dict)
        }

    @field_validator("variants", mode="before")
    @classmethod
    def _check_params(cls, variants: Any, info: ValidationInfo) -> Any:
        workload = info.data.get("workload")
        if not isinstance(variants, list):
            return variants
        if workload is None:
            # It has a fault of its own, and may be a command.
            return list(map(with_inline_params, variants))
        checked = []
        for at, variant in enumerate(variants):
            if isinstance(variant, Variant):
                variant = variant.model_dump(mode="json")
            variant = with_inline_params(variant, workload.definition)
            if isinstance(variant, dict) and isinstance(variant.get("params"), dict) and variant["params"]:
                params = checked_params(
                    workload.definition, variant["params"], info, at, over=workload.params
                )
                variant = variant | {"params": params}
            checked.append(variant)
        return checked

    @model_validator(mode="after")
    def _check_variants(self, info: ValidationInfo) -> "BenchmarkConfig":
        checked_params(self.workload.definition, self.workload.params, info, "workload")
        if self.resume and not self.earlier_run:
            raise problem("there is no 'earlier_run' to resume.", "resume")
        workload, kind = self.workload, self.workload.definition
        self.accuracy.check_kind(kind)
        taken = {BASELINE}
        for at, variant in enumerate(self.variants):
            folder = safe_name(variant.name).lower()
            if folder in taken:
                raise problem(f"the name '{variant.name}' is taken. Choose another.", "variants", at, "name")
            taken.add(folder)
            self._check_variant(variant, info, "variants", at)
        if not self.source and checks_files(info):
            kind.check_startable(workload.params, workload.env, "workload", "params")
            for at, variant in enumerate(self.variants):
                params = merged(workload.params, variant.params)
                kind.check_startable(params, workload.env | variant.env, "variants", at, "params")
        return self

    def _check_variant(self, variant: Variant, info: ValidationInfo, *place: str | int) -> None:
        workload, kind = self.workload, self.workload.definition
        criteria = self.accuracy.of_variant(variant.accuracy)
        criteria.check_kind(kind, *(() if isinstance(variant.accuracy, str) else place))
        kind.check_variant(workload.params, merged(workload.params, variant.params), *place, "params")
        if criteria.closeness is False and not criteria.has_figures(kind) and variant.accuracy != "skip":
            message = "closeness is false and there is no 'quality', so nothing would be checked."
            raise problem(message, *place, "accuracy")
        if variant.ref and not self.source:
            raise problem("there is no 'source' to take this ref from.", *place, "ref")
        if variant.patches and not self.source:
            raise problem("there is no 'source' to patch. Set source.url.", *place, "patches")
        if variant.factory and not workload.factory:
            raise problem("the workload has no factory to replace, as kind python has.", *place, "factory")
        if (factory := variant.factory or workload.factory) and checks_files(info):
            check_call(factory, 1, workload.factory_arguments(variant.params), *place)
        if variant.optimizations and not kind.has_model:
            raise problem(f"a {workload.kind} has no model to change. Use params.", *place, "optimizations")
