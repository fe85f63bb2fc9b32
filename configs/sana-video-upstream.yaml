name: sana-video-upstream
description: NVlabs/Sana's own Sana-Video 2B at 480p, with the released weights, on an Ascend NPU.
device: npu:0

source:
  url: https://github.com/NVlabs/Sana.git
  ref: 08c656c373ab58991452aa1e3fc912428f32ae9f

workload:
  kind: sana-video-upstream
  params:
    config: source:configs/sana_video_config/Sana_2000M_480px_AdamW_fsdp.yaml
    checkpoint: hf://Efficient-Large-Model/SANA-Video_2B_480p/checkpoints/SANA_Video_2B_480p.pth
    text_encoder: hf://Efficient-Large-Model/gemma-2-2b-it
    vae: hf://Efficient-Large-Model/SANA-Video_2B_480p/vae/Wan2.1_VAE.pth
    prompts_file: source:asset/samples/video_prompts_samples.txt
    samples: 1
    steps: 20
    cfg_scale: 6
    motion_score: 30
    flow_shift: 8
    seed: 0
    fp32_attention: false
    save_video: false

variants:
  - name: fused-rms-norm
    optimizations: [fused_rms_norm]
  - name: conv1x1-as-matmul
    optimizations: [conv1x1_as_matmul]

profile:
  steps: 10
  warmup_steps: 1

# Each process times all 20 steps of a sample on both sides.
measure:
  budget_s: 1200
  min_effect_pct: 2
  max_processes: 8
  warmup_steps: 1
