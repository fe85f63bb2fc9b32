"""Finding where fused_rotary goes."""

import gc
import inspect
import json
import sys
from collections import defaultdict
from itertools import product
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import NotApplied
from ...protocol import Plan
from ..finding.findings import Settings
from ..finding.inline_trials import count_fused, running_layers, sentences, try_steps
from ..finding.places import shortened
from ..finding.site import Proof, Site
from ..finding.trials import draw
from ..runtime.inline import agree, is_plain
from ..traits import LayerOptions
from .apply import STATEFUL, Rotation, apply
from .kernel import halves
from .substituting import Located, replaceable

_NOT_THE_MODEL = ("torch", "torch_npu", __name__.partition(".")[0])
_IRREGULAR = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_SAMPLE = 4


def find(site: Site, options: LayerOptions) -> Plan:
    root, before = site.module, sys.getprofile()
    with running_layers(root) as running:
        watch = _Watch(root, running)
        sys.setprofile(watch.event)
        try:
            site.probe()
        finally:
            sys.setprofile(before)
    if not (watch.found or watch.reasons):
        raise NotApplied(
            "no function that a layer calls returns its input with every pair of elements turned"
        )

    allowed = set(site.allowed.values())
    found = {name: settings for name, settings in watch.found.items() if name in allowed}
    passed, reasons = [], watch.reasons
    if found:
        tried = try_steps(site, "rotary", apply, _steps(root, found), list(found))
        passed, reasons = tried.passed(), reasons | tried.left_alone(list(found), "it did not run again")
    refused = sentences(root, {name: why for name, why in reasons.items() if name not in passed})
    if not passed:
        raise NotApplied(" ".join(refused[:3]) or "none of the chosen layers has a rotation")
    steps = _steps(root, {name: watch.found[name] for name in passed})
    return {"steps": steps, "targets": passed, "refused": refused}


def count(proof: Proof) -> int:
    return count_fused("rotary", proof.step)


def _steps(root: nn.Module, found: dict[str, list[Settings]]) -> list[Settings]:
    layers = defaultdict(list)
    for name, all_settings in found.items():
        for settings in all_settings:
            layers[json.dumps(settings)].append(name)
    return [{"layers": shortened(root, names), **json.loads(settings)} for settings, names in layers.items()]


class _Watch:
    """Looks at the first call of each function in each layer. Of nested rotations it takes the innermost."""

    def __init__(self, root: nn.Module, running: list[str]) -> None:
        self._root, self._running = root, running
        self._open: dict[FrameType, tuple[dict[str, Any], int]] = {}
        self._seen: set[tuple[int, str]] = set()
        self._judged: dict[tuple[int, str], tuple[Settings | str, CodeType]] = {}
        self._outcomes: list[Settings | str] = []
        self.found: dict[str, list[Settings]] = defaultdict(list)
        self.reasons: dict[str, str] = {}

    def event(self, frame: FrameType, event: str, returned: Any) -> None:
        if event == "call" and self._running:
            self._called(frame)
        elif event == "return" and frame in self._open:
            given, earlier = self._open.pop(frame)
            inner = self._outcomes[earlier:]
            if all(isinstance(outcome, str) for outcome in inner) and (
                turn := _turn_between(given, returned)
            ):
                self._note(frame, given, turn, explained=bool(inner))

    def _called(self, frame: FrameType) -> None:
        code = frame.f_code
        place = id(code), self._running[-1]
        if place in self._seen or frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_MODEL:
            return
        self._seen.add(place)
        names, values = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], frame.f_locals
        given = {name: values[name] for name in names if name in values}
        # With one argument and no closure it has no angles, like the half turn that a rotation is made of.
        if (len(given) > 1 or code.co_freevars) and any(map(_may_be_turned, given.values())):
            self._open[frame] = given, len(self._outcomes)

    def _note(self, frame: FrameType, given: dict[str, Any], turn: Settings, explained: bool) -> None:
        layer, source = self._running[-1], frame.f_globals["__name__"]
        key = id(frame.f_code), json.dumps(turn)
        if key not in self._judged:
            self._judged[key] = _judged(sys.modules.get(source), frame.f_code, given, turn), frame.f_code
        outcome = self._judged[key][0]
        self._outcomes.append(outcome)
        if isinstance(outcome, str):
            self.reasons |= {} if explained else {layer: outcome}
            return
        elsewhere = source != type(self._root.get_submodule(layer)).__module__
        self.found[layer].append(outcome | ({"defined_in": source} if elsewhere else {}))


def _may_be_turned(x: Any) -> bool:
    return is_plain(x) and x.is_floating_point() and x.dim() > 1 and x.numel() > 0


def _turn_between(given: dict[str, Any], returned: Any) -> Settings | None:
    """Return which arguments were turned into the outputs, and how their elements pair up."""
    outputs = returned if isinstance(returned, tuple | list) else [returned]
    if not outputs or not all(map(_may_be_turned, outputs)):
        return None
    inputs = {name: x for name, x in given.items() if _may_be_turned(x)}
    for axis, pairs in product((-1, -2), ("half", "interleave")):
        rotates = [
            next((name for name, x in inputs.items() if _is_turned(x, y, axis, pairs)), None) for y in outputs
        ]
        if None not in rotates and len(set(rotates)) == len(rotates):
            return {"rotates": rotates, "pairs": pairs, **({"axis": axis} if axis != -1 else {})}
    return None


@torch.no_grad()
def _is_turned(x: Tensor, y: Tensor, axis: int, pairs: str) -> bool:
    """Return whether the pairs have moved far, and kept their lengths but for one common factor."""
    if x.shape != y.shape or x.device != y.device or x.shape[axis] % 2 or x is y:
        return False
    # The last places have the largest angles.
    corner = (slice(-_SAMPLE, None),) * (x.dim() - 1)
    x, y = (tensor.movedim(axis, -1)[corner].float().cpu() for tensor in (x, y))
    x = x * (y.norm() / x.norm())
    moved, stretched = (
        (y - x).norm(),
        (torch.hypot(*halves(y, pairs)) - torch.hypot(*halves(x, pairs))).norm(),
    )
    return bool(moved > 0.02 * y.norm() and stretched < 0.1 * moved)


def _judged(
    source: ModuleType | None, code: CodeType, given: dict[str, Any], turn: Settings
) -> Settings | str:
    if code.co_freevars or any(isinstance(argument, nn.Module) for argument in given.values()):
        return STATEFUL
    name, located = _named(source, code)
    if not located or code.co_flags & _IRREGULAR or code.co_posonlyargcount or _loses_defaults(located):
        return f"its function `{code.co_name}` is defined in a way that cannot be replaced"
    original = located.original()
    rotation = Rotation(original, turn["rotates"], turn["pairs"], turn.get("axis", -1))
    form = rotation.form_for(given)
    if isinstance(form, str):
        return form
    # Large, to show any clipping, and of both signs, which real inputs need not be.
    drawn = {
        key: torch.empty_like(given[key]).copy_(1000 * draw(given[key].shape)) for key in turn["rotates"]
    }
    with torch.no_grad():
        actual, expected = rotation.fused(form, given | drawn), original(**given | drawn)
    results = zip(
        actual, [expected] if isinstance(expected, Tensor) else expected, drawn.values(), strict=True
    )
    if not all(agree(ours, theirs, x.dtype) for ours, theirs, x in results):
        return "on drawn inputs its function does more than turn pairs"
    return {"function": name, **turn}


def _named(source: ModuleType | None, code: CodeType) -> tuple[str, Located | None]:
    """Find the function by a name that is its alone."""
    functions = [entry for top in list(vars(source)) for entry in replaceable(source, top)] if source else []
    names = [name for name, _ in functions]
    return next(
        (entry for entry in functions if entry[1].code is code and names.count(entry[0]) == 1), ("", None)
    )


def _loses_defaults(located: Located) -> bool:
    """Those of a nested function are not in its code. It is still alive, as its caller has not returned."""
    if located.code is located.held:
        return False
    alive = (function for function in gc.get_referrers(located.code) if isinstance(function, FunctionType))
    return any(function.__defaults__ or function.__kwdefaults__ for function in alive)
