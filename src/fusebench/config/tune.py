"""The config of a search for optimisations: any benchmark's, with or without variants."""

from itertools import chain
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fusebench.config.base import checks_files, problem
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.signatures import check_call
from fusebench.config.tune_settings import TuneSettings
from fusebench.config.validation import validate_within
from fusebench.config.variant import Variant
from fusebench.config.workload import checked_params, merged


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

    @field_validator("tune")
    @classmethod
    def _check_space(cls, tune: TuneSettings, info: ValidationInfo) -> TuneSettings:
        if not (tune.space and (workload := info.data.get("workload"))):
            return tune
        kind = workload.definition

        def checked(key: str, value: Any) -> Any:
            own = checked_params(kind, {key: value}, info, "space", over=workload.params)
            kind.check_variant(workload.params, merged(workload.params, own), "space", "params")
            if workload.factory and checks_files(info):
                check_call(workload.factory, 1, workload.factory_arguments(own), "space")
            return own[key]

        if tune.space.args and not (kind.params and "args" in kind.params.model_fields):
            raise problem(f"kind {workload.kind} has no command line. Use params.", "space", "args")
        for words in chain(*tune.space.alternatives().values()):
            checked("args", [*workload.params.get("args", ()), *words])
        for name, values in tune.space.env.items():
            for value in values:
                validate_within(Variant, {"name": "space", "env": {name: value}}, info, "space")
        params = {key: [checked(key, one) for one in values] for key, values in tune.space.params.items()}
        return tune.model_copy(update={"space": tune.space.model_copy(update={"params": params})})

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
