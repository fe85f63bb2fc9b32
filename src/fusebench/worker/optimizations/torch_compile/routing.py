"""Decides for each call whether torch may compile for it, may only use what it has, or is left out."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.handle import Call
from ..runtime.shapes import Form, sizes_in, warn_outside
from ..runtime.structure import Structure, name_of, split_call
from ..runtime.unsupported import Unsupported
from .settings import no_compiling


class Router:
    """With `forms`, their dimensions are dynamic from the start, and static ones serve only their shapes.

    Once it is warm, a call that differs from the compiled ones only by its sizes never compiles.
    """

    def __init__(self, plain: Call, compiled: Call, forms: Sequence[Form], counts: Counter[str]) -> None:
        self._plain, self._compiled, self._forms, self._counts = plain, compiled, forms, counts
        self._compiled_for: dict[str, list[object]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_warm = self._counts["warmed"] > 0
        found = _split(args, kwargs) if self._forms or is_warm else None
        if found is None:
            return self._compiling(args, kwargs)
        (inputs, tensors), name = found, name_of(found[0])
        alike = [form for form in self._forms if form["name"] == name]
        form = next((form for form in alike if sizes_in(form, inputs.shapes) is not None), None)
        if alike and not form and not any(other["ranges"] for other in alike):
            warn_outside("torch_compile")
            return self._plain(*args, **kwargs)
        if torch.is_inference_mode_enabled() or (form and form["ranges"]):
            args, kwargs = inputs.filled(map(_prepared, tensors, form["shapes"] if form else inputs.shapes))
        if is_warm and inputs.shapes not in self._compiled_for.get(name, [inputs.shapes]):
            return self._without_compiling(args, kwargs)
        return self._compiling(args, kwargs)

    def _compiling(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = self._counts["compilations"]
        output = self._compiled(*args, **kwargs)
        if self._counts["compilations"] > before and (found := _split(args, kwargs)):
            self._compiled_for.setdefault(name_of(found[0]), []).append(found[0].shapes)
        return output

    def _without_compiling(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = self._counts["graphs"]
        with no_compiling():
            output = self._compiled(*args, **kwargs)
        if self._counts["graphs"] == before:
            warn_outside("torch_compile")
        return output


def note_compilation(counts: Counter[str]) -> None:
    counts["compilations"] += 1
    if counts["warmed"]:
        warnings.warn("This call is unlike those of warm_up, so torch_compile compiles again.", stacklevel=1)


def _split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Structure, list[Tensor]] | None:
    try:
        return split_call(args, kwargs)
    except Unsupported:
        return None


def _prepared(tensor: Tensor, pattern: Sequence[object]) -> Tensor:
    """Return the tensor with its varying axes marked."""
    if torch.is_inference_mode_enabled() and not tensor.is_inference() and _is_plain(tensor):
        # Otherwise torch compiles once for tensors that were made in this mode, and once for the others.
        tensor = tensor.new_empty(0).set_(tensor)  # type: ignore[call-overload]
    axes = [axis for axis, size in enumerate(pattern) if isinstance(size, str)]
    # The mark is an attribute, so it goes on another object for the same memory, and not on the caller's.
    alias = tensor if tensor.requires_grad or not axes else tensor.detach()
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(alias, axis)
    return alias


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
