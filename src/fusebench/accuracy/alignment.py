"""Bringing two tensors to one layout and shape before they are compared."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from fusebench.dumps.dtypes import Array
from fusebench.dumps.dump_index import Tensor
from fusebench.dumps.graph import Descriptor, fits
from fusebench.dumps.layouts import LayoutError, Shape, is_blocked, reorder, to_logical

_ORDERS = ("NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC", "DHWCN")
_GUESSED_BLOCKS = ("NC1HWC0", "FRACTAL_NZ", "FRACTAL_Z", "NDC1HWC0", "FRACTAL_Z_3D")


@dataclass(frozen=True)
class Loaded:
    """A tensor's values, with whatever its dump and its graph say of them."""

    array: Array
    dtype: str
    layout: str | None = None
    logical_shape: Shape | None = None
    origin_layout: str | None = None
    groups: int = 0

    @property
    def blocked(self) -> bool:
        return is_blocked(self.layout or "")


@dataclass(frozen=True)
class Interpretation:
    reference: Array
    actual: Array
    note: str = ""


def load(tensor: Tensor, descriptor: Descriptor | None) -> Loaded:
    array, raw = tensor.load(), tensor.raw
    if descriptor and (tensor.rearranged or not fits(array.shape, descriptor.shape)):
        descriptor = None
    shape = descriptor.origin_shape if descriptor else None
    shape = shape if shape and min(shape) >= 0 else None
    origin = descriptor.origin_layout if descriptor else None
    if raw:
        shape, origin = raw.original_shape or shape, origin or raw.origin_layout
        return Loaded(array, raw.dtype.name, raw.layout, shape, origin, raw.groups)
    if descriptor:
        return Loaded(array, descriptor.dtype, descriptor.layout, shape, origin)
    return Loaded(array, array.dtype.name)


def readings(reference: Loaded, actual: Loaded) -> list[Interpretation]:
    """List each way that the two can be the same tensor. Recorded layouts allow one at most.

    An npy file records no layout, so where shapes differ, every layout that explains them is offered.
    Raises LayoutError for a recorded layout that cannot be undone.
    """
    expected_forms, actual_forms = _unblocked(reference, actual), _unblocked(actual, reference)
    if not (expected_forms and actual_forms) and reference.array.shape == actual.array.shape:
        layouts = {side.layout for side in (reference, actual)} - {None}
        if len(layouts) == 1:
            return [
                Interpretation(
                    reference.array, actual.array, f"as stored in {layouts.pop()}, padding included"
                )
            ]
    if not (expected_forms and actual_forms):
        stuck = actual if expected_forms else reference
        raise LayoutError(f"its layout {stuck.layout} {stuck.array.shape} cannot be undone")
    return [
        reading
        for expected in expected_forms
        for values in actual_forms
        for reading in _matched(expected, values, reference, actual)
    ]


def _unblocked(side: Loaded, other: Loaded) -> list[Array]:
    if side.layout is None and other.blocked and side.array.shape == other.array.shape:
        # An npy that was converted without undoing its layout.
        side = replace(other, array=side.array)
    if not side.blocked:
        return [side.array]
    plain = not other.blocked and other.array.shape != side.array.shape
    shape = side.logical_shape or other.logical_shape or (other.array.shape if plain else None)
    return _logical_forms(side.array, side.layout or "", shape, side.origin_layout, side.groups)


def _logical_forms(
    array: Array, layout: str, shape: Shape | None, origin: str | None = None, groups: int = 0
) -> list[Array]:
    forms = []
    for orders in ((origin,), _ORDERS):
        for order in orders:
            with suppress(LayoutError):
                forms.append(to_logical(array, layout, shape, "ND", order, groups))
        if forms:
            break
    return forms


def _matched(expected: Array, values: Array, reference: Loaded, actual: Loaded) -> Iterator[Interpretation]:
    undone = " and ".join(sorted({side.layout or "" for side in (reference, actual) if side.blocked}))
    note = f"from {undone}" if undone else ""
    source, target = (_order(side) for side in (actual, reference))
    if source and target and source != target:
        turned = reorder(values, source, target)
        if turned is not values and turned.shape == expected.shape:
            yield Interpretation(expected, turned, f"{source} as {target}")
            return
    origin = actual.origin_layout
    if source and origin and source != origin and reference.layout is None:
        # The compiler transposed it, which equal axes would hide. The npy may be in either order.
        turned = reorder(values, source, origin)
        if turned is not values and turned.shape == expected.shape:
            yield Interpretation(expected, turned, f"{source} as {origin}")
    if _squeezed(expected) == _squeezed(values):
        yield Interpretation(expected, values.reshape(expected.shape), note)
        return

    for source in _ORDERS:
        for target in _ORDERS:
            turned = reorder(values, source, target)
            if turned.shape == expected.shape:
                yield Interpretation(expected, turned, f"guessed {source} as {target}")
    for layout in _GUESSED_BLOCKS:
        if actual.layout is None:
            for form in _logical_forms(values, layout, expected.shape):
                yield Interpretation(expected, form, f"guessed {layout}")
        if reference.layout is None:
            for form in _logical_forms(expected, layout, values.shape):
                yield Interpretation(form, values, f"guessed {layout} in the reference")
    if expected.size == values.size and expected.ndim != values.ndim:
        yield Interpretation(expected, values.reshape(expected.shape), f"reshaped from {values.shape}")


def _order(side: Loaded) -> str | None:
    return side.origin_layout if side.blocked else side.layout


def _squeezed(array: Array) -> Shape:
    return tuple(size for size in array.shape if size != 1)
