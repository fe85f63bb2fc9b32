"""The settings of the `compare` job."""

from typing import Literal

from pydantic import Field

from fusebench.config.analyze import Numbers
from fusebench.config.base import InputPath, JobConfig, Text


class CompareConfig(JobConfig):
    flow: Literal["compare"] = "compare"
    """The kind of job."""
    baseline: InputPath
    """The profile from before the change: its file, or any folder above it."""
    variant: InputPath
    """The profile from after the change."""
    baseline_capture: Text | None = None
    """Which of the baseline's captures: its number in their list, or a part of its name."""
    variant_capture: Text | None = None
    """Which of the variant's captures."""
    baseline_steps: Numbers = Field(default_factory=list)
    """The baseline's steps to compare. By default all."""
    variant_steps: Numbers = Field(default_factory=list)
    """The variant's steps to compare. By default all."""
    ranks: Numbers = Field(default_factory=list)
    """The ranks to compare. By default all that both sides have."""
