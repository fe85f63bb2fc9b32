"""The program of the `kernel` preset: three launches of a matrix multiplication on the first NPU."""

if __name__ == "__main__":
    import torch
    import torch_npu

    left, right = (torch.randn(2048, 2048, dtype=torch.float16).to("npu:0") for _ in range(2))
    for _ in range(3):
        torch.matmul(left, right)
    torch_npu.npu.synchronize()
