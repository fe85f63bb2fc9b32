"""A fused operator, and what was found about it, in the same terms for both engines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from fusebench.errors import InputError, suggest
from fusebench.measure.statistics import Estimate
from fusebench.result import Verdict

DISABLED = "autofuse_disabled"
ENABLED = "autofuse_enabled"
SIDES = (DISABLED, ENABLED)
WHOLE_MODEL = "whole model"


class OperatorError(Exception):
    """One operator cannot be measured. The message is its reason; the other operators go on."""


@dataclass(frozen=True)
class Node:
    """One node of the subgraph that an operator stands for."""

    name: str
    type: str
    producers: Sequence[str] = ()
    role: Literal["input", "operator", "output"] = "operator"
    tensor: str = ""
    """For an input or output: its dtype and shape."""


@dataclass(frozen=True)
class Operator:
    name: str
    nodes: Sequence[Node] = ()


@dataclass(frozen=True)
class Timing:
    """One call of one operator, on one side."""

    duration_us: float
    kernels: int | None = None
    pipes_us: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    """The fused output against the unfused one."""

    accuracy: Literal["passed", "failed", "not_checked"] = "not_checked"
    reason: str = ""
    relative_l2: float | None = None
    max_abs_error: float | None = None


@dataclass(frozen=True)
class Finding:
    operator: Operator
    verdict: Verdict | None
    """None for an operator that has no kernel, and so nothing to compare."""
    reason: str
    gain: Estimate | None = None
    disabled: Timing | None = None
    enabled: Timing | None = None
    check: Check = Check()


def side_order(number: int) -> tuple[str, ...]:
    """Return the order of the sides in a pass. It alternates, so that drift falls on both alike."""
    return SIDES if number % 2 == 0 else SIDES[::-1]


def chosen_names(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the names that the config's `operators` selects."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(
                f"operators: '{pattern}' matches no fused operator. {suggest(pattern, names[:50])}"
            )
    return [name for name in names if not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)]
