name: pipeline
description: A small Stable Diffusion with random weights, against fused GroupNorm and SiLU. Needs the hub extra.

workload:
  kind: pipeline
  factory: small_pipeline.py:build   # or, in its place, model: a name on the hub, or a folder
  params:
    prompt: A red fox crossing a frozen lake at dawn.
    steps: 6
    height: 64
    width: 64
    arguments: {guidance_scale: 5}

variants:
  - name: fused-group-norm-silu
    optimizations: [fused_group_norm_silu]
  # - name: channels-last            # on a CPU or a GPU
  #   optimizations: [channels_last]

measure:
  budget_s: 30
  max_processes: 4
  min_effect_pct: 5
