"""The parameters of a training step, on a pretrained model or from the user's factory."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from fusebench.config.base import Model, Text
from fusebench.config.dtype import Dtype
from fusebench.config.kind import Kind
from fusebench.kinds.generate.kind import STORY


class TrainParams(Model):
    revision: Text | None = None
    """A branch, tag or commit of the model."""
    text: Text = STORY
    """The batches of a text model are cut from it."""
    batch: int = Field(4, ge=1, le=100_000)
    """Samples in one step of one rank."""
    tokens: int = Field(64, ge=2)
    """Tokens of each sample."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """It has torch's default settings."""
    learning_rate: float = Field(5e-5, gt=0)
    """The optimiser's learning rate."""
    dropout: bool = True
    """false turns it off, so that a variant which draws other random numbers can still be checked."""
    dtype: Dtype = "fp32"
    """The precision of the weights."""
    seed: int = Field(0, ge=0)
    """Draws the batches."""


class _OwnTraining(Kind):
    origins = ("model", "factory")
    # Enough to draw a curve of the loss.
    least_calls = 6
    batch_changes_data = True


class Train(Kind):
    params = TrainParams
    origins = _OwnTraining.origins
    least_calls = _OwnTraining.least_calls
    packages = ("torch", "transformers")
    extra = "hub"
    position = 5

    def with_factory(self) -> Kind:
        return _OwnTraining()

    def batch(self, params: Mapping[str, Any]) -> int:
        return int(params["batch"])


KIND = Train()
