name: sana-video-upstream-small
description: NVlabs/Sana's own classes at a small depth and width with seeded weights. It runs on a CPU.

source:
  url: https://github.com/NVlabs/Sana.git
  ref: 08c656c373ab58991452aa1e3fc912428f32ae9f

workload:
  kind: sana-video-upstream
  params:
    checkpoint: null
    text_encoder: null
    depth: 2
    heads: 2
    frames: 9
    height: 128
    width: 128
    text_tokens: 32
    text_dim: 256
    dtype: fp32

variants:
  - name: fused-rms-norm
    optimizations: [fused_rms_norm]
  - name: conv1x1-as-matmul
    optimizations: [conv1x1_as_matmul]
  # A change to the source itself. Only this side's copy gets it.
  - name: patched-rms-norm
    patches:
      - target: diffusion/model/norms.py:RMSNorm.forward
        code: |
          def forward(self, x):
              assert self.norm_dim == -1
              return torch.nn.functional.rms_norm(x, self.weight.shape, self.weight, self.eps)

measure:
  budget_s: 20
