"""Gives the hollow kernels values.

Each of torch_npu's kernels is wrapped. The real one runs first, with its checks, formats and launches.
Then the CPU fills its outputs, through views of the same memory. A graph keeps the fills and runs them at
each replay, on the same addresses.
"""

import ctypes
import threading
import traceback
import warnings
from collections import defaultdict
from contextlib import contextmanager, nullcontext

import torch
import torch_npu
from torch._C._dynamo import eval_frame
from torch.utils._pytree import tree_leaves

from .formulas import FORMULAS

# These compute nothing: they allocate, make views, or read with a plain copy.
_LEFT_ALONE = {
    *("empty", "empty_like", "empty_strided", "new_empty_strided", "_pin_memory", "record_stream"),
    *("view", "view_as_real", "view_as_complex", "as_strided", "_reshape_alias", "unfold"),
    *("squeeze", "unsqueeze", "is_pinned", "is_set_to", "_local_scalar_dense", "_fused_sdp_choice"),
    *("get_npu_format", "get_storage_size", "super_kernel_scope_begin", "super_kernel_scope_end"),
}
# The real kernel would take the size or the result from the card's memory, so the CPU does all of these.
_SIZED_BY_VALUES = {
    *("nonzero", "masked_select", "bincount", "equal", "one_hot"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}

_cann = ctypes.CDLL("libascendcl.so")
_cann.hollow_capture.restype = ctypes.c_void_p
_CPU = torch.device("cpu")
_KEY = torch._C.DispatchKey
# As at the top of a program: no mode, no autocast, and autograd is reachable.
_PLAIN_KEYS = (
    torch._C.DispatchKeySet(_KEY.BackendSelect).add(_KEY.ADInplaceOrView),
    torch._C.DispatchKeySet(_KEY.AutocastCPU).add(_KEY.AutocastPrivateUse1),
)
_graphs = defaultdict(list)
_thread = threading.local()


@contextmanager
def _unobserved():
    """Hides the CPU's work from modes, autocast, autograd and the profiler."""
    torch.autograd._enable_record_function(False)
    try:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._InferenceMode(False),
            torch._C._ForceDispatchKeyGuard(*_PLAIN_KEYS),
            torch.no_grad(),
        ):
            yield
    finally:
        torch.autograd._enable_record_function(True)


def _on_host(value):
    """Returns the argument as the CPU takes it. A tensor shares its memory, and does not keep it alive."""
    if isinstance(value, torch.Tensor):
        if not value.numel():
            return torch.empty(value.shape, dtype=value.dtype, device=_CPU)
        storage = value.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
        view = torch.empty(0, dtype=value.dtype, device=_CPU)
        view.set_(storage, value.storage_offset(), value.shape, value.stride())
        return view.conj() if value.is_conj() else view
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    if isinstance(value, dict):
        return {name: _on_host(item) for name, item in value.items()}
    if isinstance(value, torch.Generator):
        return None
    return _CPU if isinstance(value, torch.device) else value


@contextmanager
def _drawing_from(seed):
    """Draws from `seed`, and leaves the CPU's own generator as it was."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


class Kernel:
    """One operator's kernel on the hollow card."""

    def __init__(self, operator):
        self.operator, self.name = operator, operator._opname
        self.real = torch.library.get_kernel(operator, "PrivateUse1")
        self.draws = torch.Tag.nondeterministic_seeded in operator.tags

    def __call__(self, keys, *args, **kwargs):
        if self.is_sized_by_values(args):
            return self.run_on_host(args, kwargs)
        # A kernel that another one calls needs no values, since the outer one is filled.
        if getattr(_thread, "inside", False):
            return self.launch(keys, args, kwargs)
        graph = _cann.hollow_capture()
        seed = self.next_seed(kwargs, graph) if self.draws else None
        _thread.inside = True
        try:
            outputs = self.launch(keys, args, kwargs)
        finally:
            _thread.inside = False
        # Asking for the stream waits until torch_npu's own queue has handed over its copies.
        torch_npu._C._npu_getCurrentRawStream(torch_npu._C._npu_getDevice())
        with _unobserved():
            fill = self.filler(args, kwargs, outputs, seed)
            _graphs[graph].append(fill) if graph else fill()
        return outputs

    def launch(self, keys, args, kwargs):
        # A number in a tensor's place reaches Python as a number, and must go back as a tensor.
        if any(isinstance(value, int | float | complex) for value in args[:3]):
            like = next((value for value in args if isinstance(value, torch.Tensor)), None)
            with _unobserved():
                args = [
                    torch.scalar_tensor(value, dtype=torch.result_type(like, value), device=_CPU)
                    if isinstance(value, int | float | complex) and str(argument.type) == "Tensor"
                    else value
                    for argument, value in zip(self.operator._schema.arguments, args, strict=False)
                ]
        return self.real.call_boxed(keys, *args, **kwargs)

    def next_seed(self, kwargs, graph):
        if graph:
            return len(_graphs[graph])
        generator = kwargs.get("generator") or torch.npu.default_generators[torch.npu.current_device()]
        return hash((generator.initial_seed(), generator.get_offset())) % 2**32

    def compute(self, args, kwargs):
        if formula := FORMULAS.get(self.name):
            names = (argument.name for argument in self.operator._schema.arguments)
            return formula(**dict(zip(names, args, strict=False)), **kwargs)
        if self.operator.namespace == "npu":
            raise NotImplementedError(f"The hollow card has no formula for {self.operator}.")
        return self.operator(*args, **kwargs)

    def filler(self, args, kwargs, outputs, seed):
        # A graph keeps the number that the host passed, not its address.
        args = [
            value.clone()
            if torch.is_tensor(value) and value.is_cpu and not value.dim() and at
            else _on_host(value)
            for at, value in enumerate(args)
        ]
        kwargs = _on_host(kwargs)
        # A batch norm writes to its statistics, and still returns new tensors.
        schema = self.operator._schema
        in_place = schema.is_mutable and all(value.alias_info for value in schema.returns)
        targets = [] if in_place else tree_leaves(_on_host(outputs))

        def fill():
            nonlocal seed
            with nullcontext() if seed is None else _drawing_from(seed):
                results = self.compute(args, kwargs)
            seed = None if seed is None else seed + 2**16
            for at, (target, result) in enumerate(zip(targets, tree_leaves(results), strict=False)):
                if not (torch.is_tensor(target) and torch.is_tensor(result)):
                    continue
                # What a kernel saves for its backward pass may have another size on the card.
                if (not at or target.numel() == result.numel()) and target.data_ptr() != result.data_ptr():
                    target.copy_(result.reshape(target.shape))

        return fill

    def is_sized_by_values(self, args):
        if self.name == "index":
            return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if self.name == "repeat_interleave":
            return len(args) == 1 or torch.is_tensor(args[1])
        return self.name in _SIZED_BY_VALUES

    def run_on_host(self, args, kwargs):
        torch.npu.current_stream().synchronize()
        _cann.launch(f"host:{self.name}".encode())
        with _unobserved():
            results = self.operator(*_on_host(args), **_on_host(kwargs))
            place = lambda result: result.to(args[0].device) if torch.is_tensor(result) else result  # noqa: E731
            return tuple(map(place, results)) if isinstance(results, tuple) else place(results)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _replay(graph):
    try:
        with _unobserved():
            for fill in _graphs[graph]:
                fill()
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _operators():
    for registered in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, full_name = registered.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace in ("aten", "npu") and name not in _LEFT_ALONE:
            # torch_npu also registers kernels for operators that this torch does not have.
            packet = getattr(getattr(torch.ops, namespace), name, None)
            operator = getattr(packet, overload or "default", None)
            if operator and torch.Tag.inplace_view not in operator.tags:
                yield operator


def _install():
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "npu")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator in _operators():
            libraries[operator.namespace].impl(
                operator, Kernel(operator), "PrivateUse1", with_keyset=True, allow_override=True
            )
    ctypes.c_void_p.in_dll(_cann, "hollow_replay").value = ctypes.cast(_replay, ctypes.c_void_p).value
    # torch.compile would otherwise trace these functions, when they run between its graphs.
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(Kernel.__call__.__code__, skip)
    return libraries


# The kernels stay registered for as long as these live.
_libraries = _install()
