name: flan-t5-small
description: google/flan-t5-small with its real weights (308 MB), against fused RMSNorm. Needs the hub extra.
workload:
  kind: hub
  model: google/flan-t5-small
  params: {batch: 1, tokens: 32}
variants:
  - name: fused-rms-norm
    optimizations: [fused_rms_norm]
profile:
  steps: 10
measure:
  budget_s: 60
  max_processes: 10
