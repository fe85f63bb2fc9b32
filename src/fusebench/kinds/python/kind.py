"""A user's factory, whose keyword arguments are the parameters."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from fusebench.config.base import ONE_OR_MANY, Model, Params, Text, problem
from fusebench.config.dtype import Dtype
from fusebench.config.kind import Kind




class Python(Kind):
    origins = ("factory",)
    # Enough to show state.
    least_calls = 2
    items_advice = "set step.items_per_step"
    position = 7


KIND = Python()
