"""A user's factory, whose keyword arguments are the parameters."""

from fusebench.config.kind import Kind


class Python(Kind):
    origins = ("factory",)
    # Enough to show state.
    least_calls = 2
    items_advice = "set step.items_per_step"
    position = 7


KIND = Python()
