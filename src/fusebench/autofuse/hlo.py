"""Reads from XLA's optimised HLO text how many kernels a program has, and whether any is a fusion."""

import re
from dataclasses import dataclass

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
# The opcode is the first word that follows the result's shape, and opens the operands.
_OPCODE = re.compile(r" = .*?[\]})] ([a-z][\w-]*)\(")
_CALLEE = re.compile(r"\b(?:calls|to_apply)=%?([\w.-]+)")
_FREE = frozenset({"parameter", "constant", "tuple", "get-tuple-element", "bitcast"})
_NO_ARITHMETIC = _FREE | {"broadcast", "reshape", "copy"}


@dataclass(frozen=True)
class HloSummary:
    kernels: int
    fusions: int
    """Kernels that join two or more operations. A lone one that XLA wraps in a `fusion` is not one."""


def read_hlo(text: str) -> HloSummary:
    bodies: dict[str, list[tuple[str, str]]] = {}
    body: list[tuple[str, str]] = []
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            body = bodies[header[2]] = []
            entry = header[2] if header[1] else entry
        elif line.startswith(" ") and (opcode := _OPCODE.search(line)):
            callee = _CALLEE.search(line)
            body.append((opcode[1], callee[1] if callee else ""))

    def instructions(name: str, through: tuple[str, ...]) -> list[tuple[str, str]]:
        return [
            inner
            for opcode, callee in bodies.get(name, [])
            for inner in (instructions(callee, through) if opcode in through else [(opcode, callee)])
        ]

    kernels = [call for call in instructions(entry, ("call",)) if call[0] not in _FREE]
    sizes = [
        sum(inner not in _NO_ARITHMETIC for inner, _ in instructions(callee, ("call", "fusion")))
        for opcode, callee in kernels
        if opcode == "fusion"
    ]
    return HloSummary(len(kernels), sum(size > 1 for size in sizes))
