flow: suite
description: The small Sana-Video model at two precisions and two sizes, with the fused RMSNorm
models: [sana-video]
dtypes: [fp32, bf16]
sizes:
  - {name: short, params: {frames: 2}}
  - {name: long, params: {frames: 5}}
variants:
  - name: fused
    optimizations: [fused_rms_norm]
changes:
  measure.budget_s: 30
  profile.enabled: false
