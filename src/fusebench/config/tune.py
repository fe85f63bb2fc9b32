"""The config of a search for optimisations: any benchmark's, with or without variants."""

from typing import Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fusebench.config.base import checks_files, problem
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.signatures import check_call
from fusebench.config.tune_settings import TuneSettings
from fusebench.config.variant import Variant
from fusebench.config.workload import checked_params


class TuneConfig(BenchmarkConfig):
    flow: Literal["tune"] = "tune"  # type: ignore[assignment]
    """The kind of job."""
    variants: list[Variant] = Field(default_factory=list)
    """Candidates of your own, which are tried beside the catalogue's."""
    tune: TuneSettings = Field(default_factory=TuneSettings)
    """What may be tried, and for how long."""

    @field_validator("tune")
    @classmethod
    def _check_confirm_params(cls, tune: TuneSettings, info: ValidationInfo) -> TuneSettings:
        if not (tune.confirm_params and (workload := info.data.get("workload"))):
            return tune
        params = checked_params(
            workload.definition, tune.confirm_params, info, "confirm_params", over=workload.params
        )
        return tune.model_copy(update={"confirm_params": params})

    @model_validator(mode="after")
    def _check_tune(self, info: ValidationInfo) -> "TuneConfig":
        workload, other = self.workload, self.tune.confirm_params
        self._refuse_memory_as_the_question()
        if self.tune.devices and (workload.ranks or 1) > 1:
            raise problem("a side with several ranks takes the devices after its own.", "tune", "devices")
        if self.tune.allow == "lossy" and not self.accuracy.has_limits:
            raise problem(
                "lossy changes are judged by 'accuracy.quality' or a limit such as max_kl. None is set.",
                "tune",
                "allow",
            )
        if self.accuracy.closeness is False and not self.accuracy.has_figures(workload.definition):
            raise problem("closeness is false and there is no 'quality', so nothing could pass.", "accuracy")
        if other and workload.factory and checks_files(info):
            check_call(workload.factory, 1, workload.factory_arguments(other), "tune", "confirm_params")
        return self
