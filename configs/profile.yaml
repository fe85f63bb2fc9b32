flow: profile
name: profile
description: One run of a program under torch.profiler, or under msprof on an NPU, analysed.
# Put your own program here, such as [python, infer.py, --steps, 10].
command:
  - "{python}"
  - -c
  - |
    import sys
    import torch

    device = sys.argv[1]
    if device.startswith("npu"):
        import torch_npu
    layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).eval().to(device)
    x = torch.randn(4, 128, 256).to(device)
    with torch.no_grad():
        for _ in range(20):
            x = layer(x)
    print("checksum", x.abs().mean().item())
  - "{device}"
# On an NPU, for example:
# msprof: {aic_metrics: Memory, runtime_api: true}
