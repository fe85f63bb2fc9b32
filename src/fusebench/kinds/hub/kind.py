"""The parameters of a pretrained model's forward pass."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from fusebench.config.base import Model, Text
from fusebench.config.dtype import Dtype
from fusebench.config.kind import Kind


class HubParams(Model):
    revision: Text | None = None
    """A branch, tag or commit of the model."""
    text: Text = "Translate to German: The faster kernel must still give the same answer as the slow one."
    """The input of a text model, repeated or cut to `tokens`."""
    batch: int = Field(1, ge=1)
    """Inputs in one call."""
    tokens: int = Field(64, ge=2)
    """Tokens of each input, and of the decoder's input."""
    dtype: Dtype = "fp32"
    """The model's precision."""
    seed: int = Field(0, ge=0)
    """Draws the input of an image model."""


class Hub(Kind):
    params = HubParams
    origins = ("model",)
    packages = ("torch", "transformers")
    extra = "hub"
    position = 3

    def batch(self, params: Mapping[str, Any]) -> int:
        return int(params["batch"])


KIND = Hub()
