"""Tensor layouts, and the way back from Ascend's blocked ones to the axes that a model sees."""

import math
from collections.abc import Sequence

from fusebench.dumps.dtypes import Array

Shape = tuple[int, ...]

BY_NUMBER = {
    0: "NCHW",
    1: "NHWC",
    2: "ND",
    3: "NC1HWC0",
    4: "FRACTAL_Z",
    12: "NC1HWC0_C04",
    13: "FRACTAL_Z_C04",
    14: "CHWN",
    16: "HWCN",
    25: "C1HWNCoC0",
    27: "NDHWC",
    28: "FRACTAL_ZZ",
    29: "FRACTAL_NZ",
    30: "NCDHW",
    31: "DHWCN",
    32: "NDC1HWC0",
    33: "FRACTAL_Z_3D",
    36: "DHWNC",
    40: "RESERVED",
}
# In these, each letter is one axis.
_ORDERS = ("NCHW", "NHWC", "HWCN", "CHWN", "NCDHW", "NDHWC", "DHWCN", "DHWNC")
LOGICAL = ("ND", *_ORDERS)
# For each blocked layout: its rank, and the order of the axes once its blocks are merged.
_BLOCKED = {
    "NC1HWC0": (5, "NHWC"),
    "NC1HWC0_C04": (5, "NHWC"),
    "NDC1HWC0": (6, "NDHWC"),
    "FRACTAL_Z": (4, "HWCN"),
    "FRACTAL_Z_3D": (4, "DHWCN"),
}


class LayoutError(ValueError):
    """The tensor cannot be rearranged with certainty."""


def is_blocked(layout: str) -> bool:
    return layout not in (*LOGICAL, "RESERVED", "FORMAT_RESERVED", "")


def to_logical(
    array: Array,
    layout: str,
    shape: Sequence[int] | None,
    target: str = "ND",
    origin: str | None = None,
    groups: int = 0,
) -> Array:
    """Rearrange `array`, stored in `layout`, as `target`. ND asks for the model's own order.

    `shape` is the model's shape and `origin` its order, where known: dumps record only the first.
    """
    if not is_blocked(layout):
        return reorder(
            array, layout, target if target != "ND" else _plain_origin(array, layout, shape, origin)
        )
    if shape is None:
        raise LayoutError(f"its logical shape is not recorded, so the padding of {layout} is unknown")
    if layout == "FRACTAL_NZ":
        return _from_nz(array, tuple(shape))
    if layout not in _BLOCKED:
        raise LayoutError(f"there is no conversion from the layout {layout}")
    if groups > 1 and layout.startswith("FRACTAL_Z"):
        raise LayoutError(f"there is no conversion from {layout} with {groups} groups")
    rank, merged = _BLOCKED[layout]
    if array.ndim != rank:
        raise LayoutError(f"{layout} has {rank} axes, but the stored shape is {array.shape}")
    if len(shape) == 1 and _fits(array.shape, layout, {**dict.fromkeys(merged, 1), "C": shape[0]}):
        return array.reshape(-1)[: shape[0]]

    readings = {
        order: dict(zip(order, shape, strict=True))
        for order in _ORDERS
        if len(order) == len(shape) == len(merged)
    }
    readings = {order: sizes for order, sizes in readings.items() if _fits(array.shape, layout, sizes)}
    if not readings:
        raise LayoutError(f"the stored shape {array.shape} is not {layout} of {tuple(shape)}")
    # CHWN and DHWNC are too rare to make the common orders ambiguous.
    likely = [order for order in readings if order not in ("CHWN", "DHWNC")] or list(readings)
    order = next((order for order in (origin, target) if order in readings), None)
    if order is None:
        alike = all(readings[other] == readings[likely[0]] for other in likely)
        if len(likely) > 1 and not (alike and len(target) == len(merged)):
            raise LayoutError(f"its shape {tuple(shape)} could be {' or '.join(likely)}")
        order = likely[0]
    whole = _merge_blocks(array, layout, readings[order])
    cropped = whole[tuple(slice(readings[order][axis]) for axis in merged)]
    return reorder(cropped, merged, target if len(target) == len(merged) else order)


def _plain_origin(array: Array, layout: str, shape: Sequence[int] | None, origin: str | None) -> str:
    """Returns the order that the model sees an unblocked tensor in. A compiler may have transposed it."""
    if shape is None or layout not in _ORDERS:
        return layout
    orders = (order for order in (origin, layout, *_ORDERS) if order)
    return next((order for order in orders if reorder(array, layout, order).shape == tuple(shape)), layout)


def reorder(array: Array, source: str, target: str) -> Array:
    """Returns a view with the axes in another order, or `array` unless both orders name all its axes."""
    if source in _ORDERS and target in _ORDERS and len(source) == len(target) == array.ndim:
        return array.transpose([source.index(axis) for axis in target])
    return array


def _covers(blocks: int, block: int, size: int) -> bool:
    return block > 0 and blocks == -(-size // block)


def _fits(stored: Shape, layout: str, sizes: dict[str, int]) -> bool:
    if layout.startswith("FRACTAL_Z"):
        rows, n1, n0, c0 = stored
        window = math.prod(size for axis, size in sizes.items() if axis in "DHW")
        return c0 > 0 and rows == -(-sizes["C"] // c0) * window and _covers(n1, n0, sizes["N"])
    *outer, c1, height, width, c0 = stored
    wanted = [sizes[axis] for axis in "NDHW" if axis in sizes]
    return [*outer, height, width] == wanted and _covers(c1, c0, sizes["C"])


def _merge_blocks(array: Array, layout: str, sizes: dict[str, int]) -> Array:
    if layout.startswith("FRACTAL_Z"):
        _, n1, n0, c0 = array.shape
        c1, window = -(-sizes["C"] // c0), [sizes[axis] for axis in "DHW" if axis in sizes]
        split = array.reshape(sizes.get("D", 1), c1, sizes["H"], sizes["W"], n1 * n0, c0)
        return split.transpose(0, 2, 3, 1, 5, 4).reshape(*window, c1 * c0, n1 * n0)
    *outer, c1, height, width, c0 = array.shape
    first = len(outer)
    moved = array.transpose(*range(first), first + 1, first + 2, first, first + 3)
    return moved.reshape(*outer, height, width, c1 * c0)


def _from_nz(array: Array, shape: Shape) -> Array:
    *batch, rows, columns = (1,) * (2 - len(shape)) + shape
    if array.ndim >= 4:
        *stored_batch, n1, m1, m0, n0 = array.shape
        count = math.prod(batch)
        if math.prod(stored_batch) == count and _covers(m1, m0, rows) and _covers(n1, n0, columns):
            whole = array.reshape(count, n1, m1 * m0, n0).transpose(0, 2, 1, 3)
            return whole.reshape(count, m1 * m0, n1 * n0)[:, :rows, :columns].reshape(shape)
    raise LayoutError(f"the stored shape {array.shape} is not FRACTAL_NZ of {shape}")
