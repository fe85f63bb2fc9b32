"""What a block of code holds in memory: the process as a whole, and the tensors of its module calls."""

import dataclasses
import resource
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import psutil

from fusebench.worker.backends.cpu import Cpu

CALL_RANGE = "fusebench::call"
_MAX_DEPTH = 8


class HostMemory:
    """The process's resident memory from now until `stop`."""

    def __init__(self, interval_s: float) -> None:
        self._process = psutil.Process()
        self._record = _lifetime_peak_bytes()
        self.start_bytes = self.peak_bytes = self.end_bytes = self._process.memory_info().rss
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=[interval_s], name="fusebench", daemon=True)
        self._thread.start()

    def _watch(self, interval_s: float) -> None:
        while not self._stopped.wait(interval_s):
            self.sample()

    def sample(self) -> int:
        now: int = self._process.memory_info().rss
        self.peak_bytes = max(self.peak_bytes, now)
        return now

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self.end_bytes = self.sample()
        # Samples miss a short peak. The kernel does not, but it keeps only the highest of the process's life.
        if (record := _lifetime_peak_bytes()) > self._record:
            self.peak_bytes = max(self.peak_bytes, record)


def _lifetime_peak_bytes() -> int:
    # On Linux, getrusage starts from the size of the parent process. macOS has nothing else.
    return Cpu("cpu").peak_memory_bytes() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class ModuleCalls:
    """Watches each outermost call of an `nn.Module` in this thread. Sizes are bytes, by kind of device."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._thread = threading.get_ident()
        self._outermost: Any = None
        self._depth = 0
        self._range: Any = None
        self._weights: dict[tuple[str, int], int] = {}
        self.count = 0
        self.inputs: Counter[str] = Counter()
        self.outputs: Counter[str] = Counter()
        hooks = torch.nn.modules.module
        self._hooks = [
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        # The handle forgets this entry, and torch.compile would go on warning of global hooks.
        self._torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(self._hooks[1].id, None)
        self._outermost = None

    @property
    def weights(self) -> Counter[str]:
        return _by_device(self._weights)

    def _is_watched(self) -> bool:
        return not self._torch.compiler.is_compiling() and threading.get_ident() == self._thread

    def _enter(self, module: Any, args: Any) -> None:
        if not self._is_watched():
            return
        if self._outermost is None:
            self._outermost = module
            self._range = self._torch.profiler.record_function(CALL_RANGE).__enter__()
        self._depth += module is self._outermost

    def _leave(self, module: Any, *call: Any) -> None:
        """Count a call, which is (args, kwargs, output). After an exception torch passes (args, None)."""
        if not self._is_watched() or module is not self._outermost:
            return
        self._depth -= 1
        if self._depth:
            return
        self._range.__exit__(None, None, None)
        self._outermost = None
        self.count += 1
        self._weights |= self._sizes([*module.parameters(), *module.buffers()], whole=True)
        self.inputs |= _by_device(self._sizes(call[:-1], whole=False))
        self.outputs |= _by_device(self._sizes(call[-1], whole=False))

    def _sizes(self, value: Any, whole: bool) -> dict[tuple[str, int], int]:
        """Size each piece of memory once. A batch that is a view of a data set counts only as itself."""
        sizes: dict[tuple[str, int], int] = {}
        for tensor in self._tensors(value, _MAX_DEPTH):
            # Sparse and other special tensors have no plain storage.
            with suppress(RuntimeError, NotImplementedError):
                storage = tensor.untyped_storage()
                if tensor.device.type != "meta":
                    key = tensor.device.type, (storage if whole else tensor).data_ptr()
                    size = storage.nbytes() if whole else min(tensor.nbytes, storage.nbytes())
                    sizes[key] = max(size, sizes.get(key, 0))
        return sizes

    def _tensors(self, value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, self._torch.Tensor):
            yield value
            return
        if isinstance(value, Mapping):
            value = list(value.values())
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        if depth and isinstance(value, list | tuple):
            for item in value:
                yield from self._tensors(item, depth - 1)


def _by_device(sizes: Mapping[tuple[str, int], int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (device, _), size in sizes.items():
        totals[device] += size
    return totals
