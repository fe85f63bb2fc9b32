"""The config of a bisection: any benchmark's, with or without variants."""

from typing import Literal

from pydantic import Field, model_validator

from fusebench.config.base import problem
from fusebench.config.benchmark import UNCHANGED, BenchmarkConfig
from fusebench.config.bisect_settings import BisectSettings
from fusebench.config.source import Source
from fusebench.config.variant import Variant
from fusebench.errors import suggest


class BisectConfig(BenchmarkConfig):
    flow: Literal["bisect"] = "bisect"  # type: ignore[assignment]
    """The kind of job."""
    variants: list[Variant] = Field(default_factory=list)
    """Only the one that `bisect.variant` names is used."""
    source: Source
    """The repository whose commits are searched."""
    bisect: BisectSettings = Field(default_factory=BisectSettings)
    """What is looked for, between which commits, and for how long."""

    @property
    def subject(self) -> Variant:
        """Return the variant that is run at each commit."""
        return next((variant for variant in self.variants if variant.name == self.bisect.variant), UNCHANGED)

    @model_validator(mode="after")
    def _check_bisect(self) -> "BisectConfig":
        self._refuse_memory_as_the_question()
        for end in ("good", "bad"):
            if getattr(self.bisect, end) is None:
                raise problem(f"this key is required, or --{end} with `fusebench bisect`.", "bisect", end)
        names = [UNCHANGED.name, *(variant.name for variant in self.variants)]
        if (name := self.bisect.variant) is not None and name not in names:
            raise problem(f"there is no variant '{name}'. {suggest(name, names)}", "bisect", "variant")
        return self
