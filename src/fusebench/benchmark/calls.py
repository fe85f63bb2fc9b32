"""The calls of one side whose outputs are checked: which ones are made, and what they showed."""

import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
from fusebench.worker.output_summaries import merged
from fusebench.worker.protocol import CallSpec, Examined, OutputSummary, Rounding, SideInfo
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
    """Of the quickest call, with those on the other timed inputs."""
    overwritten: list[str] = field(default_factory=list)
    """The outputs that a later call changed."""
    reused: list[str] = field(default_factory=list)
    """The outputs that lay in the same memory in every call."""
    weight_dtypes: list[str] = field(default_factory=list)
    required_inputs: int = 0
    """How many further inputs it has, apart from those of a shape that it may refuse."""
    losses: list[float] = field(default_factory=list)
    """Of a step that trains and returns its loss, call by call."""
    traffic: list[str] = field(default_factory=list)
    """The shape of each timed input that a step goes through."""
    unseen_shapes: list[str] = field(default_factory=list)


def outputs_folder(bench: Bench, side: Side) -> Path:
    return bench.work / "outputs" / safe_name(side.name)


def make_calls(bench: Bench, side: Side, worker: Worker, info: SideInfo) -> Calls:
    """Makes the checked calls. They must be the process's first, so that state is alike on both sides."""
    settings, caller = bench.config.accuracy, _Caller(worker, side, outputs_folder(bench, side))
    final = info["has_final"] and settings.final_output
    most = settings.calls or side.launcher.most_calls(info, final)
    least = settings.calls or side.definition.least_calls
    folder = Path("media", safe_name(side.name))
    first_s = caller.call(1, media=None if info["has_final"] else bench.run_dir / folder)["seconds"]
    start = time.monotonic()

    def go_on(number: int) -> bool:
        # A command has no first call that is slower than the rest.
        spent_s = time.monotonic() - start + (0 if side.launcher.has_first_call else first_s)
        affordable = (
            spent_s < _BUDGET_S and sum(reply["added_bytes"] for reply in caller.replies) < _BUDGET_BYTES
        )
        return number <= least or (number <= most and affordable)

    # The further inputs come at a fixed place, since the number of calls after them depends on the time.
    number = 2
    if settings.calls != 1 and (side.launcher.has_first_call or go_on(number)):
        caller.call(number)
        number += 1
    compiles = any(traits.get("compiles") for traits in side.traits)
    warnings = _further_inputs(caller, info, compiles)
    while number > 2 and go_on(number):
        caller.call(number)
        number += 1
    if final:
        caller.call(1, final=True, media=bench.run_dir / folder)
    media = [str(folder / file) for reply in caller.replies for file in reply["media"]]
    return _summary(caller, info, settings.ignore or (), compiles, media, warnings)


def _further_inputs(caller: "_Caller", info: SideInfo, compiles: bool) -> list[str]:
    first, warnings = max(1, len(info["traffic"])), []
    end = first + info["further_inputs"]
    for which in (*info["timed_inputs"][1:], *range(first, end)):
        optional = which >= end - info["other_shapes"]
        # Another shape would be compiled anew, which takes long and changes the code that is timed.
        if optional and compiles:
            continue
        try:
            caller.call(2, which)
        except SideFault as fault:
            if not (optional and caller.worker.alive):
                fault.reason = f"on {caller.described(2, which).label}: {fault.reason}"
                raise
            warnings.append(f"{caller.side.name} cannot take an input of another shape: {fault.reason[:200]}")
    return warnings


def _summary(
    caller: "_Caller",
    info: SideInfo,
    ignore: Sequence[str],
    compiles: bool,
    media: list[str],
    warnings: list[str],
) -> Calls:
    made = list(zip(caller.saved, caller.replies, strict=True))
    outputs = {call.label: read_outputs(call.folder, ignore) for call, _ in made if not call.final}
    plain = [outputs[call.label] for call, _ in made if call.plain]
    constant = len(plain) > 1 and all(later == plain[0] for later in plain) and largest(plain[0]) is not None
    alike = (reply for call, reply in made if call.plain or not info["traffic"])
    slow_s = max(_COMPILING_S, _COMPILING_RATIO * min(reply["seconds"] for reply in alike))
    # Watching its operators, or another shape, may undo what a step compiles by itself.
    timed = [reply for call, reply in made if call.is_timed_input]
    compiled = any(
        # Timed inputs differ in size, so a slow one says nothing.
        reply["compiled"] and not compiles if call.is_timed_input else reply["seconds"] > slow_s
        for call, reply in made[compiles:]
        if not call.final
    )
    has_side_effects = compiled or any(reply["lingers"] or reply["trains"] for reply in caller.replies)
    reused = [set(reply["reused"]) for call, reply in made[1:] if not call.final]
    return Calls(
        saved=caller.saved,
        first=merged([reply["summary"] for reply in (caller.replies[0], *timed)]),
        constant=constant,
        steady=constant and info["steps_by_probe"],
        reusable=constant and not has_side_effects and not warnings,
        distinct=len({largest(values) for values in outputs.values()}),
        lingers=any(reply["lingers"] for reply in caller.replies),
        unfinished=next((call.label for call, reply in made if reply["unfinished"]), None),
        media=media,
        warnings=warnings,
        step_s=min(reply["seconds"] for call, reply in made if call.plain)
        + sum(reply["seconds"] for reply in timed if not reply["compiled"]),
        overwritten=sorted({name for reply in caller.replies for name in reply["overwritten"]}),
        reused=sorted(set.intersection(*reused)) if reused else [],
        weight_dtypes=caller.replies[0]["weight_dtypes"],
        required_inputs=info["further_inputs"] - info["other_shapes"],
        losses=_losses([reply for call, reply in made if call.plain]),
        traffic=[info["traffic"][number] for number in info["timed_inputs"]],
        unseen_shapes=info["unseen_shapes"],
    )


def _losses(calls: Sequence[Examined]) -> list[float]:
    """Returns each call's loss, as the mean over the ranks."""
    found = [
        [
            tensor["samples"][0]
            for name, tensor in call["summary"]["outputs"].items()
            if name.partition(ON_RANK)[0] in ("output", "output.loss")
            and tensor["size"] == 1
            and not tensor["flaw"]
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
    replies: list[Examined] = field(default_factory=list)

    def described(self, number: int, which: int = 0, final: bool = False) -> SavedCall:
        name = "final" if final else f"input-{which}" if which else f"call-{number}" if number > 1 else "call"
        traffic = len(self.worker.loaded[self.side.name]["traffic"])
        return SavedCall(number, which, final, self.folder / name, traffic=traffic)

    def call(self, number: int, which: int = 0, final: bool = False, media: Path | None = None) -> Examined:
        call = self.described(number, which, final)
        spec: CallSpec = {
            "folder": str(call.folder),
            "number": number,
            "input": which,
            "final": final,
            "media": str(media) if media else None,
            "rounding": self.rounding,
        }
        if not self.saved:
            reply = self.worker.first_call(Session.examine, self.side.name, spec)
        elif final or which or self.rounding:
            reply = self.worker.ask(Session.examine, self.side.name, spec)
        else:
            reply = self.worker.later_call(Session.examine, self.side.name, spec)
        if self.side.worker_ranks > 1:
            join_outputs(call.folder)
        self.saved.append(replace(call, draws=reply["draws"], passes=reply["passes"]))
        self.replies.append(reply)
        return reply
