"""The parameters of a diffusers pipeline's call."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from fusebench.config.base import Model, Params, Text
from fusebench.config.dtype import Dtype
from fusebench.config.kind import Kind

# A solver of the second order, which needs fewer steps than DDIM or Euler's method.
_QUICK_SCHEDULER = "DPMSolverMultistepScheduler"


class PipelineParams(Model):
    revision: Text | None = None
    """A branch, tag or commit of the pipeline."""
    prompt: Text = "A red fox crossing a frozen lake at dawn."
    """For a pipeline that takes one."""
    steps: int = Field(20, ge=1)
    """Denoising steps."""
    scheduler: Text | None = None
    """A class of diffusers to use in place of the pipeline's own, such as DDIMScheduler."""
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
    further_seeds: int = Field(1, ge=1, le=100)
    """How many more calls are checked, with other noise. A search sees half of them."""


class Pipeline(Kind):
    params = PipelineParams
    origins = ("model", "factory")
    # A step holds many calls of the model already.
    defaults: ClassVar = {"profile": {"steps": 1, "warmup_steps": 1}}
    limits = ("min_psnr_db", "min_ssim")
    packages = ("torch", "diffusers", "transformers")
    extra = "hub"
    position = 6

    def batch(self, params: Mapping[str, Any]) -> int:
        return int(params["batch"])

    def with_fewer_steps(self, params: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [{}] if params["scheduler"] == _QUICK_SCHEDULER else [{}, {"scheduler": _QUICK_SCHEDULER}]


KIND = Pipeline()
