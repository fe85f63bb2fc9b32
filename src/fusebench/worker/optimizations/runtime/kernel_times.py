"""The times that a runtime measures of its own kernels, which torch's profiler cannot see."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.profiler import record_function


class Kernel(NamedTuple):
    kind: str
    precision: str
    """`fp32`, `bf16` or `int8`. Empty if the runtime does not say."""
    sources: frozenset[str]
    """The names of the exported program's nodes that it computes, as far as they are known."""
    us: float


class Profiler(Protocol):
    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]: ...

    def read_times(self) -> None:
        """Keep the times of the call that was just made."""

    def kernels(self) -> list[list[Kernel]]:
        """Return those of each call so far. No call may follow."""


class Recording:
    """Runs calls in profilers of their runtimes, each within a range of torch's profiler."""

    def __init__(self) -> None:
        self._profilers: dict[int, tuple[str, Profiler, list[str]]] = {}

    def run(
        self, runtime: str, owner: object, start: Callable[[], Profiler], tensors: list[Tensor]
    ) -> Sequence[Tensor]:
        if id(owner) not in self._profilers:
            self._profilers[id(owner)] = runtime, start(), []
        _, profiler, labels = self._profilers[id(owner)]
        labels.append(f"{runtime} {id(owner):x} {len(labels)}")
        with record_function(labels[-1]):
            outputs = profiler(tensors)
        # Outside the range, or the reading would count as the runtime's own work.
        profiler.read_times()
        return outputs

    def by_range(self) -> dict[str, tuple[str, list[Kernel]]]:
        """Return the runtime and the kernels of each call, by the name of its range."""
        return {
            label: (runtime, kernels)
            for runtime, profiler, labels in self._profilers.values()
            for label, kernels in zip(labels, profiler.kernels(), strict=True)
        }


recording: Recording | None = None
"""fusebench sets this while it profiles."""
