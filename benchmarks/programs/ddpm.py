"""Draws a few pictures with a trained diffusion model. Usage: ddpm.py FOLDER"""

import sys

import torch
from diffusers import DDPMPipeline

pipe = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
for seed in range(2):
    image = pipe(num_inference_steps=8, generator=torch.manual_seed(seed)).images[0]
    image.save(f"{sys.argv[1]}/{seed}.png")
