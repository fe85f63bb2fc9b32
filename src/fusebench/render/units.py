"""Amounts in words, each in the unit that suits its size."""

_TIME_UNITS = ((120, 60, "min"), (1, 1, "s"), (1e-3, 1e-3, "ms"), (0, 1e-6, "us"))


def time_unit(seconds: float) -> tuple[float, str]:
    """Return the seconds in the unit that suits this time, and the unit's name."""
    return next((size, name) for least, size, name in _TIME_UNITS if abs(seconds) >= least)


def duration(seconds: float) -> str:
    size, name = time_unit(seconds or 1)
    value = seconds / size
    return f"{value:,.0f} {name}" if abs(value) >= 100 else f"{value:.3g} {name}"


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 call" and "1,200 calls"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
