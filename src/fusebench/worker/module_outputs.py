"""Records what goes into and comes out of every submodule during one call, in bounded space.

A small tensor is kept whole. A larger one is folded into `WIDTH` sums of its values, each value with a fixed
random sign (a count sketch: Charikar, Chen and Farach-Colton, 2002). The distance between two sketches
estimates that between the tensors to a few percent, and, unlike a sample, misses no element.
"""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .leaves import leaves, name_of
from .optimizations.runtime.handle import observer

FORMAT_VERSION = 1
INDEX = "modules.json"
VALUES = "values.npy"
# A prime, so that no channel of a tensor keeps landing in the same sums.
WIDTH = 2039
MAX_VALUES = 1 << 25
MAX_CALLS = 50_000
_ROWS = 512
_MAX_TENSORS = 16


def record(module: Any, call: Callable[[], object], folder: Path) -> None:
    """Run `call` once, and save each submodule's inputs and outputs in the order that the calls ended."""
    recorder = _Recorder()
    with ExitStack() as hooks:
        for name, submodule in module.named_modules():
            before, after = recorder.hooks(name)
            # TorchScript modules take no hooks; their parent still accounts for them.
            with suppress(RuntimeError):
                hooks.enter_context(submodule.register_forward_pre_hook(observer(before), with_kwargs=True))
                hooks.enter_context(submodule.register_forward_hook(observer(after)))
        call()
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / VALUES, np.concatenate([np.zeros(0), *recorder.values]))
    index = {"format_version": FORMAT_VERSION, "complete": recorder.complete, "calls": recorder.calls}
    # The index comes last and whole, so a folder that has one is usable.
    partial = folder / f"{INDEX}.partial"
    partial.write_text(json.dumps(index), encoding="utf-8")
    partial.replace(folder / INDEX)


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[dict[str, Any]] = []
        self.values: list[Any] = []
        self.complete = True
        self._stored = 0
        self._signs: dict[str, Any] = {}

    def hooks(self, name: str) -> tuple[Callable[..., None], Callable[..., None]]:
        import torch

        started: list[tuple[int, dict[str, Any]]] = []

        def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self.complete &= self._stored < MAX_VALUES and len(self.calls) < MAX_CALLS
            # Taken now, since the module may write to its inputs.
            if self.complete:
                inputs = {str(place): value for place, value in enumerate(args)} | dict(
                    sorted(kwargs.items())
                )
                started.append((len(self.calls), self._store(inputs)))

        def after(module: Any, _: Any, output: Any) -> None:
            if started:
                first_inner, inputs = started.pop()
                call = {"module": name, "type": type(module).__name__, "first_inner": first_inner}
                self.calls.append({**call, "inputs": inputs, "outputs": self._store(output)})

        # A compiled model must not trace the recorder. Without a compiler loaded, importing one is slow.
        if "torch._dynamo" in sys.modules:
            return torch.compiler.disable(before), torch.compiler.disable(after)
        return before, after

    def _store(self, value: Any) -> dict[str, Any]:
        import torch

        entries: dict[str, Any] = {}
        for path, tensor in leaves(value, objects=False):
            if len(entries) == _MAX_TENSORS:
                break
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                continue
            if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
                continue
            values = self._fold(tensor)
            entries[name_of(path)] = {
                "shape": list(tensor.shape),
                "start": self._stored,
                "count": values.size,
            }
            self.values.append(values)
            self._stored += values.size
        return entries

    def _fold(self, tensor: Any) -> Any:
        import torch

        flat = tensor.detach()
        flat = (torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat).reshape(-1)
        if flat.numel() <= WIDTH:
            return flat.cpu().double().numpy().copy()
        wide = torch.float64 if flat.dtype == torch.float64 else torch.float32
        # NumPy's generators, so that the model's own random numbers stay as they are.
        if str(flat.device) not in self._signs:
            signs = np.random.default_rng(0).integers(0, 2, (_ROWS, WIDTH)).astype(np.float32) * 2 - 1
            self._signs[str(flat.device)] = torch.from_numpy(signs).to(flat.device)
        sums = []
        for chunk in flat.split(_ROWS * WIDTH):
            rows = torch.nn.functional.pad(chunk.to(wide), (0, -chunk.numel() % WIDTH)).view(-1, WIDTH)
            sums.append((rows * self._signs[str(flat.device)][: len(rows)]).sum(0))
        # Chunks share one block of signs, so each gets a second sign for each sum.
        flips = np.random.default_rng(1).integers(0, 2, (len(sums), WIDTH)) * 2 - 1
        with np.errstate(invalid="ignore"):
            return (torch.stack(sums).cpu().double().numpy() * flips).sum(0)
