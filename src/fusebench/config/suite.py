"""The config of a suite: a matrix of benchmarks."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from fusebench.config.base import InputPath, JobConfig, Model, Name, Params, Text, existing_path, problem
from fusebench.config.dtype import Dtype
from fusebench.config.presets import presets
from fusebench.config.schedule import Changes
from fusebench.config.sweep import Sweep
from fusebench.config.variant import Variant
from fusebench.config.workload import with_inline_params
from fusebench.errors import suggest

DeviceKind = Literal["cpu", "cuda", "npu"]


def _preset_or_file(model: str, info: ValidationInfo) -> str:
    if model in presets():
        return model
    if "/" not in model and "." not in model:
        raise problem(f"'{model}' is neither a preset nor a YAML file. {suggest(model, presets())}")
    return existing_path(model, info)


ModelReference = Annotated[Text, AfterValidator(_preset_or_file)]


class Size(Model):
    name: Name
    """Names the size in the summary."""
    params: Params = Field(default_factory=dict)
    """Merged over the workload's parameters."""
    models: list[ModelReference] = Field(default_factory=list)
    """The models that it applies to. By default, all."""


class SuiteConfig(JobConfig):
    flow: Literal["suite"] = "suite"
    """The kind of job."""
    models: list[ModelReference] = Field(default_factory=list)
    """Benchmarks: names of presets, or config files."""
    benchmark: Params = Field(default_factory=dict)
    """One more benchmark, written out. A benchmark's config with a `sweep` becomes a suite by this key."""
    sweep: Sweep = Field(default_factory=dict)
    dtypes: list[Dtype] = Field(default_factory=list)
    """Values of each workload's `dtype` parameter. By default, its own."""
    sizes: list[Size] = Field(default_factory=list)
    """Named sets of workload parameters. A model that none applies to runs at its own size."""
    variants: list[Variant] = Field(default_factory=list)
    """Replace each model's own variants."""
    changes: Changes = Field(default_factory=dict)
    """Settings for every cell, such as `measure.budget_s: 30`."""
    pool: DeviceKind | None = None
    """Send cells to workers: those whose device is auto go to this kind. By default, all run here."""
    wait_s: float = Field(6 * 3600, gt=0)
    """With `pool`: the longest that cells may queue while none of them is running."""
    earlier_run: InputPath | None = None
    """The folder of a suite run whose stored models and commits are used. `fusebench rerun` sets it."""
    resume: bool = False
    """Keep the finished cells of `earlier_run`."""

    @model_validator(mode="before")
    @classmethod
    def _need_no_files_to_repeat(cls, data: Any, info: ValidationInfo) -> Any:
        # The earlier run holds its models and patches, and each cell's files are checked by themselves.
        if isinstance(data, dict) and data.get("earlier_run") and info.context:
            info.context["check_files"] = False
        return data

    @field_validator("variants", mode="before")
    @classmethod
    def _as_in_a_benchmark(cls, variants: Any) -> Any:
        return list(map(with_inline_params, variants)) if isinstance(variants, list) else variants

    @model_validator(mode="after")
    def _check_axes(self) -> "SuiteConfig":
        if not (self.models or self.benchmark):
            raise problem("name at least one benchmark.", "models")
        if self.resume and not self.earlier_run:
            raise problem("there is no 'earlier_run' to resume.", "resume")
        for at, size in enumerate(self.sizes):
            for model in size.models:
                if model not in self.models:
                    raise problem(f"'{model}' is not one of the suite's models.", "sizes", at, "models")
        return self
