"""The parameters of the built-in Sana-Video transformer."""

from pydantic import Field

from fusebench.config.base import Model
from fusebench.config.dtype import Dtype
from fusebench.config.kind import Kind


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


class SanaVideo(Kind):
    params = SanaVideoParams
    packages = ("torch", "diffusers")
    position = 1


KIND = SanaVideo()
