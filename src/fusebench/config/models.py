"""The parameters of the built-in models."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fusebench.config.base import Model, Params, Text
from fusebench.config.dtype import Dtype

_STORY = "The lighthouse keeper climbed the stairs every night, and one evening she saw a ship that"


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str) else value


class SanaVideoParams(Model):
    depth: int = Field(2, ge=1)
    """Transformer blocks. The released model has 20."""
    heads: int = Field(2, ge=1)
    """Attention heads. The released model has 20."""
    head_dim: int = Field(112, ge=8, multiple_of=2)
    """The width of a head."""
    frames: int = Field(3, ge=1)
    """Frames of the latent. The released size is 21."""
    height: int = Field(16, ge=2, multiple_of=2)
    """The latent's height. The released size is 60."""
    width: int = Field(16, ge=2, multiple_of=2)
    """The latent's width. The released size is 104."""
    text_tokens: int = Field(32, ge=2)
    """The prompt's length. The released size is 300."""
    text_dim: int = Field(256, ge=1)
    """The width of the prompt's embedding. The released size is 2304."""
    steps: int = Field(20, ge=2)
    """Denoising steps of one sample."""
    cfg_scale: float = Field(6, ge=0)
    """The strength of guidance."""
    flow_shift: float = Field(8, gt=0)
    """The shift of the flow-matching schedule."""
    dtype: Dtype = "fp32"
    """The model's precision."""
    decomposed_norm: bool = False
    """On an NPU, switch off diffusers' own fused RMSNorm, so that there is something to fuse."""
    seed: int = Field(0, ge=0)
    """Draws every parameter, the prompt and the noise."""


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


class GenerateParams(Model):
    revision: Text | None = None
    """A branch, tag or commit of the model."""
    prompts: Annotated[list[Text], BeforeValidator(_one_or_many)] = Field([_STORY], min_length=1)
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


class TrainParams(Model):
    revision: Text | None = None
    """A branch, tag or commit of the model."""
    text: Text = _STORY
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


class PipelineParams(Model):
    revision: Text | None = None
    """A branch, tag or commit of the pipeline."""
    prompt: Text = "A red fox crossing a frozen lake at dawn."
    """For a pipeline that takes one."""
    steps: int = Field(20, ge=1)
    """Denoising steps."""
    batch: int = Field(1, ge=1, le=100_000)
    """Images or videos in one call."""
    height: int | None = Field(None, ge=1)
    """In pixels. By default, the pipeline's own."""
    width: int | None = Field(None, ge=1)
    """In pixels. By default, the pipeline's own."""
    arguments: Params = Field(default_factory=dict)
    """Further arguments of the pipeline's call, such as guidance_scale."""
    component: Text | None = None
    """What optimisations change, such as vae.decoder. By default, the unet or the transformer."""
    dtype: Dtype = "fp32"
    """The precision of every component."""
    seed: int = Field(0, ge=0)
    """Draws the noise."""
