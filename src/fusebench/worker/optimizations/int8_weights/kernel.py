"""Multiplies floating-point rows by an int8 weight on a CPU, through kernels that read the weight in int8."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary

LARGEST = 127
FEW_ROWS = 8
"""Up to here a product waits for memory rather than for arithmetic."""
# The weight-only kernel reads whole vectors.
_VECTOR = 16
# Without these instructions torch multiplies integers in a scalar loop.
_HAS_VNNI = bool(getattr(torch.cpu, "_is_vnni_supported", bool)())


def scaled_product(rows: Tensor, values: Tensor, scales: Tensor, ones: Tensor) -> Tensor:
    """Return `rows @ values.T * scales` in fp32. A TorchFunctionMode sees this as one call.

    `ones` stands for the scales in bf16. It is made beforehand, since Inductor cannot make it for a kernel.
    """
    if has_torch_function_unary(rows):
        product: Tensor = handle_torch_function(scaled_product, (rows,), rows, values, scales, ones)
        return product
    if len(rows) <= FEW_ROWS and not values.shape[1] % _VECTOR:
        # It is vectorised only for bf16. The scales are applied afterwards, where they keep their precision.
        return torch._weight_int8pack_mm(rows.bfloat16().contiguous(), values, ones) * scales
    if not _HAS_VNNI:
        return functional.linear(rows.float(), values.float()) * scales
    # Each row becomes two of int8: itself, and what rounding it lost. One would not survive an outlier.
    steps = rows.abs().amax(1, keepdim=True).float().clamp_min(torch.finfo(torch.float32).tiny) / LARGEST
    exact = rows / steps
    coarse = exact.round()
    parts = torch.cat([coarse, ((exact - coarse) * (2 * LARGEST)).round()]).to(torch.int8)
    high, low = torch._int_mm(parts, values.t()).float().chunk(2)
    return high.add(low, alpha=1 / (2 * LARGEST)).mul_(steps).mul_(scales)
