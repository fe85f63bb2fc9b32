"""Keep a copy of each weight in the layout that the device computes in, so that no call reorders it.

On a CPU these are the operators that Inductor uses for frozen weights. torch has no public form of them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..internal_formats import apply as internal_formats
from ..runtime.handle import Handle
from ..runtime.selecting import select
from ..runtime.tracing import is_traced
from ..runtime.unsupported import Unsupported

_ONEDNN = torch.ops.mkldnn
FRACTAL_NZ = 29


def apply(module: nn.Module, layers: list[str]) -> Handle:
    handle = Handle()
    for layer in select(module, layers):
        if layer.weight.device.type == "npu":
            handle.set_weight(layer, "weight", _as_fractal_nz(layer.weight))
        else:
            handle.replace(layer, Packed(layer).forward)
            handle.copies([layer])
    return handle


def _as_fractal_nz(weight: Tensor) -> nn.Parameter:
    import torch_npu

    # Left on, the option would also send convolutions to CANN's compiler, and no graph could capture them.
    before = internal_formats.are_allowed()
    internal_formats.apply(None, True)
    try:
        packed = torch_npu.npu_format_cast(weight.detach(), FRACTAL_NZ)
    finally:
        internal_formats.apply(None, before)
    if torch_npu.get_npu_format(packed) != FRACTAL_NZ:
        raise Unsupported(f"torch_npu did not convert a {packed.dtype} weight to FRACTAL_NZ")
    return nn.Parameter(packed, requires_grad=False)


def supported_dtypes() -> set[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return set()
    narrow = {
        torch.bfloat16: _ONEDNN._is_mkldnn_bf16_supported(),
        torch.float16: _ONEDNN._is_mkldnn_fp16_supported(),
    }
    return {torch.float32, *(dtype for dtype, there in narrow.items() if there)}


def computing_dtype(weight: Tensor) -> torch.dtype:
    lowered = torch.is_autocast_enabled("cpu") and weight.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if lowered else weight.dtype


class Packed:
    """The copy is made at the first call, whose sizes decide the layout."""

    def __init__(self, layer: Any) -> None:
        self._original = partial(type(layer).forward, layer)
        self._dtypes = supported_dtypes()
        self._is_linear = isinstance(layer, nn.Linear)
        self._geometry = (
            () if self._is_linear else (layer.padding, layer.stride, layer.dilation, layer.groups)
        )
        self._weights = layer.weight, layer.bias
        self._packed: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}

    def forward(self, input: Tensor) -> Any:
        # A compiler cannot trace a packed weight, and packs frozen ones itself.
        if is_traced():
            return self._original(input)
        weight, bias = self._weights
        dtype = computing_dtype(weight)
        fits = input.dim() >= 2 if self._is_linear else input.dim() == 4
        # Outside autocast, an input of another type is an error that the layer must report.
        fits &= input.dtype == dtype or torch.is_autocast_enabled("cpu")
        if not (fits and dtype in self._dtypes and input.is_cpu and input.numel() and not input.is_nested):
            return self._original(input)
        if dtype not in self._packed:
            self._packed[dtype] = (
                self._pack(weight.detach().to(dtype), input),
                bias if bias is None else bias.detach().to(dtype),
            )
        input, (packed, bias) = input.to(dtype), self._packed[dtype]
        if self._is_linear:
            return _ONEDNN._linear_pointwise(input, packed, bias, "none", [], "")
        output = _ONEDNN._convolution_pointwise(input, packed, bias, *self._geometry, "none", [], "")
        # It is always channels-last, and a caller that was not given that before may use `view`.
        return output.contiguous() if input.stride(1) != 1 and weight.stride(-1) == 1 else output

    def _pack(self, weight: Tensor, input: Tensor) -> Any:
        if self._is_linear:
            return _ONEDNN._reorder_linear_weight(weight.contiguous(), input.numel() // input.shape[-1])
        return _ONEDNN._reorder_convolution_weight(weight, *self._geometry, input.shape)
