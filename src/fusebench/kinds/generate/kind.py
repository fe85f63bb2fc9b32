"""The parameters of a generation, and which of them both sides must share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from fusebench.config.base import ONE_OR_MANY, Model, Text, problem
from fusebench.config.dtype import Dtype
from fusebench.config.kind import Kind

STORY = "The lighthouse keeper climbed the stairs every night, and one evening she saw a ship that"


class GenerateParams(Model):
    revision: Text | None = None
    """A branch, tag or commit of the model."""
    prompts: Annotated[list[Text], ONE_OR_MANY] = Field([STORY], min_length=1)
    """They fill the batch in turn. Those beyond it are checked, but not timed."""
    new_tokens: int = Field(32, ge=2, le=100_000)
    """Tokens to generate after each prompt. An end of text does not stop it."""
    batch: int | None = Field(None, ge=1, le=100_000)
    """Prompts in one generation. By default, as many as there are."""
    prompt_tokens: int | None = Field(None, ge=1, le=10_000_000)
    """Repeat or cut each prompt to this many tokens."""
    chat: bool = False
    """Put each prompt into the model's chat template."""
    use_cache: bool = True
    """Keep the keys and values of earlier tokens."""
    dtype: Dtype = "fp32"
    """The model's precision."""


class Generate(Kind):
    params = GenerateParams
    origins = ("model",)
    # A step holds many calls of the model already.
    defaults: ClassVar = {"profile": {"steps": 1, "warmup_steps": 1}}
    limits = ("max_kl", "min_top1", "max_perplexity_ratio")
    forced_tokens = True
    packages = ("torch", "transformers")
    extra = "hub"
    position = 4

    def check_variant(self, baseline: dict[str, Any], variant: dict[str, Any], *place: str | int) -> None:
        baseline, variant = self.complete(baseline), self.complete(variant)
        for key in ("prompts", "new_tokens", "prompt_tokens", "chat"):
            if baseline[key] != variant[key]:
                message = "both sides must generate the same tokens. To try other values, use 'sweep'."
                raise problem(message, *place, key)

    def batch(self, params: Mapping[str, Any]) -> int:
        return params["batch"] or len(params["prompts"])


KIND = Generate()
