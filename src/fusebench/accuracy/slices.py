"""The row, column or channel in which two tensors differ most."""

from collections.abc import Iterator

import numpy as np

from fusebench.dumps.dtypes import Array

CHUNK = 1 << 13
"""Values at a time. For larger arrays the allocator maps new pages, which takes longer than the sums."""
# Attention masks and banned tokens are this low on both sides, and would hide all else in their row.
_MASKED = -1e4
# A few values say little about a slice's size, so their error must be that much larger to count.
_FEW_VALUES = 8
_FEW_VALUES_DISCOUNT = 5


def worst_slice(reference: Array, actual: Array, peak: float) -> tuple[float, str] | None:
    """Return the worst slice's relative L2 error and place. A small one is measured against the median."""
    if reference.size < 2:
        return None
    found = []
    for where, shape, errors, sizes in _slices(reference, actual, peak or 1.0):
        if errors.size > 1 and (sizes > 0).any():
            ratios = np.sqrt(errors / np.maximum(sizes, np.median(sizes[sizes > 0])))
            at = int(ratios.argmax())
            index = ", ".join(str(int(place)) for place in np.unravel_index(at, shape))
            discount = _FEW_VALUES_DISCOUNT if reference.size < _FEW_VALUES * errors.size else 1
            error = min(float(ratios[at]) / discount, 1e300)
            found.append((error, where.format(f"[{index}]" if len(shape) > 1 else index)))
    return max(found, key=lambda worst: worst[0], default=None)


def _slices(
    reference: Array, actual: Array, peak: float
) -> Iterator[tuple[str, tuple[int, ...], Array, Array]]:
    """Yield for each way to cut its wording, its shape, and each slice's squared errors and values."""
    shape = reference.shape if reference.ndim > 1 else (reference.size, 1)
    left, right = reference.reshape(-1, shape[-1]), actual.reshape(-1, shape[-1])
    rows, columns = np.zeros((2, len(left))), np.zeros((2, shape[-1]))
    step = max(1, CHUNK // shape[-1])
    for start in range(0, len(left), step):
        expected, found = (side[start : start + step].astype(np.float64) for side in (left, right))
        unused = ~(np.isfinite(expected) & np.isfinite(found)) | (np.maximum(expected, found) <= _MASKED)
        for at, values in enumerate((found / peak - expected / peak, expected / peak)):
            squares = np.where(unused, 0, values * values)
            rows[at, start : start + step] = squares.sum(axis=1)
            columns[at] += squares.sum(axis=0)
    yield "row {}" if reference.ndim > 1 else "element {}", shape[:-1], rows[0], rows[1]
    yield "column {}" if len(shape) == 2 else "index {} of the last axis", shape[-1:], columns[0], columns[1]
    for axis in range(len(shape) - 1) if len(shape) > 2 else ():
        sums = np.moveaxis(rows.reshape(2, *shape[:-1]), axis + 1, 1).reshape(2, shape[axis], -1).sum(axis=2)
        yield f"index {{}} of axis {axis}", (shape[axis],), sums[0], sums[1]
