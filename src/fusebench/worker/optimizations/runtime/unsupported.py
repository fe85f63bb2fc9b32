"""How an entry says that it cannot work here."""


class Unsupported(RuntimeError):
    """The machine lacks what an entry needs, or its kernel does not take the input."""
