"""What `tune` may try, and for how long."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fusebench.config.base import DeviceName, Model, Params, Text, problem
from fusebench.config.space import Space
from fusebench.errors import suggest
from fusebench.worker.optimizations.traits import catalogue


def _in_catalogue(name: str) -> str:
    if name not in catalogue():
        raise problem(f"'{name}' is not an optimisation. {suggest(name, catalogue())}")
    return name


_Entry = Annotated[Text, AfterValidator(_in_catalogue)]


class TuneSettings(Model):
    budget_s: float = Field(600, gt=0)
    """Wall time for the whole search, loading and compiling included. The whole run aims at twice this."""
    allow: Literal["same_precision", "lower_precision", "lossy"] = "lower_precision"
    """lower_precision adds fp16 and bf16. lossy adds int8 and step caches, and needs a limit on quality."""
    only: list[_Entry] | None = None
    """Try only these optimisations, beside the config's own variants. By default, all."""
    skip: list[_Entry] = Field(default_factory=list)
    """Never try these optimisations."""
    space: Space | None = None
    """More to search: values for the workload's `params`, `args` and `env`."""
    threads: list[Annotated[int, Field(ge=1)]] = Field(default_factory=list)
    """On a CPU, also try these numbers of threads."""
    devices: list[DeviceName] = Field(default_factory=list)
    """Further devices of the same model, so that trials run side by side."""
    pool: Literal["cpu", "cuda", "npu"] | None = None
    """Also send trials to the workers of this pool. Their devices should be of the same model."""
    workers: int = Field(1, ge=1, le=64)
    """With `pool`: how many trials are sent at a time."""
    confirm: bool = True
    """false ends the run after the search, with no confirmed gain and no recipe."""
    confirm_params: Params = Field(default_factory=dict)
    """Merged over the workload's parameters for the confirmation alone, such as another prompt."""
