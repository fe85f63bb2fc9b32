"""What an optimisation's `apply` returns: a record of its changes, and of what they rely on.

A handle does not touch the model. A `Stack` puts it on, and guards it. This file does not import torch, which
a step without a module may not have.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor, nn

Call = Callable[..., Any]
Around = Callable[[Call], Call]
"""Takes a layer's call as it is so far, and returns the call to make in its place."""
Conversion = Callable[[tuple[Any, ...], dict[str, Any]], tuple[tuple[Any, ...], dict[str, Any]]]

Assumption = Literal["layers", "settings", "weights", "hooks", "no hooks", "no wrapper", "eval"]
"""The first four stay as they are when the handle is made. `assumptions.py` reads each from a layer."""
OUTSIDE = "outside"
"""The count of the calls that a handle was not made for, and left to the plain code."""


class Handle:
    def __init__(self) -> None:
        self.arounds: list[tuple[Any, str, Around]] = []
        self.conversions: dict[nn.Module, Conversion] = {}
        self.attributes: dict[nn.Module, dict[str, Any]] = {}
        self.assumptions: dict[nn.Module, set[Assumption]] = {}
        self.copied: dict[nn.Module, set[str] | None] = {}
        """The names of the tensors that it has a copy of. None stands for all of a layer's."""
        self.keeps_buffers = False
        """One call uses device memory that another has written, even without a copy of the weights."""
        self.without_gradients: set[tuple[nn.Module, str]] = set()
        """The methods that turn gradients off by themselves, as `generate` does."""
        self.contexts: list[Callable[[], AbstractContextManager[object]]] = []
        """Each is entered for as long as the handle is on."""
        self.resets: list[Callable[[], object]] = []
        """Each forgets what is kept from earlier calls. They also run when an assumed layer changes."""
        self.needs_warm_up = True
        """Its first call may compile, load or pack something."""
        self.warmed: list[Callable[[], object]] = []
        """Each is called at the end of a recipe's `warm_up`, after which no call should compile."""
        self.counts: Counter[str] = Counter()
        """How often its code ran, where the calls of layers would not show that."""
        self.remove: Callable[[], None] = lambda: None
        """Takes it off the model. The stack that puts it on sets this."""

    def reset(self) -> None:
        """Forget all that is kept from earlier calls."""
        for forget in self.resets:
            forget()

    def wrap(self, layer: nn.Module | None, around: Around, method: str = "forward") -> None:
        """Put code round a layer's call, which still runs. Without a layer, it goes round the step."""
        self.arounds.append((layer, method, around))

    def convert_inputs(self, layer: nn.Module, convert: Conversion) -> None:
        """Change a layer's arguments before all else, so that a later handle can still replace its code."""
        self.conversions[layer] = convert

    def replace(self, layer: nn.Module, forward: Call, calls: Iterable[nn.Module] = ()) -> None:
        """Stand in for the code of a layer, and of all layers within it but those that `forward` `calls`."""
        called = {inner for outer in calls for inner in outer.modules()}
        skipped = [inner for inner in layer.modules() if inner not in called]
        self.wrap(layer, lambda _: forward)
        self.assume([layer], "no wrapper")
        self.assume(skipped, "layers", "settings")
        self.assume(skipped[1:], "no hooks")

    def set_weight(self, layer: nn.Module, name: str, value: Tensor) -> None:
        """Let the model's code read another tensor in place of one of a layer's. Its state keeps its own."""
        self.attributes.setdefault(layer, {})[name] = value
        self.assume([layer], "weights", "hooks")
        if (names := self.copied.setdefault(layer, set())) is not None:
            names.add(name)

    def copies(self, layers: Iterable[nn.Module]) -> None:
        """Declare that it holds something computed from these layers' own tensors.

        It is then made anew whenever one of them changes, and is left out of calls that record gradients.
        """
        for layer in layers:
            self.assume([layer], "weights", "hooks")
            self.copied[layer] = None

    def assume(self, layers: Iterable[nn.Module], *assumptions: Assumption) -> None:
        """Declare what must hold of these layers. While it does not, the plain model runs."""
        for layer in layers:
            self.assumptions.setdefault(layer, set()).update(assumptions)

    def around_step(self, step: Call) -> Call:
        """Return the step with the changes that were made for no layer."""
        for layer, _, around in self.arounds:
            step = around(step) if layer is None else step
        return step


def observer(function: Call) -> Call:
    """Mark a hook or a wrapper that only looks at calls, so that no handle steps aside for it."""
    vars(function)["only_observes"] = function
    return function
