"""Finding where fused_rms_norm goes."""

import copy
import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations

import torch
from torch import Tensor, nn

from ...protocol import Plan
from ..finding.findings import LayerFindings, Settings
from ..finding.flow import LayerCall, record
from ..finding.site import Site
from ..finding.trials import LayerSwap, draw, error_of, tried
from ..traits import LayerOptions
from .apply import FusedNorm, make_ready, output_dtype

NPU_NORMS = ("npu_rms_norm", "npu_gemma_rms_norm")
_TINY = 2.0**-40
_CONTIGUOUS: Settings = {"contiguous": True}
_WIDE, _NARROW = torch.float32, torch.bfloat16


def find(site: Site, options: LayerOptions) -> Plan:
    findings, swaps = LayerFindings(site), []
    # diffusers calls the NPU's kernel by itself.
    flow = record(site, operators=site.device_kind == "npu")
    for layer, calls in flow.calls.items():
        first = calls[0].input
        if not (first and may_be_a_norm(layer, calls)):
            continue
        operator = flow.fused_operator(layer, NPU_NORMS)
        found = f"it is already fused, by {operator}" if operator else recognised(layer, first.shape)
        if isinstance(found, str):
            findings.leave(layer, found)
        elif found:
            make_ready(first.device)
            swaps += [
                LayerSwap(layer, settings, FusedNorm(layer, **settings).forward)
                for settings in (found, found | _CONTIGUOUS)
            ]
    findings.settle(tried(site, swaps))
    return findings.plan("layers", "the step calls no RMSNorm layer")


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    held = {**layer._parameters, **layer._buffers, **vars(layer)}
    return {
        name: tensor
        for name, tensor in held.items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    }


def may_be_a_norm(layer: nn.Module, calls: list[LayerCall]) -> bool:
    x, y = calls[0].input, calls[0].output
    if not (x and y and x.shape and x.shape == y.shape and x.dtype.is_floating_point) or calls[0].inner:
        return False
    # What torch's other layers compute is known.
    if type(layer).forward.__module__.startswith("torch.nn.") and not isinstance(layer, nn.RMSNorm):
        return False
    held = [*_tensors(layer).values(), *layer.parameters()]
    return all(tensor.numel() <= max(x.shape) for tensor in held)


@torch.no_grad()
def recognised(layer: nn.Module, shape: tuple[int, ...]) -> Settings | str | None:
    """Return its settings, or why it is left alone. None if it is no norm at all."""
    sizes = {tensor.numel() for tensor in _tensors(layer).values()}
    # Only the last axis needs its real length, and one that a weight belongs to if it is not the last.
    kept = set() if shape[-1] in sizes else sizes - {1}
    small = (*(size if size in kept else 2 + at % 2 for at, size in enumerate(shape[:-1])), shape[-1])
    with suppress(Exception), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trial = _copy(layer, _WIDE)
        settings = next(
            (reading for reading in _readings(trial, small) if _agrees(trial, small, reading)), None
        )
        if not settings and not _normalises(trial, small):
            return None
        if "forward" in vars(layer):
            return "its forward is already replaced"
        if len(inspect.signature(layer.forward).parameters) != 1:
            return "its forward takes further arguments"
        if not settings:
            return "on test inputs it does not compute a plain RMSNorm over the last axis"
        returns = _returns(layer, small, settings)
        if not returns:
            return "the type of its output follows neither its input's nor its weight's"
        defaults = {"weight": "weight", "bias": None, "one_plus_weight": False, "returns": "input"}
        settings["returns"] = returns
        return {key: value for key, value in settings.items() if (key, value) not in defaults.items()}
    return None


def _copy(layer: nn.Module, dtype: torch.dtype) -> nn.Module:
    trial = copy.deepcopy(layer)
    # It may be bound to the real layer.
    vars(trial).pop("forward", None)
    for tensor in _tensors(trial).values():
        tensor.data = tensor.data.to("cpu", dtype if tensor.numel() > 1 else _WIDE)
    return trial


def _readings(trial: nn.Module, shape: tuple[int, ...]) -> Iterator[Settings]:
    """Yield each way to take its vectors as weight and bias, with the epsilon that would follow."""
    vectors = {name: tensor for name, tensor in _tensors(trial).items() if tensor.shape == shape[-1:]}
    for names in permutations(vectors) if len(vectors) <= 2 else ():
        weight, bias = (*names, None, None)[:2]
        for one_plus in (False, True) if weight else (False,):
            for name, vector in vectors.items():
                vector.fill_(name == weight and not one_plus)
            # Far below epsilon, the output is the input over the root of epsilon.
            gain = float(trial.forward(torch.full(shape, _TINY, dtype=_WIDE, device="cpu")).flatten()[0])
            if 0 < gain < 1.001:
                eps = float(f"{(_TINY / gain) ** 2:.5g}") if gain < 0.999 else 0.0
                yield {"eps": eps, "weight": weight, "bias": bias, "one_plus_weight": one_plus}


def _agrees(trial: nn.Module, shape: tuple[int, ...], settings: Settings) -> bool:
    eps, width = settings["eps"], shape[-1]
    weight, bias = (
        getattr(trial, settings[key]).copy_(draw([width], seed)) if settings[key] else neutral
        for seed, (key, neutral) in enumerate((("weight", 1), ("bias", 0)), 1)
    )
    for size, training in ((shape, False), (shape, True), ((2, 3, width), False), ((2, 3, 2, width), False)):
        # Off centre, to tell it from a LayerNorm; small, for the place of epsilon; large, for any clipping.
        for scale in (1, eps**0.5, 1e5):
            x = (draw(size) + 1) * scale
            normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
            try:
                actual = trial.train(training).forward(x.clone())
            except Exception:
                # A layer may insist on the number of axes that it is given in the model.
                if size is shape:
                    return False
                continue
            expected = normed * (weight + settings["one_plus_weight"]) + bias
            if actual.shape != expected.shape or not error_of(actual, expected) < 1e-5:
                return False
    return True


def _normalises(trial: nn.Module, shape: tuple[int, ...]) -> bool:
    """Return whether its output ignores the input's scale, but not the input itself."""
    for seed, tensor in enumerate(_tensors(trial).values(), 1):
        if tensor.numel() > 1:
            tensor.copy_(draw(tensor.shape, seed))
    x = 100 * draw(shape)
    y, doubled, reshaped = (trial.eval().forward(tensor) for tensor in (x.clone(), 2 * x, x * x.abs()))
    return error_of(doubled, y) < 1e-3 and error_of(reshaped, y) > 0.05


def _returns(layer: nn.Module, shape: tuple[int, ...], settings: Settings) -> str | None:
    """Classes differ in what they return when input and weight differ in type, as they do under autocast."""
    returned = {}
    for given, held in ((_WIDE, _WIDE), (_NARROW, _NARROW), (_NARROW, _WIDE), (_WIDE, _NARROW)):
        with suppress(RuntimeError):
            dtype = _copy(layer, held).forward(draw(shape).to(given)).dtype
            returned[given, held if settings["weight"] else given] = dtype
    fits = (
        rule
        for rule in ("input", "weight", "wider", "float32")
        if all(output_dtype(rule, *types) == dtype for types, dtype in returned.items())
    )
    return next(fits, None)
