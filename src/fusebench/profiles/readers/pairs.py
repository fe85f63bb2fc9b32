"""Begin and end events, joined into the complete events that they stand for."""

from collections import defaultdict

from fusebench.profiles.readers.trace_events import Args, Event
from fusebench.profiles.tables import UNKNOWN, nanoseconds


def join_pairs(halves: list[Event]) -> tuple[list[Event], list[Event]]:
    """Return the complete events, and the halves that have no partner."""
    times = nanoseconds([half.ts for half in halves]).tolist()
    whole, lone = [], []
    stacks: dict[object, list[tuple[Event, int]]] = defaultdict(list)
    for at in sorted(range(len(halves)), key=times.__getitem__):
        half, time = halves[at], times[at]
        stack = stacks[half.pid, half.tid]
        if time != UNKNOWN and half.ph == "B":
            stack.append((half, time))
        elif time == UNKNOWN or (depth := _depth_of(half.name, stack)) is None:
            lone.append(half)
        else:
            (begin, start), *never_ended = stack[depth:]
            del stack[depth:]
            lone += [event for event, _ in never_ended]
            begin.ph, begin.dur, begin.args = "X", (time - start) / 1000, _merged(begin.args, half.args)
            whole.append(begin)
    return whole, lone + [event for stack in stacks.values() for event, _ in stack]


def _depth_of(name: str, stack: list[tuple[Event, int]]) -> int | None:
    """Find which open call an end event closes.

    An end without a name closes the innermost call. One with a name survives the loss of an inner end.
    """
    nearest = range(len(stack) - 1, max(len(stack) - 1000, -1), -1)
    return next((depth for depth in nearest if name in ("", stack[depth][0].name)), None)


def _merged(first: Args | None, second: Args | None) -> Args | None:
    if first and second:
        for name in Args.__struct_fields__:
            if getattr(second, name) != getattr(Args(), name):
                setattr(first, name, getattr(second, name))
    return first or second
