"""Lists what a search can choose from, without what cannot suit this model or this device."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fusebench.benchmark.calls import Calls
from fusebench.config.tune import TuneConfig
from fusebench.measure.worker import SideFault, time_limit
from fusebench.result import Skipped
from fusebench.tune.slots import DeviceSlot
from fusebench.tune.space import Choice, choices_of, label_of
from fusebench.worker.optimizations.traits import ShapeOptions, options_class
from fusebench.worker.session import Session

logger = logging.getLogger(__name__)

_TOO_COSTLY = 1.5
_MOST_OF_THE_BUDGET = 0.2


@dataclass(frozen=True)
class Survey:
    choices: list[Choice]
    skipped: list[Skipped] = field(default_factory=list)


def survey(config: TuneConfig, slot: DeviceSlot) -> Survey:
    choices, skipped = choices_of(config, slot.bench.device.kind)
    for_text = [choice for choice in choices if choice.generates and not choice.own]
    if for_text and not _can_generate(slot):
        choices = [choice for choice in choices if choice not in for_text]
        skipped += [Skipped(name=choice.label, reason="It is for text generation.") for choice in for_text]
    types = {choice: _type_of(choice) for choice in choices}
    costs = _product_costs(config, slot, sorted({dtype for dtype in types.values() if dtype}))
    for choice, dtype in types.items():
        if dtype and (cost := costs.get(dtype, 1)) > _TOO_COSTLY:
            reason = f"Matrix products take {cost:.1f} times as long in that type here."
            skipped.append(Skipped(name=choice.label, reason=reason))
            choices.remove(choice)
    choices += _with_other_shapes(choices, slot.reference.calls)
    logger.info("The search has %d changes to choose from, and %d are ruled out", len(choices), len(skipped))
    return Survey(choices, skipped)


def _with_other_shapes(choices: list[Choice], calls: Calls) -> list[Choice]:
    """Return each compiler's first choice again, in the form that the traffic would not choose by itself.

    By itself it makes a few shapes static, and many dynamic.
    """
    if len(set(calls.traffic)) < 2:
        return []
    firsts: dict[str, dict[str, Any]] = {}
    for options in [choice.optimizations[0] for choice in choices if choice.compiles and not choice.own]:
        if issubclass(options_class(options["name"]), ShapeOptions):
            firsts.setdefault(options["name"], options)
    others = [
        options | {"shapes": "buckets" if calls.unseen_shapes else "dynamic"} for options in firsts.values()
    ]
    return [Choice(label_of(options), [options]) for options in others]


def _can_generate(slot: DeviceSlot) -> bool:
    side = slot.reference.side
    if not slot.reference.has_module:
        return False
    with slot.bench.pool.loaded(side) as worker:
        return worker.ask(Session.can_generate, side.name)


def _type_of(choice: Choice) -> str | None:
    if choice.own or choice.precision == "same":
        return None
    settings = dict(choice.optimizations[0])
    dtype: str | None = getattr(options_class(settings.pop("name"))(**settings), "dtype", None)
    return None if dtype == "fp32" else dtype


def _product_costs(config: TuneConfig, slot: DeviceSlot, dtypes: list[str]) -> dict[str, float]:
    """Time only a few products, since a whole step in an emulated type could take most of the budget."""
    side, limit_s = slot.reference.side, max(_MOST_OF_THE_BUDGET * config.tune.budget_s, 3 * slot.load_s)
    if dtypes and slot.reference.can_profile:
        with suppress(SideFault), time_limit(limit_s), slot.bench.pool.loaded(side) as worker:
            return worker.ask(Session.product_costs, side.name, dtypes)
    return {}
