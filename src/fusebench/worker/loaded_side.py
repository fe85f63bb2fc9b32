"""One side inside a worker: a workload, and the optimisations that go on for its steps."""

import dataclasses
import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import optimizations
from .backends.base import Backend
from .errors import NotApplied
from .optimizations.finding.site import Proof, Site
from .optimizations.plans import PlanStore
from .optimizations.runtime.handle import OUTSIDE, Handle
from .optimizations.runtime.recipe import maker
from .optimizations.runtime.unsupported import Unsupported
from .optimizations.traits import catalogue, options_class, traits_of
from .protocol import Plan, Proved, RecipeCall
from .workloads.base import Call, Workload

if TYPE_CHECKING:
    from .optimizations.runtime.stack import Stack

_NEVER_RAN = "its modules were matched, but no step calls them"


@dataclass
class Optimization:
    """One entry of the catalogue, as a side has it."""

    name: str
    plan: Plan
    steps: list[RecipeCall] = field(default_factory=list)
    """The same change, as a recipe makes it."""
    handles: list[Handle] = field(default_factory=list)
    """Those that are on no stack: of a step without a module, or of a change that is permanent."""
    stacked: range = range(0)
    """The places of the others on the stack, which makes them anew when the weights change."""

    @property
    def precision(self) -> str | None:
        return self.plan.get("precision")


def in_order(options: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort optimisations as they go on."""

    def rank(entry: dict[str, Any]) -> tuple[bool, int]:
        traits = catalogue()[entry["name"]]
        return not traits.get("permanent"), traits.get("order", 0)

    return sorted(options, key=rank)


class LoadedSide:
    """Several can share one model. Outside `active`, only a permanent change shows on it."""

    def __init__(
        self,
        workload: Workload,
        backend: Backend,
        options: Sequence[dict[str, Any]],
        plans: PlanStore | None = None,
    ) -> None:
        self.workload = workload
        self.backend = backend
        self.plans = plans
        self.has_stepped = False
        self.options: list[dict[str, Any]] = []
        self.optimizations: list[Optimization] = []
        self._stack: Stack | None = None
        self._wrapped: dict[tuple[int, int], tuple[Call, Call]] = {}
        for entry in in_order(options):
            self._add(entry)
        self._step_with(workload.new_stepper())

    def _step_with(self, stepper: Call) -> None:
        self.stepper, self.call = stepper, self.wrap(stepper)
        self.step = self._over_traffic(self.call)

    def _over_traffic(self, call: Call) -> Call:
        return self.workload.inputs.in_turn(call, self.workload.inputs.timed)

    def find(self, options: dict[str, Any]) -> Plan:
        """Return the plan for one more optimisation, on top of this side's. Raises NotApplied."""
        name = options["name"]
        traits, so_far = catalogue()[name], [*self.options, options]
        with _named(name):
            if (suited := traits.get("devices")) and self.backend.device.partition(":")[0] not in suited:
                raise NotApplied(f"it is for {' or '.join(suited)}, and the device is {self.backend.device}")
            # A permanent change runs no step to be found, and each process must check it for itself.
            plans = None if traits.get("permanent") else self.plans
            if not traits.get("permanent") and self.workload.module is not None:
                self._outline()
            plan: Plan | None = plans.get(so_far) if plans else None
            if plan is None:
                with self._held():
                    plan = _finder(name).find(self._site(options), _typed(options))
                assert plan is not None
                self.has_stepped |= not traits.get("permanent")
                if plans:
                    plans.put(so_far, plan)
            return plan

    def _outline(self) -> None:
        key = [*(entry for entry in self.options if catalogue()[entry["name"]].get("permanent")), {}]
        self.workload.outline = self.workload.outline or (self.plans.get(key) if self.plans else None)
        if self.workload.outline is None:
            from .optimizations.finding.outlining import outline_of

            self.workload.outline, self.has_stepped = outline_of(self.workload), True
            if self.plans:
                self.plans.put(key, self.workload.outline)

    def _add(self, options: dict[str, Any]) -> None:
        optimization = Optimization(options["name"], self.find(options))
        apply = partial(self._apply, optimization)
        with _named(optimization.name):
            check = getattr(_finder(optimization.name), "check", lambda site, plan, apply: apply())
            check(self._site(options), optimization.plan, apply)
        self.options.append(options)
        self.optimizations.append(optimization)

    def _apply(self, optimization: Optimization, **in_this_process: Any) -> list[Handle]:
        module, plan = self.workload.module, optimization.plan
        stacks = module is not None and not catalogue()[optimization.name].get("permanent")
        if stacks and not self._stack:
            from .optimizations.runtime.stack import Stack

            assert self.workload.outline
            self._stack = Stack(module, self.workload.outline)
        first = len(self._stack.handles) if self._stack else 0
        optimization.stacked = range(first, first + stacks * len(plan["steps"]))
        for step in plan["steps"]:
            files = plan.get("files", {})
            make = maker(optimization.name, module, step | files | in_this_process)
            if self._stack and stacks:
                self._stack.add(make)
            else:
                optimization.handles.append(make())
            call: RecipeCall = {"part": optimization.name, "plan": step, "files": files}
            call["model"] = dict(self.workload.outline) if stacks and self.workload.outline else None
            call["precision"], call["imports"] = plan.get("precision"), plan.get("imports", {})
            optimization.steps.append(call)
        if not stacks:
            # A permanent change may have given the model other layers.
            self.workload.outline = None
        return self._handles(optimization)

    def _site(self, options: dict[str, Any]) -> Site:
        folder = self.plans.folder if self.plans else None
        identity = [self.plans.workload, list(self.options)] if self.plans else None
        return Site(self.workload, self.backend.device, folder, options.get("layers"), identity=identity)

    def _held(self) -> AbstractContextManager[None]:
        return self._stack.held() if self._stack else nullcontext()

    def _handles(self, optimization: Optimization) -> list[Handle]:
        stacked = self._stack.handles if self._stack else []
        return [*optimization.handles, *(stacked[number] for number in optimization.stacked)]

    def rewind(self) -> bool:
        """Go back to the first step. False if the workload has but one stepper, whose state is its own."""
        stepper, before = self.workload.new_stepper(), self.stepper
        self._step_with(stepper)
        return stepper is not before

    def wrap(self, call: Call, upto: int | None = None) -> Call:
        """Wrap each call once, so that a wrapper with side effects is checked as it is timed."""
        for at, optimization in enumerate(self.optimizations[:upto]):
            if (at, id(call)) not in self._wrapped:
                wrapped = call
                with _named(optimization.name):
                    for handle in optimization.handles:
                        wrapped = handle.around_step(wrapped)
                # The call is kept alive, so that no other can take its id.
                self._wrapped[at, id(call)] = call, wrapped
            _, call = self._wrapped[at, id(call)]
        return call

    @contextmanager
    def active(self, upto: int | None = None) -> Iterator[None]:
        """Have the first `upto` optimisations on, or all. This only swaps attributes."""
        self._switch(upto)
        try:
            yield
        finally:
            if self._stack:
                self._stack.off()

    @contextmanager
    def lowered_throughout(self) -> Iterator[None]:
        """Raise NotApplied if the model's calls in the block escaped a change of its precision."""
        stack = self._stack
        if not stack or all(traits_of(options)["precision"] == "same" for options in self.options):
            yield
            return

        def counts() -> tuple[int, int, int]:
            return (
                stack.fast_calls,
                stack.plain_calls,
                sum(handle.counts[OUTSIDE] for handle in stack.handles),
            )

        before, worked = counts(), self._work_done()
        yield
        fast, plain, outside = (now > then for now, then in zip(counts(), before, strict=True))
        if plain:
            raise NotApplied(f"the plain model ran, since {stack.last_obstacle}")
        idle = any(now == then for now, then in zip(self._work_done(), worked, strict=True))
        if outside or idle or not fast:
            raise NotApplied(
                "the plain model ran. Call it as the step does: by the same method, with the same "
                "arguments, and with sizes like those of the timed inputs"
            )

    def _work_done(self) -> list[int]:
        """Count the work of each entry that may leave a call as it is."""

        def count(optimization: Optimization, name: str) -> int:
            return sum(handle.counts[name] for handle in self._handles(optimization))

        # A compiled decoding step counts nothing within it, so its own steps stand for its narrow layers.
        decoded = sum(count(entry, "steps") for entry in self.optimizations if entry.name == "static_cache")
        return [
            decoded + count(entry, name)
            for entry in self.optimizations
            if (name := catalogue()[entry.name].get("at_work"))
        ]

    def _switch(self, upto: int | None) -> None:
        if self._stack:
            self._stack.off()
            self._stack.on(sum(len(optimization.stacked) for optimization in self.optimizations[:upto]))

    def close(self) -> None:
        """Free the derived weights, the graphs and the compiled code. The side is then the plain one."""
        if self._stack:
            self._stack.close()
        self._stack, self.options, self.optimizations = None, [], []
        self._wrapped.clear()
        self._step_with(self.stepper)
        gc.collect()

    def prove(self) -> list[Proved]:
        """Count each optimisation's calls in a step, without the later ones, which may compile it away."""
        return [self._proved(upto) for upto in range(1, len(self.options) + 1)]

    def _proved(self, upto: int) -> Proved:
        optimization, options, stack = self.optimizations[upto - 1], self.options[upto - 1], self._stack
        plan, finder = optimization.plan, _finder(optimization.name)
        with self._held():
            targets = [self.workload.module.get_submodule(name) for name in plan["targets"]]
        step, without = (
            self._over_traffic(self.wrap(self.workload.new_stepper(), count)) for count in (upto, upto - 1)
        )

        def step_without() -> object:
            self._switch(upto - 1)
            try:
                return without()
            finally:
                self._switch(upto)

        def counted(name: str) -> int:
            return sum(handle.counts[name] for handle in self._handles(optimization))

        proof = Proof(step, step_without, self._site(options), _typed(options), targets, counted)
        fast_calls = stack.fast_calls if stack else 0
        with _named(optimization.name):
            with self.active(upto):
                calls: int | None = (
                    finder.count(proof) if hasattr(finder, "count") else proof.calls_of(targets)
                )
            if stack and optimization.stacked and stack.last_obstacle and stack.fast_calls == fast_calls:
                raise NotApplied(f"the plain model ran, since {stack.last_obstacle}")
            if calls == 0:
                raise NotApplied(getattr(finder, "NEVER_RAN", _NEVER_RAN))
        return {
            "name": optimization.name,
            "modules_matched": plan.get("matched", len(targets)),
            "calls_per_step": calls,
            "refused": plan["refused"],
            "shapes": _shapes_in(plan),
            "remark": finder.remark(proof) if hasattr(finder, "remark") else "",
        }


def _shapes_in(plan: Plan) -> str | None:
    """Describe the first tensor of each form that a plan compiles."""

    def size(form: dict[str, Any], name: Any) -> str:
        low, high = form["ranges"].get(name, (name, name))
        return f"{low} to {high}" if low < high else str(low)

    forms = [form for step in plan["steps"] for form in step.get("forms", ()) if form["shapes"]]
    shapes = dict.fromkeys(f"({', '.join(size(form, name) for name in form['shapes'][0])})" for form in forms)
    padded = any(step.get("buckets") for step in plan["steps"])
    kind = "buckets" if padded else "dynamic" if any(form["ranges"] for form in forms) else "static"
    return f"{kind}: {', '.join(shapes)}" if shapes else None


def _finder(name: str) -> ModuleType:
    return import_module(f".{name}.find", optimizations.__name__)


def _typed(options: dict[str, Any]) -> Any:
    # A config has a key for the options of every entry, with None for those that are not set.
    kind = options_class(options["name"])
    given = {option.name: options.get(option.name) for option in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in given.items() if value is not None})


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except (NotApplied, Unsupported) as error:
        raise NotApplied(f"{name}: {error}") from None
