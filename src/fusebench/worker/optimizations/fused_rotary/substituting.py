"""Send the calls of a plain function elsewhere, only while a chosen layer runs.

Models define such functions inside their `forward`, where no name can be rebound. So the code is exchanged.
"""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

_NESTED = ".<locals>."


@dataclass(frozen=True)
class Located:
    holder: FunctionType
    """The function itself, or the one that defines it in each of its calls."""
    held: CodeType
    """The holder's own code."""
    code: CodeType

    def original(self) -> FunctionType:
        function = FunctionType(self.code, self.holder.__globals__)
        if self.code is self.held:
            function.__defaults__ = self.holder.__defaults__
            function.__kwdefaults__ = self.holder.__kwdefaults__
        return function

    def redirected(self, replacement: Callable[..., Any]) -> Callable[..., Any]:
        """A function of `(forward, *args, **kwargs)`, during which `replacement` takes the calls.

        Another thread may meanwhile get either, so both must give the same result.
        """
        stub = _with_constant(_stub.__code__, "replacement", replacement)
        changed = stub if self.code is self.held else _with_constant(self.held, self.code, stub)

        def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.holder.__code__ = changed
            try:
                return forward(*args, **kwargs)
            finally:
                self.holder.__code__ = self.held

        return around


def locate(source: ModuleType, name: str) -> Located:
    """`name` is a qualified name, such as `rotate` or `Attention.forward.<locals>.rotate`."""
    found = [entry for qualified, entry in replaceable(source, name.partition(".")[0]) if qualified == name]
    if len(found) != 1:
        raise LookupError(f"{source.__name__} has no function {name}; the plan was made for other code")
    return found[0]


def replaceable(source: ModuleType, top: str) -> Iterator[tuple[str, Located]]:
    """The module's function `top`, or the methods of that class, and the functions that they define."""
    for holder in _functions_behind(vars(source).get(top)):
        held, path = holder.__code__, holder.__qualname__.split(".")
        # A wrapper takes the name of what it wraps, but its code does not.
        if holder.__globals__ is not vars(source) or (path[0], path[-1]) != (top, held.co_name):
            continue
        inner = [
            (_NESTED + constant.co_name, constant)
            for constant in held.co_consts
            if isinstance(constant, CodeType)
        ]
        for rest, code in [("", held), *inner]:
            if not code.co_freevars:
                yield holder.__qualname__ + rest, Located(holder, held, code)


def _functions_behind(value: object) -> list[FunctionType]:
    """A decorator may have put a function into a closure, or into the class of a callable object."""
    waiting = [value, *vars(value if isinstance(value, type) else type(value)).values()]
    found: list[FunctionType] = []
    while waiting:
        held = waiting.pop()
        if isinstance(held, staticmethod):
            waiting.append(held.__func__)
        elif isinstance(held, FunctionType) and held not in found:
            found.append(held)
            # An empty cell refers to nothing.
            waiting += gc.get_referents(*held.__closure__ or ())
    return found


def _stub(*args: Any, **kwargs: Any) -> Any:
    target: Any = "replacement"
    return target(*args, **kwargs)


def _with_constant(code: CodeType, old: object, new: object) -> CodeType:
    return code.replace(co_consts=tuple(new if constant == old else constant for constant in code.co_consts))
