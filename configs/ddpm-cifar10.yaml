name: ddpm-cifar10
description: google/ddpm-cifar10-32 with its real weights (143 MB) and 50 steps of DDIM, against 14 calls of its UNet. Needs the hub extra.

workload:
  kind: pipeline
  model: google/ddpm-cifar10-32
  params: {scheduler: DDIMScheduler, steps: 50, further_seeds: 4}

variants:
  - name: skip-steps
    optimizations: [{skip_steps: 0.72}]
    accuracy: {closeness: false}

# A picture can take ten seconds on a CPU.
measure:
  budget_s: 150

accuracy:
  min_psnr_db: 30

tune:
  allow: lossy
  budget_s: 900
