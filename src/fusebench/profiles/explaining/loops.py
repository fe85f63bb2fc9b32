"""Finding the steps in the profile of a whole program, which marks none."""

from pathlib import Path

import numpy as np

from fusebench.errors import InputError
from fusebench.profiles.readers.reading import select_steps
from fusebench.profiles.summary import calls_in_order
from fusebench.profiles.tables import UNKNOWN, Array, Profile, Steps, StepTrace, Table, op_keys

_MOST_STEPS = 50
# A loop is a program's step if its passes are this alike, and if one takes about as long as a step does
# without the profiler.
_REGULAR_SHARE = 0.75
_LEAST_RATIO, _USUAL_RATIO, _MOST_RATIO = 0.6, 1.1, 4


def keep_loop(profile: Profile, step_us: float, folder: Path) -> None:
    """Make each pass of the program's loop a step, and drop all that ran outside them."""
    starts, ends = _find_loop(calls_in_order(profile), step_us)
    for table in (profile.tasks, *profile.host_tables):
        at = np.searchsorted(starts, table.start_ns, "right") - 1
        table["step"] = np.where((at >= 0) & (table.start_ns < ends[at]), at, UNKNOWN)
    profile.steps = Steps(step=np.arange(len(starts)), start_ns=starts, duration_us=(ends - starts) / 1000)
    profile.step_trace = StepTrace()
    select_steps(profile, profile.steps.step.tolist(), folder)


def _find_loop(calls: Table, step_us: float) -> tuple[Array, Array]:
    """Find the loop whose pass is nearest to `step_us`. Return its later passes' starts and ends."""
    calls = calls[calls.stream == calls.stream.iloc[0]] if len(calls) else calls
    times = calls.start_ns.to_numpy()
    loops: list[tuple[float, int, int, Array, Array]] = []
    alike = calls.groupby([op_keys(calls), "shapes"], observed=True).indices
    for rows in sorted(alike.values(), key=min):
        lengths = np.diff(rows)[1:]
        regular = lengths == np.median(lengths) if len(lengths) else np.zeros(0, bool)
        if regular.any() and regular.mean() >= _REGULAR_SHARE:
            starts, ends = times[rows[1:-1]][regular], times[rows[2:]][regular]
            ratio = float(np.median(ends - starts)) / 1000 / step_us
            if _LEAST_RATIO <= ratio <= _MOST_RATIO:
                loops.append(
                    (round(abs(np.log(ratio / _USUAL_RATIO)), 1), -len(starts), len(loops), starts, ends)
                )
    if not loops:
        raise InputError(
            f"The program has no loop whose pass takes about the {step_us / 1000:,.3g} ms that it reports."
        )
    *_, starts, ends = min(loops)
    return starts[:_MOST_STEPS], ends[:_MOST_STEPS]
