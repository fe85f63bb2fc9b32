"""The values that a search may give to a workload's parameters, flags and variables."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from fusebench.config.base import Model, Params, Text, problem
from fusebench.config.command import Arguments

_MOST_VALUES = 100


def _lists(axes: dict[str, Any]) -> dict[str, Any]:
    for key, values in axes.items():
        if not (isinstance(values, list) and 0 < len(values) <= _MOST_VALUES):
            raise problem(f"give a list of 1 to {_MOST_VALUES} values, such as [8, 32].", key)
    return axes


_Axes = Annotated[Params, AfterValidator(_lists)]


class Space(Model):
    params: _Axes = Field(default_factory=dict)
    """Parameters of the workload, each with its values, such as `batch: [8, 32]`."""
    args: _Axes | list[Arguments] = Field(default_factory=dict)
    """Flags to add, each with its values; true adds the bare flag. Or a list of whole alternatives."""
    env: Annotated[dict[str, list[Text]], AfterValidator(_lists)] = Field(default_factory=dict)
    """Environment variables, each with its values."""

    @field_validator("args", mode="before")
    @classmethod
    def _check_flags(cls, args: Any) -> Any:
        for flag in _lists(args) if isinstance(args, dict) else ():
            if not str(flag).startswith("-") or len(str(flag).split()) > 1:
                raise problem("give one flag with its dashes, such as --max-num-seqs.", flag)
        return args

    def alternatives(self) -> dict[str, list[list[str]]]:
        """Return for each flag the arguments that its values add. False and null add none."""
        if isinstance(self.args, list):
            return {"args": list(filter(None, self.args))}
        return {
            flag: [_arguments(flag, value) for value in values if value is not None and value is not False]
            for flag, values in self.args.items()
        }


def _arguments(flag: str, value: Any) -> list[str]:
    if value is True:
        return [flag]
    values = value if isinstance(value, list) else [value]
    return [flag, *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
