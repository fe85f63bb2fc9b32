"""Small diffusion pipelines with random weights."""

import torch
from diffusers import DDIMScheduler, UNet2DModel

from fusebench.worker.workloads.base import Workload


def unet(device="cpu"):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return UNet2DModel(8, block_out_channels=[8, 8], norm_num_groups=4, **blocks).eval().to(device)


@torch.no_grad()
def draw(model, seed=0, steps=20, part=slice(None), scheduler=DDIMScheduler, **options):
    """With `part`, only those steps run, as in a cancelled generation or one that starts from a picture."""
    solver, generator = scheduler(beta_end=0.002), torch.Generator().manual_seed(seed)
    solver.set_timesteps(steps)
    latents = torch.randn(1, 3, 8, 8, generator=generator).to(model.device)
    options |= {"generator": generator} if options else {}
    for timestep in solver.timesteps[part]:
        # Random weights vary quickly with the timestep, unlike trained ones.
        output = model(latents, timestep / 1000).sample
        latents = solver.step(output, timestep, latents, **options).prev_sample
    return latents


def drawing(model, **options):
    def step():
        return draw(model, **options)

    return Workload(lambda: step, step, model, calibration=lambda: draw(model, **options | {"seed": 99}))
