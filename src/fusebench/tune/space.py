"""What a search can choose from: the catalogue's entries with their settings, and the user's own variants."""

import math
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fusebench.config.tune import TuneConfig
from fusebench.config.validation import validate
from fusebench.config.variant import Variant
from fusebench.config.workload import merged
from fusebench.files import plain, to_json
from fusebench.result import Skipped
from fusebench.worker.optimizations.traits import RUNTIME, Traits, catalogue, options_class, traits_of

_ALLOWED = {
    "same_precision": ("same",),
    "lower_precision": ("same", "lower"),
    "lossy": ("same", "lower", "lossy"),
}
_CHANGES = {"lower": "lowers the precision", "lossy": "is lossy"}
_NOT_IN_A_RECIPE = ("params", "factory", "patches", "ref")
# The first steps are small, since a few layers often make most of the error.
_SHARES = (0.97, 0.9, 0.8, 0.7, 0.55, 0.4, 0.25)
_STEPS_LEFT = (0.12, 0.16, 0.2, 0.26, 0.34, 0.42, 0.5, 0.6, 0.7, 0.8)
_FIRST_STEPS_LEFT = 0.34


@dataclass(frozen=True, order=True)
class Choice:
    """One change that a candidate has or lacks."""

    label: str
    optimizations: Sequence[dict[str, Any]] = field(default=(), compare=False)
    env: Mapping[str, str] = field(default_factory=dict, compare=False)
    own: bool = field(default=False, compare=False)
    """It is not from the catalogue: one of the config's variants, from its space, or fewer steps."""
    params: Mapping[str, Any] = field(default_factory=dict, compare=False)
    args: Sequence[str] = field(default=(), compare=False)
    """Added to the end of the `args` in `params`, which are then the workload's own."""
    axis: str = field(default="", compare=False)
    """With `args`: a candidate has one choice for each."""
    full_steps: int = field(default=0, compare=False)
    """If its `params` take fewer denoising steps: the baseline's."""

    @cached_property
    def traits(self) -> list[Traits]:
        return list(map(traits_of, self.optimizations))

    @cached_property
    def compiles(self) -> bool:
        return any(traits.get("compiles") for traits in self.traits)

    @cached_property
    def generates(self) -> bool:
        return any(traits.get("generates") for traits in self.traits)

    @cached_property
    def is_runtime(self) -> bool:
        return any(traits.get("runtime") for traits in self.traits)

    @cached_property
    def is_outer(self) -> bool:
        """It goes round a compiler or a runtime, which cannot make this change and needs no new build."""
        return any(traits.get("order", 0) > RUNTIME["order"] for traits in self.traits)

    @cached_property
    def ladder(self) -> list["Choice"]:
        """The same change ever more mildly, such as on fewer layers. Empty if it has no such setting."""
        if self.full_steps:
            counts = dict.fromkeys(_fewer(self.full_steps, share) for share in _STEPS_LEFT)
            return [_with_steps(count, self.full_steps, self.params) for count in counts]
        # A runtime has one floating-point type for all its layers.
        if self.own or self.precision == "same" or (self.is_runtime and self.precision == "lower"):
            return []
        (entry,), (traits,) = self.optimizations, self.traits
        has_share = hasattr(options_class(entry["name"]), "share")
        option, values = traits.get("ladder") or ("share", (None, *_SHARES) if has_share else ())
        entries = [written(entry | {option: value}) for value in values]
        return [Choice(label_of(entry), [entry]) for entry in entries]

    @cached_property
    def calls_left(self) -> float:
        """The share of the model's calls that it still makes, where that is known beforehand."""
        if self.full_steps:
            return float(self.params["steps"] / self.full_steps)
        return math.prod(1 - min(entry.get("skip") or 0, 0.99) for entry in self.optimizations)

    @cached_property
    def starts_slowly(self) -> bool:
        """Every new process compiles it again."""
        return any(traits.get("compiles") and not traits.get("ahead_of_time") for traits in self.traits)

    @cached_property
    def needs_own_process(self) -> bool:
        return bool(self.env or self.params) or any(traits.get("permanent") for traits in self.traits)

    @cached_property
    def precision(self) -> str:
        if self.full_steps:
            return "lossy"
        return max(["same", *(traits["precision"] for traits in self.traits)], key=_ALLOWED["lossy"].index)

    @cached_property
    def kind(self) -> str:
        """The search expects about as much from all choices of one kind, and tries some of each kind."""
        if self.full_steps:
            return "fewer steps"
        if self.is_runtime:
            return "lossy runtime" if self.precision == "lossy" else "runtime"
        if self.compiles:
            return "decoder" if self.generates else "compiler"
        if self.precision != "same":
            return self.precision
        if self.generates:
            return "drafts"
        if self.own:
            return "own"
        if any(traits.get("captures") for traits in self.traits):
            return "replay"
        if self.is_outer:
            return "outer"
        return "setting" if self.needs_own_process else "rewrite"

    def excludes(self, other: "Choice") -> bool:
        # Two of the user's functions can go together, but not two settings of one entry.
        same = self.names & other.names - {"python"}
        clash = self._conflicts & other.names or other._conflicts & self.names
        if max(self.calls_left, other.calls_left) < 1:
            return True
        return bool(same or clash or self._settings & other._settings or (self.compiles and other.compiles))

    @cached_property
    def _settings(self) -> set[tuple[str, str]]:
        own = [("args", self.axis)] if self.args else [("params", key) for key in self.params]
        return {*own, *(("env", name) for name in self.env)}

    @cached_property
    def names(self) -> set[str]:
        return {entry["name"] for entry in self.optimizations}

    @cached_property
    def _conflicts(self) -> set[str]:
        return {name for traits in self.traits for name in traits.get("conflicts", ())}


Candidate = frozenset[Choice]
NOTHING: Candidate = frozenset()


def with_choice(candidate: Candidate, choice: Choice) -> Candidate:
    """Add a choice, in place of whatever it cannot go with."""
    return frozenset({choice, *(other for other in candidate if not other.excludes(choice))})


def compiles(candidate: Candidate) -> bool:
    return any(choice.compiles for choice in candidate)


def outer_of(candidate: Candidate) -> Candidate:
    return frozenset(choice for choice in candidate if choice.is_outer)


def is_lossy(candidate: Candidate) -> bool:
    return any(choice.precision == "lossy" for choice in candidate)


def labels_of(candidate: Candidate) -> list[str]:
    return sorted(choice.label for choice in candidate)


def choices_of(config: TuneConfig, device_kind: str) -> tuple[list[Choice], list[Skipped]]:
    """Return what the config and the kind of device allow, and the reason for each of the others."""
    choices, skipped = [], []
    for choice, why in (
        *_own(config),
        *((choice, "") for choice in _of_the_space(config)),
        *_catalogued(config, device_kind),
        *((choice, "") for choice in _with_fewer_steps(config)),
    ):
        if not why and choice.precision not in _ALLOWED[config.tune.allow]:
            why = f"It {_CHANGES[choice.precision]}, and tune.allow is {config.tune.allow}."
        if why:
            skipped.append(Skipped(name=choice.label, reason=why))
        else:
            choices.append(choice)
    return choices, skipped


def _own(config: TuneConfig) -> Iterator[tuple[Choice, str]]:
    usual = [[options] for name in catalogue() for options in _tries(name, None)]
    holds_params = config.tune.space is not None or not config.workload.definition.has_model
    for variant in config.variants:
        optimizations = list(map(written, variant.optimizations))
        is_usual = optimizations in usual and not (variant.env or (variant.params and holds_params))
        if variant.is_control or (is_usual and config.tune.only is None):
            continue
        kept_out = [key for key in _NOT_IN_A_RECIPE if getattr(variant, key)]
        kept_out = [key for key in kept_out if not (key == "params" and holds_params)]
        why = f"A recipe cannot hold its {' or '.join(kept_out)}." if kept_out else ""
        yield (
            Choice(f"variant {variant.name}", optimizations, variant.env, own=True, params=variant.params),
            why,
        )


def _of_the_space(config: TuneConfig) -> Iterator[Choice]:
    """Yield each value once, unless the baseline has it."""
    if not (space := config.tune.space):
        return
    workload = config.workload
    known = workload.definition.complete(workload.params)
    found = [
        Choice(f"{key}={to_json(value)}", own=True, params={key: value})
        for key, values in space.params.items()
        for value in values
        if key not in known or value != known[key]
    ]
    found += [
        Choice(f"{name}={value}", env={name: value}, own=True)
        for name, values in space.env.items()
        for value in values
        if value != workload.env.get(name, os.environ.get(name))
    ]
    for axis, alternatives in space.alternatives().items():
        line = [*(known.get("command") or ()), *known.get("args", ())]
        places = [at for at, words in enumerate(alternatives) if _is_in_force(words, line)]
        # The value that is furthest from the baseline's shows best whether the flag matters.
        ordered = sorted(enumerate(alternatives), key=lambda item: -abs(item[0] - places[0]) if places else 0)
        found += [
            Choice(shlex.join(words), own=True, params={"args": known["args"]}, args=words, axis=axis)
            for at, words in ordered
            if at not in places
        ]
    yield from dict.fromkeys(found)


def _with_fewer_steps(config: TuneConfig) -> Iterator[Choice]:
    """Yield the plain rivals of a lossy change. `tune.only` leaves them out."""
    # The user's scores are taken of the module, and cannot see the number of steps.
    if config.accuracy.evaluate and not config.accuracy.model_copy(update={"evaluate": None}).has_limits:
        return
    kind = config.workload.definition
    params = kind.complete(config.workload.params)
    for others in kind.with_fewer_steps(params) if config.tune.only is None else ():
        if (count := _fewer(params["steps"], _FIRST_STEPS_LEFT)) < params["steps"]:
            yield _with_steps(count, params["steps"], others)


def _fewer(steps: int, share: float) -> int:
    return max(1, min(round(steps * share), steps - 1))


def _with_steps(count: int, full_steps: int, params: Mapping[str, Any]) -> Choice:
    others = [str(value) for key, value in params.items() if key != "steps"]
    label = " of ".join([f"{count} step{'s' * (count > 1)}", *others])
    return Choice(label, own=True, params={**params, "steps": count}, full_steps=full_steps)


def _is_in_force(words: list[str], line: list[str]) -> bool:
    """Of a flag that is given twice, the last counts."""
    last = max((at for at, word in enumerate(line) if word == words[0]), default=len(line))
    return line[last : last + len(words)] == words


def _catalogued(config: TuneConfig, device_kind: str) -> Iterator[tuple[Choice, str]]:
    settings, holds_model = config.tune, config.workload.definition.has_model
    for name, traits in catalogue().items():
        if name in settings.skip or (settings.only is not None and name not in settings.only):
            continue
        devices = traits.get("devices", [device_kind])
        for options in _tries(name, device_kind):
            label = label_of(options)
            if device_kind not in devices:
                yield Choice(label), f"It is for {' or '.join(devices)}."
            elif holds_model:
                yield Choice(label, [options]), ""
            elif traits.get("environment"):
                yield Choice(label, env=traits["environment"]), ""
    for count in dict.fromkeys(settings.threads if holds_model else ()):
        options = {"name": "threads", "count": count}
        yield Choice(label_of(options), [options]), "" if device_kind == "cpu" else "It is for cpu."


def _tries(name: str, device_kind: str | None) -> Iterator[dict[str, Any]]:
    for settings in catalogue()[name].get("tries", [{}]):
        options: dict[str, Any] = {"name": name, **settings}
        if device_kind in options.pop("devices", [device_kind]):
            yield options


def written(optimization: object) -> dict[str, Any]:
    """Return an optimisation as a person would write it, without the options that are not set."""
    return {key: value for key, value in plain(optimization).items() if value not in (None, {})}


def label_of(options: Mapping[str, Any]) -> str:
    values = [
        key if value is True else str(value) if isinstance(value, str) else f"{key} {value}"
        for key, value in options.items()
        if key != "name"
    ]
    return f"{options['name']} ({', '.join(values)})" if values else str(options["name"])


def in_order(choices: Iterable[Choice]) -> list[Choice]:
    """Sort choices in the order in which they go on."""
    return sorted(
        choices, key=lambda choice: ([traits.get("order", 0) for traits in choice.traits], choice.label)
    )


def variant_of(name: str, choices: Iterable[Choice]) -> Variant:
    ordered = in_order(choices)
    data: dict[str, Any] = {
        "name": name,
        "optimizations": [entry for choice in ordered for entry in choice.optimizations],
        "env": {key: value for choice in ordered for key, value in choice.env.items()},
        "params": _params_of(ordered),
    }
    if any(choice.precision == "lossy" for choice in ordered):
        data["accuracy"] = {"closeness": False}
    return validate(Variant, data, check_files=False)


def _params_of(choices: Sequence[Choice]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    # A variant's own args take the place of the workload's, and the space's are added to either.
    for choice in sorted(choices, key=lambda choice: not choice.args):
        params = merged(params, dict(choice.params))
    added = [word for choice in choices for word in choice.args]
    return params | {"args": [*params["args"], *added]} if added else params


def name_of(choices: Iterable[Choice]) -> str:
    return " + ".join(choice.label for choice in in_order(choices))


def environment_of(choices: Iterable[Choice]) -> dict[str, str]:
    """Return the variables that must be set before the process starts."""
    environment: dict[str, str] = {}
    for choice in choices:
        for traits in choice.traits:
            environment |= traits.get("environment", {})
        environment |= choice.env
    return environment
