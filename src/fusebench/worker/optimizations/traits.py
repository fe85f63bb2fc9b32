"""What an optimisation says of itself, in the `__init__.py` of its folder."""

import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Annotated, Any, Literal, NewType, TypedDict

Function = NewType("Function", str)
"""`file.py:name` or `package.module:name`."""
Share = NewType("Share", float)
"""A number above 0 and at most 1."""


class _Required(TypedDict):
    precision: Literal["same", "lower", "lossy"]


class Traits(_Required, total=False):
    tries: list[dict[str, Any]]
    """The settings that are worth trying, best guess first. By default, only the one with no option.

    They exclude each other. One that suits only some kinds of device lists them under `devices`.
    """
    ladder: tuple[str, tuple[float, ...]]
    """An option that trades quality for speed, and its values from the quickest on. A search bisects them."""
    devices: list[str]
    """The kinds of device that it suits. By default, all."""
    permanent: bool
    """It cannot be taken off again, so its side needs processes of its own. It goes on before all others."""
    order: int
    """Lower ones go on first. By default, 0."""
    conflicts: list[str]
    environment: dict[str, str]
    """Variables that its side's processes start with."""
    compiles: bool
    """It traces the step, which watching every operator would upset."""
    ahead_of_time: bool
    """What it compiles is kept, so that a new process only loads it."""
    captures: bool
    """It records the device's kernels. A process in which that has failed is not used again."""
    generates: bool
    """It is for a transformers model that generates text."""
    at_work: str
    """It decides in each call whether to change the result. This count of its handle rises when it does."""
    needs_cc: bool
    """On a CPU it needs a C compiler."""
    runtime: bool
    """It hands the model to a runtime that has its own kernels, and that chooses its own layouts."""


RUNTIME: Traits = {
    "precision": "same",
    "devices": ["cpu"],
    "order": 100,
    "conflicts": [
        *("torch_compile", "aot_inductor", "graph_replay", "static_cache"),
        # These decide in each call, which exported code cannot.
        *("step_cache", "fused_attention", "fused_rotary"),
        # The runtime chooses its own precision, layouts and kernels.
        *("autocast", "half_weights", "int8_weights", "int4_weights"),
        *("channels_last", "packed_weights", "fused_rms_norm"),
    ],
    "compiles": True,
    "ahead_of_time": True,
    "runtime": True,
}
"""What the entries for other runtimes have in common."""


@dataclass(frozen=True)
class NoOptions:
    """An option is a field of an entry's `Options`, annotated with its description. Numbers are above zero.

    The first is the one meant by the short form `name: value`.
    """


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    layers: Annotated[
        list[str] | None, "change only these layers and those within them. `*` stands for any index."
    ] = None


@dataclass(frozen=True, kw_only=True)
class ShareOptions:
    """With this option, a search that finds the entry wrong looks for the largest share that is right."""

    share: Annotated[
        Share | None,
        "lower only the layers that give this share of the time that all would save, for the least error.",
    ] = None


@dataclass(frozen=True, kw_only=True)
class ShapeOptions(LayerOptions):
    """For an entry that compiles. With traffic of several shapes, a search tries more than one value."""

    shapes: Annotated[
        Literal["static", "dynamic", "buckets"] | None,
        "compile each shape, or one code for all, or pad to a few. By default, the timed inputs decide.",
    ] = None


@cache
def catalogue() -> dict[str, Traits]:
    folders = pkgutil.iter_modules(sys.modules[__package__].__path__)
    packages = {found.name: import_module(f".{found.name}", __package__) for found in folders if found.ispkg}
    return {name: packages[name].TRAITS for name in sorted(packages) if hasattr(packages[name], "TRAITS")}


def traits_of(entry: Mapping[str, Any]) -> Traits:
    """Return the traits of an entry with its options. The options `dtype` and `int8` lower its precision."""
    traits = catalogue()[entry["name"]].copy()
    if entry.get("int8"):
        traits["precision"] = "lossy"
    elif traits["precision"] == "same" and entry.get("dtype") in ("bf16", "fp16"):
        traits["precision"] = "lower"
    return traits


def options_class(name: str) -> Any:
    return getattr(import_module(f".{name}", __package__), "Options", NoOptions)
