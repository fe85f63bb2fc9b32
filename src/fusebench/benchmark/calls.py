"""The calls of one side whose outputs are checked: which ones are made, and what they showed."""

import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import GetPydanticSchema

from fusebench.accuracy.outputs import SavedCall, largest, read_outputs
from fusebench.benchmark.bench import Bench
from fusebench.files import safe_name
from fusebench.measure.ranks import ON_RANK, join_outputs
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault, Worker
from fusebench.worker.protocol import Abilities, CallSpec, Examined, OutputSummary, Rounding
from fusebench.worker.session import Session

logger = logging.getLogger(__name__)

AS_IT_IS = GetPydanticSchema(lambda _, handler: handler(Any))
"""For storing one of the worker's TypedDicts, which pydantic can read only from Python 3.12 on."""

_BUDGET_S = 3.0
_BUDGET_BYTES = 128 << 20
# A call that takes this much longer than the quickest has compiled something.
_COMPILING_S = 1.0
_COMPILING_RATIO = 10


@dataclass(frozen=True)
class Calls:
    """What a side's checked calls showed. Only a reference keeps the files of `saved` after the check."""

    saved: list[SavedCall]
    first: Annotated[OutputSummary, AS_IT_IS]
    constant: bool
    """Every call on the step's own input gave the same output, and that says something."""
    steady: bool
    """And those calls are the timed step itself."""
    reusable: bool
    """It is constant, and nothing trained, went on in the background or was compiled anew."""
    distinct: int
    """How many different values the largest output took, over the calls and the further inputs."""
    lingers: bool
    unfinished: str | None
    """A call whose output changed after the step had returned it."""
    media: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    step_s: float = 0.0
    """Of the quickest call."""
    overwritten: list[str] = field(default_factory=list)
    """The outputs that a later call changed."""
    reused: list[str] = field(default_factory=list)
    """The outputs that lay in the same memory in every call."""
    weight_dtypes: list[str] = field(default_factory=list)
    required_inputs: int = 0
    """How many further inputs it has, apart from those of a shape that it may refuse."""
    losses: list[float] = field(default_factory=list)
    """Of a step that trains and returns its loss, call by call."""


def outputs_folder(bench: Bench, side: Side) -> Path:
    return bench.work / "outputs" / safe_name(side.name)


def make_calls(bench: Bench, side: Side, worker: Worker, able: Abilities) -> Calls:
    """Makes the checked calls. They must be the process's first, so that state is alike on both sides."""
    settings, caller = bench.config.accuracy, _Caller(worker, side, outputs_folder(bench, side))
    final = able["has_final"] and settings.final_output
    most = settings.calls or side.launcher.most_calls(able, final)
    least = settings.calls or side.definition.least_calls
    folder = Path("media", safe_name(side.name))
    first_s = caller.call(1, media=None if able["has_final"] else bench.run_dir / folder)["seconds"]
    start = time.monotonic()

    def go_on(number: int) -> bool:
        # A command has no first call that is slower than the rest.
        spent_s = time.monotonic() - start + (0 if side.launcher.has_first_call else first_s)
        affordable = spent_s < _BUDGET_S and sum(seen["added_bytes"] for seen in caller.seen) < _BUDGET_BYTES
        return number <= least or (number <= most and affordable)

    # The further inputs come at a fixed place, since the number of calls after them depends on the time.
    number = 2
    if settings.calls != 1 and (side.launcher.has_first_call or go_on(number)):
        caller.call(number)
        number += 1
    compiles = any(traits.get("compiles") for traits in side.traits)
    warnings = _further_inputs(caller, able, compiles)
    while number > 2 and go_on(number):
        caller.call(number)
        number += 1
    if final:
        caller.call(1, final=True, media=bench.run_dir / folder)
    media = [str(folder / file) for seen in caller.seen for file in seen["media"]]
    return _summary(caller, able, settings.ignore or (), compiles, media, warnings)


def _further_inputs(caller: "_Caller", able: Abilities, compiles: bool) -> list[str]:
    count, warnings = able["further_inputs"], []
    for which in range(1, count + 1):
        optional = which > count - able["other_shapes"]
        # Another shape would be compiled anew, which takes long and changes the code that is timed.
        if optional and compiles:
            continue
        try:
            caller.call(2, which)
        except SideFault as fault:
            if not (optional and caller.worker.alive):
                fault.reason = f"on further input {which}: {fault.reason}"
                raise
            warnings.append(f"{caller.side.name} cannot take an input of another shape: {fault.reason[:200]}")
    return warnings


def _summary(
    caller: "_Caller",
    able: Abilities,
    ignore: Sequence[str],
    compiles: bool,
    media: list[str],
    warnings: list[str],
) -> Calls:
    made = list(zip(caller.saved, caller.seen, strict=True))
    outputs = {call.label: read_outputs(call.folder, ignore) for call, _ in made if not call.final}
    plain = [outputs[call.label] for call, _ in made if call.plain]
    constant = len(plain) > 1 and all(later == plain[0] for later in plain) and largest(plain[0]) is not None
    slow_s = max(_COMPILING_S, _COMPILING_RATIO * min(seen["seconds"] for seen in caller.seen))
    # Watching its operators, or another shape, may undo what a step compiles by itself.
    compiled = any(seen["seconds"] > slow_s for call, seen in made[compiles:] if not call.final)
    has_side_effects = compiled or any(seen["lingers"] or seen["trains"] for seen in caller.seen)
    reused = [set(seen["reused"]) for call, seen in made[1:] if not call.final]
    return Calls(
        saved=caller.saved,
        first=caller.seen[0]["summary"],
        constant=constant,
        steady=constant and able["steps_by_probe"],
        reusable=constant and not has_side_effects and not warnings,
        distinct=len({largest(values) for values in outputs.values()}),
        lingers=any(seen["lingers"] for seen in caller.seen),
        unfinished=next((call.label for call, seen in made if seen["unfinished"]), None),
        media=media,
        warnings=warnings,
        step_s=min(seen["seconds"] for call, seen in made if call.plain),
        overwritten=sorted({name for seen in caller.seen for name in seen["overwritten"]}),
        reused=sorted(set.intersection(*reused)) if reused else [],
        weight_dtypes=caller.seen[0]["weight_dtypes"],
        required_inputs=able["further_inputs"] - able["other_shapes"],
        losses=_losses([seen for call, seen in made if call.plain]),
    )


def _losses(calls: Sequence[Examined]) -> list[float]:
    """Returns each call's loss, as the mean over the ranks."""
    found = [
        [
            seen["samples"][0]
            for name, seen in call["summary"]["outputs"].items()
            if name.partition(ON_RANK)[0] in ("output", "output.loss")
            and seen["size"] == 1
            and not seen["flaw"]
        ]
        for call in calls
    ]
    return (
        list(map(statistics.fmean, takewhile(bool, found))) if any(call["trains"] for call in calls) else []
    )


def replay_calls(
    worker: Worker,
    side: Side,
    calls: Sequence[SavedCall],
    folder: Path,
    rounding: Rounding | None,
    rounded_calls: int | None = None,
) -> list[SavedCall]:
    """Makes the same calls again. `rounding` applies to all of them, or to the first `rounded_calls`."""
    caller = _Caller(worker, side, folder)
    for at, call in enumerate(calls):
        caller.rounding = rounding if rounded_calls is None or at < rounded_calls else None
        caller.call(call.number, call.input, call.final)
    return caller.saved


@dataclass
class _Caller:
    worker: Worker
    side: Side
    folder: Path
    rounding: Rounding | None = None
    saved: list[SavedCall] = field(default_factory=list)
    seen: list[Examined] = field(default_factory=list)

    def call(self, number: int, which: int = 0, final: bool = False, media: Path | None = None) -> Examined:
        name = "final" if final else f"input-{which}" if which else f"call-{number}" if number > 1 else "call"
        spec: CallSpec = {
            "folder": str(self.folder / name),
            "number": number,
            "input": which,
            "final": final,
            "media": str(media) if media else None,
            "rounding": self.rounding,
        }
        if not self.saved:
            seen = self.worker.first_call(Session.examine, self.side.name, spec)
        elif final or which or self.rounding:
            seen = self.worker.ask(Session.examine, self.side.name, spec)
        else:
            seen = self.worker.later_call(Session.examine, self.side.name, spec)
        if self.side.worker_ranks > 1:
            join_outputs(self.folder / name)
        self.saved.append(SavedCall(number, which, final, self.folder / name, seen["draws"], seen["passes"]))
        self.seen.append(seen)
        return seen
