"""A model server's steps by phase. A mean over prefill and decode would only show how they were mixed."""

from fusebench.profiles import pipes, step_time
from fusebench.profiles.results import PhaseTime
from fusebench.profiles.tables import Profile, Table, is_serving, known

# The first that a capture has stands for its step. The order is fixed, so that two captures agree.
_ORDER = ("decode", "target_verify", "mixed", "prefill")


def split_phases(profile: Profile, kernels: Table) -> list[PhaseTime]:
    """Time each phase, and keep only the first in the profile's figures for a step."""
    if not is_serving(profile):
        return []
    marks = profile.steps[profile.steps.step.isin(step_time.counted_steps(profile))]
    phases = [_phase_time(name, own, profile, kernels) for name, own in marks.groupby("phase", observed=True)]
    phases.sort(key=lambda phase: (*_ORDER, phase.name).index(phase.name))
    if others := {step for phase in phases[1:] for step in phase.steps}:
        profile.left_out_steps = profile.left_out_steps | others
        profile.notes.append(
            f"Figures for a step, and advice, are those of {phases[0].name}. "
            "To see another phase in full, select its steps by number."
        )
    # A step that ends in a wait for requests would pass for one that the host holds up.
    paused = marks.step[marks.wall_us.isna() & (marks.step < profile.steps.step.max())]
    profile.step_trace = profile.step_trace[~profile.step_trace.step.isin(others)]
    profile.path = profile.path[~profile.path.step.isin({*paused, *others})]
    return phases


def _phase_time(name: str, marks: Table, profile: Profile, kernels: Table) -> PhaseTime:
    trace = profile.step_trace[profile.step_trace.step.isin(marks.step)]
    time = step_time.summed(step_time.step_times(trace))
    found = pipes.bottleneck(time, kernels[kernels.step.isin(marks.step)], profile.platform == "cpu")
    return PhaseTime(
        name=name,
        steps=marks.step.tolist(),
        batch=float(marks.batch.mean()),
        wall_us=known((trace if time else marks).wall_us.mean()),
        computing_us=time.computing_us / len(trace) if time else None,
        exposed_us=time.exposed_us / len(trace) if time else None,
        idle_us=time.idle_us / len(trace) if time else None,
        bottleneck=found.kind if found else None,
    )
