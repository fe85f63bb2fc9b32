name: sana-video
description: diffusers' Sana-Video at a small size with random weights, against fused RMSNorm. Needs no download.
workload:
  kind: sana-video
  # On an NPU diffusers fuses its norm by itself. decomposed_norm switches that off, to show what the fusion gives.
  params: {depth: 2, heads: 2, frames: 3, height: 16, width: 16, steps: 20, dtype: fp32, decomposed_norm: true}
variants:
  - name: fused-rms-norm
    optimizations: [fused_rms_norm]
measure:
  budget_s: 40
  max_processes: 10
