"""Putting handles on a model, so that a call is optimised where that is right, and plain elsewhere.

The model's parameters, buffers and layers are never changed. Its changed methods are attributes of the
instances. Derived weights are attributes too, which hide the parameters only while a call runs.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .assumptions import Basis, kind_of
from .handle import Call, Conversion, Handle, observer
from .outline import Outline, pattern_of
from .patch import Patch, ThreadState, Uncopyable
from .selecting import matches, select_entries
from .streams import StreamOrder
from .watching import Watch

Place = tuple[nn.Module, str]

_GRADIENTS = "it records gradients, and the changes are for inference. Call the model under torch.no_grad()"
_IN_CALL = {"_in_call": Uncopyable("The model is running. Copy or pickle it between its calls.")}


@dataclass(eq=False)
class _Applied:
    make: Callable[[], Handle]
    handle: Handle
    basis: Basis
    calls: dict[Place, Call]
    """With the changes of the earlier handles inside."""


class Stack:
    """The handles of one model, in the order in which they go on. Each sees the earlier ones' weights."""

    def __init__(self, module: nn.Module, outline: Outline) -> None:
        self.module, self.outline = module, outline
        self.fast_calls = self.plain_calls = 0
        self.last_obstacle: str | None = None
        self._names = {layer: name for name, layer in module.named_modules()}
        # A method that trains may change the model between its calls of the layers, so those are guarded.
        entries = [
            entry for entry in outline["entries"] if entry["method"] == "forward" or not entry["gradients"]
        ]
        self._entries = select_entries(module, [(entry["layer"], entry["method"]) for entry in entries])
        self._state = {
            (layer, name) for owner, name in outline["state"] for layer in matches(module, owner).values()
        }
        self._applied: list[_Applied] = []
        self._thread = ThreadState()
        self._patches: dict[Place, Patch] = {}
        self._installed: dict[Patch, Any] = {}
        self._contexts = ExitStack()
        self._lock = threading.RLock()
        self._turn = threading.Condition(self._lock)
        self._running = 0
        self._streams = StreamOrder()
        self._is_on = self._is_shown = self._is_held = False
        self._warned: set[str] = set()
        self._select(0)

    @property
    def handles(self) -> list[Handle]:
        return [applied.handle for applied in self._applied]

    def add(self, make: Callable[[], Handle]) -> Handle:
        """Add the handle that `make` returns. It is called again whenever that handle's weights are stale."""
        with self._changing():
            self._applied.append(self._made(make, self._applied))
        return self._applied[-1].handle

    def remove(self, make: Callable[[], Handle]) -> None:
        """Take one handle off. The later ones are made anew without it."""
        with self._changing():
            for number in [at for at, applied in enumerate(self._applied) if applied.make is make]:
                del self._applied[number]
                self._remake(number)

    def reset(self) -> None:
        """Make all handles anew."""
        with self._changing():
            self._remake(0)

    def close(self) -> None:
        """Give the plain model back, and free all that the handles hold."""
        with self._changing():
            self._applied.clear()
            self._is_on = False

    def on(self, upto: int | None = None) -> None:
        """Put the first `upto` handles on, or all. Nothing is computed anew."""
        count = len(self._applied[:upto])
        if count != len(self._selected):
            self._select(count)
        self._is_on = True
        self._install()
        for applied in self._selected:
            for context in applied.handle.contexts:
                self._contexts.enter_context(context())

    def off(self) -> None:
        self._is_on = False
        self._contexts.close()
        for patch, before in self._installed.items():
            attributes = vars(patch.layer)
            # If someone has wrapped it since, it stays within their wrapper, and makes the plain call.
            if attributes.get(patch.method) is patch:
                del attributes[patch.method]
                if before is not None:
                    attributes[patch.method] = before
        self._installed.clear()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep all changes on, unguarded and also between calls, to find where a further one goes."""
        with ExitStack() as undo:
            undo.callback(setattr, self, "_is_held", False)
            undo.callback(self.off)
            self._is_held = True
            self.on()
            undo.callback(_lift, self._overlay)
            _lay(self._overlay)
            # As hooks they come before any wrapper of a finder's, which then sees what a later handle will.
            for layer, convert in self._conversions.items():
                hook = observer(lambda _, args, kwargs, convert=convert: convert(args, kwargs))
                undo.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def enter(self, patch: Patch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call that comes from outside the model."""
        if self._is_held or not self._is_on:
            return (patch.fast if self._is_held else patch.__wrapped__)(*args, **kwargs)
        may_learn = torch.is_grad_enabled() and (patch.layer, patch.method) not in self._without_gradients
        learns = self._copies and may_learn and self._needs_gradients((args, kwargs))
        if learns and patch.method != "forward":
            # Such a method may turn gradients off before it calls the layers.
            return patch.__wrapped__(*args, **kwargs)
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        fast = self._begin(not traced and (patch.is_entry or not self._copies), learns)
        try:
            self._thread.fast = fast
            return (patch.fast if fast else patch.__wrapped__)(*args, **kwargs)
        finally:
            self._thread.fast = None
            with self._lock:
                self._running -= 1
                if not self._running:
                    self._show(False)
                    self._turn.notify_all()

    def _needs_gradients(self, arguments: object) -> bool:
        given = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        return any(t.requires_grad for t in self.module.parameters()) or any(t.requires_grad for t in given)

    def _begin(self, wanted: bool, learns: bool) -> bool:
        """Decide whether a call is optimised. Calls overlap unless their weights or streams differ."""
        with self._lock:
            while True:
                # A backward pass that computes a block again must do as the forward pass did.
                if torch._C._current_graph_task_id() == -1 and self._watch.update(self._is_shown):
                    for applied in self._selected:
                        applied.handle.reset()
                obstacle = _GRADIENTS if learns else self._watch.obstacle
                fast = wanted and not obstacle
                stale = self._watch.first_stale if fast else None
                stream = self._streams.other_stream() if fast else None
                is_alike = (
                    stale is None and stream is None and self._is_shown == (fast and bool(self._overlay))
                )
                if is_alike or not self._running:
                    break
                self._turn.wait()
            if stream is not None:
                self._streams.move_to(stream)
            if wanted and obstacle:
                self._step_aside(obstacle)
            if stale is not None:
                count = len(self._selected)
                self._remake(stale)
                self._select(count)
                self._install()
            self._show(fast)
            self._running += 1
            self.fast_calls += fast
            return fast

    def _step_aside(self, obstacle: str) -> None:
        self.last_obstacle = obstacle
        self.plain_calls += 1
        if obstacle not in self._warned:
            self._warned.add(obstacle)
            advice = (
                "" if obstacle == _GRADIENTS else ". If that is to stay, remove the recipe and apply it again"
            )
            warnings.warn(f"This call runs without its optimisations: {obstacle}{advice}.", stacklevel=5)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self._thread.fast is not None:
            raise RuntimeError("The model is running. Change its optimisations between its calls.")
        with self._lock:
            self._turn.wait_for(lambda: not self._running)
            was_on = self._is_on
            self.off()
            self._is_on = was_on
            try:
                yield
            finally:
                self._select(len(self._applied))
                if self._is_on:
                    self.on()

    def _remake(self, first: int) -> None:
        remade = self._applied[:first]
        for applied in self._applied[first:]:
            remade.append(self._made(applied.make, remade))
        self._applied = remade

    def _made(self, make: Callable[[], Handle], earlier: list[_Applied]) -> _Applied:
        overlay = _overlay_of(earlier)
        _lay(overlay)
        try:
            # What is derived serves later calls, whatever their mode.
            with torch.inference_mode(False), torch.no_grad():
                handle = make()
                basis = Basis(handle, self.module, self._state)
        finally:
            _lift(overlay)
        self._require_classes(handle)
        handle.remove = partial(self.remove, make)
        calls = {place: call for applied in earlier for place, call in applied.calls.items()}
        for layer, method, around in handle.arounds:
            calls[layer, method] = around(
                calls.get((layer, method)) or self._patch((layer, method)).__wrapped__
            )
        return _Applied(make, handle, basis, calls)

    def _require_classes(self, handle: Handle) -> None:
        """A plan holds what was learnt of the layers that it replaces, such as a norm's epsilon."""
        for layer, assumed in handle.assumptions.items():
            name = self._names.get(layer)
            if (
                "settings" in assumed
                and name is not None
                and kind_of(layer) not in self.outline["classes"].get(pattern_of(name), ())
            ):
                raise LookupError(
                    f"The plan was made for a model in which {name or 'the root'} has another class or other "
                    f"settings than this {type(layer).__name__}. Tune this model."
                )

    def _patch(self, place: Place) -> Patch:
        if place not in self._patches:
            self._patches[place] = Patch(*place, self._thread, self.enter)
        return self._patches[place]

    def _select(self, count: int) -> None:
        self._selected = self._applied[:count]
        self._calls = self._selected[-1].calls if count else {}
        self._overlay = _overlay_of(self._selected)
        self._conversions = dict(
            item for applied in self._selected for item in applied.handle.conversions.items()
        )
        marked = {layer: _IN_CALL | values for layer, values in self._overlay.items()}
        laid = [(vars(layer), *item) for layer, values in marked.items() for item in values.items()]
        self._laid: list[list[Any]] = [[entry[column] for entry in laid] for column in range(3)]
        self._copies = any(applied.handle.copied for applied in self._selected)
        keeps = self._copies or any(applied.handle.keeps_buffers for applied in self._selected)
        self._streams.follow(self.module if keeps else None)
        self._without_gradients = {
            place for applied in self._selected for place in applied.handle.without_gradients
        }
        self._watch = Watch([applied.basis for applied in self._selected], marked, self._names)
        # A direct call of a layer, from another thread, must wait until its own weights show again.
        gates = (
            [*self._entries, *((layer, "forward") for layer in (*self._overlay, *self._conversions))]
            if count
            else []
        )
        self._places = dict.fromkeys([*gates, *self._calls])
        for place in self._places:
            patch = self._patch(place)
            patch.fast, patch.is_entry = self._calls.get(place, patch.__wrapped__), place in self._entries
            if place[1] == "forward" and place[0] in self._conversions:
                patch.fast = partial(_converted, self._conversions[place[0]], patch.fast)
        wanted = self._places.keys() | (self._applied[-1].calls if self._applied else {})
        for place in self._patches.keys() - wanted:
            if place[0] not in self._names or not self._applied:
                patch = self._patches.pop(place)
                patch.fast = patch.__wrapped__
                self._installed.pop(patch, None)

    def _install(self) -> None:
        for place in self._calls if self._is_held else self._places:
            patch = self._patches[place]
            if patch not in self._installed:
                self._installed[patch] = vars(patch.layer).get(patch.method)
                vars(patch.layer)[patch.method] = patch

    def _show(self, shown: bool) -> None:
        """Lay the derived weights over the layers' own, or lift them. This runs twice in every call."""
        holders, names, values = self._laid
        if shown and holders and not self._is_shown:
            self._is_shown = True
            deque(map(setitem, holders, names, values), maxlen=0)
        elif self._is_shown and not shown:
            deque(map(dict.pop, reversed(holders), reversed(names), repeat(None)), maxlen=0)
            self._is_shown = False


def _converted(convert: Conversion, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = convert(args, kwargs)
    return call(*args, **kwargs)


def _overlay_of(stack: list[_Applied]) -> dict[nn.Module, dict[str, Any]]:
    overlay: dict[nn.Module, dict[str, Any]] = {}
    for applied in stack:
        for layer, values in applied.handle.attributes.items():
            overlay.setdefault(layer, {}).update(values)
    return overlay


def _lay(overlay: dict[nn.Module, dict[str, Any]]) -> None:
    for layer, values in overlay.items():
        vars(layer).update(values)


def _lift(overlay: dict[nn.Module, dict[str, Any]]) -> None:
    for layer, values in overlay.items():
        for name in values:
            vars(layer).pop(name, None)
