name: generate
description: SmolLM2-135M-Instruct (269 MB) answers four prompts, against fused RMSNorm. Needs the hub extra.

workload:
  kind: generate
  model: HuggingFaceTB/SmolLM2-135M-Instruct   # a name on the hub, or a folder
  params:
    prompts:                   # one batch; `chat: true` would put each in the chat template
      - The sky is blue because
      - To make a good cup of tea, first
      - The capital of France is
      - A fused kernel is faster because
    new_tokens: 10

variants:
  - name: fused-rms-norm
    optimizations: [fused_rms_norm]

measure:
  # metric: tpot_s             # decide by the time per token, or by ttft_s
  budget_s: 45
  max_processes: 5
  min_effect_pct: 5
