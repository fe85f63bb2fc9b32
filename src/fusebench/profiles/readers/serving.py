"""The step marks that vLLM and SGLang put around each pass of the model."""

import re

import numpy as np

from fusebench.profiles.tables import UNKNOWN, Profile, Steps, StepTrace, end_ns, is_timed, mapped

# SGLang names the forward mode. vLLM counts the requests in prefill, then those in decode; older versions
# count the new requests, then those seen before.
_SGLANG = re.compile(r"step\[([A-Z][A-Z_\d]*) bs=(\d{1,9})\b.*\]")
_VLLM = re.compile(
    r"execute_(?:\d+_)?(?:context|new)_(\d{1,9})(?:\(\w*\))?_(?:generation|cached)_(\d{1,9})(?:\(\w*\))?"
)
_PREFILL_MODES = ("EXTEND", "PREFILL", "SPLIT_PREFILL")


def _parse(name: str) -> tuple[str, int]:
    """Return a mark's phase and its number of requests. The phase is empty if the name is no mark."""
    if found := _SGLANG.fullmatch(name):
        return "prefill" if found[1] in _PREFILL_MODES else found[1].lower(), int(found[2])
    if found := _VLLM.fullmatch(name):
        prefills, decodes = int(found[1]), int(found[2])
        phases = ("prefill", "mixed") if prefills else ("idle", "decode")
        return phases[decodes > 0], prefills + decodes
    return "", UNKNOWN


def take_serving_marks(profile: Profile) -> None:
    """Make each pass of a server's model a step, unless the program marks longer steps of its own."""
    operators = profile.operators
    is_mark = mapped(operators.name, lambda name: bool(_parse(name)[0]), bool)
    marks = operators[is_mark].sort_values(["start_ns", "duration_us"], ascending=[True, False])
    if not is_timed(marks):
        return
    # Of nested marks, the outer one is the step.
    marks = marks[marks.start_ns >= np.append(0, np.maximum.accumulate(end_ns(marks))[:-1])]
    has_own_steps = len(profile.ranges) or 1 < len(profile.steps) <= len(marks) / 2
    # A step lasts until the next mark, so one mark alone bounds nothing.
    if has_own_steps or len(marks) < 2 or (len(profile.tasks) and not is_timed(profile.tasks)):
        return
    profile.operators = operators[~is_mark].reset_index(drop=True)
    phases, batches = zip(*map(_parse, marks.name), strict=True)
    profile.steps = Steps(
        step=np.arange(len(marks)),
        start_ns=marks.start_ns,
        duration_us=marks.duration_us,
        phase=phases,
        batch=batches,
    )
    # The profiler's own tables number other steps.
    profile.step_trace = StepTrace()
    for table in (profile.tasks, profile.transfers, profile.links):
        table["step"] = np.full(len(table), UNKNOWN)
