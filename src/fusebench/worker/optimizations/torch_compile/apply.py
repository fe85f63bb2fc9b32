"""Compile the model with torch.compile. Its first call is slow."""

import inspect
import threading
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..runtime.buckets import Buckets, padded
from ..runtime.handle import Call, Handle
from ..runtime.selecting import named_layers, select_entries
from ..runtime.shapes import Form
from .routing import Router, note_compilation
from .settings import KEEPS_THREADS_APART, freezing

CAPTURING = ("npugraph_ex", "npugraphs", "cudagraphs")
_CAPTURING_MODES = ("reduce-overhead", "max-autotune")
_OTHER_THREAD = (
    "This call runs without torch_compile, whose graphs serve only one thread before torch 2.13. "
    "For several threads, tune with tune.skip=[torch_compile]."
)


def apply(
    module: nn.Module | None,
    entries: Sequence[Sequence[str]],
    backend: str = "inductor",
    mode: str | None = None,
    frozen: bool = False,
    npu_backend: str | None = None,
    forms: Sequence[Form] = (),
    buckets: Sequence[Buckets] = (),
) -> Handle:
    handle = Handle()
    handle.warmed.append(partial(handle.counts.update, ["warmed"]))
    has_one_thread = mode in _CAPTURING_MODES and not KEEPS_THREADS_APART
    compiler = _Counted(_compiler(backend, mode, frozen, npu_backend), handle, has_one_thread)
    on_host = module is not None and all(weight.is_cpu for weight in module.parameters())
    handle.keeps_buffers = replays = backend in CAPTURING or (mode in _CAPTURING_MODES and not on_host)
    for layer, method in select_entries(module, entries):
        own = [form for form in forms if module is not None and module.get_submodule(form["layer"]) is layer]
        names = {form["layer"] for form in own}
        handle.wrap(
            layer, partial(_compiled, compiler, frozen and backend == "inductor", replays, own), method
        )
        handle.wrap(
            layer, partial(padded, [plan for plan in buckets if plan["form"]["layer"] in names]), method
        )
        if layer is not None and (npu_backend or backend == "torchair" or backend.startswith("npugraph")):
            handle.wrap(layer, partial(partial, _only_on_npu, layer), method)
        inner = [] if layer is None else [found for _, found in named_layers(layer)]
        # torch.compile itself follows all else, but not a hook that is added later.
        handle.assume(inner, "layers", "hooks")
        if frozen:
            handle.copies(inner)
            # In training mode a batch norm writes to what would be constants.
            handle.assume([found for found in inner if hasattr(found, "running_var")], "eval")
    return handle


def _compiler(backend: str, mode: str | None, frozen: bool, npu_backend: str | None) -> Call:
    compiler: Call
    if backend == "torchair":
        # torch_npu brings it. Its registered name, `npu`, runs eager code where it was built without.
        import torchair

        config = torchair.CompilerConfig()
        config.experimental_config.frozen_parameter = frozen
        compiler = torchair.get_npu_backend(compiler_config=config)
    elif backend == "inductor":
        # What torch.compile itself calls. torch_npu supports Inductor only through its patch of this.
        options = {"npu_backend": npu_backend} if npu_backend else None
        compiler = torch._TorchCompileInductorWrapper(None if options else mode, options, None)
    else:
        compiler = torch._TorchCompileWrapper(backend, None, None, None)
    return compiler


class _Counted:
    """A backend of this handle's own, so that torch never serves it another handle's code."""

    def __init__(self, compiler: Call, handle: Handle, has_one_thread: bool) -> None:
        self._compiler, self.counts, self.has_one_thread = compiler, handle.counts, has_one_thread

    def __call__(self, graph: Any, inputs: Any) -> Call:
        note_compilation(self.counts)
        compiled, counts = self._compiler(graph, inputs), self.counts

        def counted(*args: Any) -> Any:
            counts["graphs"] += 1
            return compiled(*args)

        return counted


def _compiled(compiler: _Counted, frozen: bool, replays: bool, forms: Sequence[Form], call: Call) -> Call:
    # Otherwise all compilations of one function share one limit, past which torch runs eager code.
    isolates = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options: dict[str, Any] = {"isolate_recompiles": True} if isolates else {}
    if forms and not any(form["ranges"] for form in forms):
        options["dynamic"] = False
    compiled = torch.compile(call if isolates else _with_own_code(call), backend=compiler, **options)
    fast = Router(call, compiled, forms, compiler.counts)
    # A graph has one set of buffers.
    turn = threading.RLock() if replays else nullcontext()
    owner = threading.current_thread() if replays and compiler.has_one_thread else None

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call(*args, **kwargs)
        if owner and threading.current_thread() is not owner:
            warnings.warn(_OTHER_THREAD, stacklevel=1)
            return call(*args, **kwargs)
        # As one of torch.compile's options it would come too late: the tracer must already see constants.
        with turn, freezing() if frozen else nullcontext():
            output = fast(*args, **kwargs)
            # The next replay writes over a graph's own outputs.
            return tree_map_only(Tensor, _off_the_graph, output) if replays else output

    return run


def _with_own_code(call: Call) -> Call:
    """An older torch counts the compilations of each code object."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    entry.__code__ = entry.__code__.replace()
    return entry


def _only_on_npu(layer: nn.Module, compiled: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The vendor's compilers fail on a model that has been moved to the host."""
    weight = next(layer.parameters(), None)
    if weight is None or weight.device.type == "npu":
        return compiled(*args, **kwargs)
    return type(layer).forward(layer, *args, **kwargs)


def _off_the_graph(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu else tensor.clone()
