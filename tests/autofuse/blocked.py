"""Ascend's blocked layouts, built an element at a time from their definitions. Padding is NaN."""

import numpy as np


def block(array, order, layout, c0=4, n0=2):
    if layout == "FRACTAL_NZ":
        *batch, rows, columns = array.shape
        stored = np.full((*batch, -(-columns // c0), -(-rows // n0), n0, c0), np.nan, array.dtype)
        for (*lead, row, column), value in np.ndenumerate(array):
            stored[(*lead, column // c0, row // n0, row % n0, column % c0)] = value
        return stored
    size = {"D": 1, **dict(zip(order, array.shape, strict=True))}
    c1, n1 = -(-size["C"] // c0), -(-size["N"] // n0)
    weights = layout.startswith("FRACTAL_Z")
    outer = (size["D"], c1, size["H"], size["W"])
    stored = np.full((*outer, n1, n0, c0) if weights else (size["N"], *outer, c0), np.nan, array.dtype)
    for index, value in np.ndenumerate(array):
        at = {"D": 0, **dict(zip(order, index, strict=True))}
        place = (at["D"], at["C"] // c0, at["H"], at["W"])
        inner = (*place, at["N"] // n0, at["N"] % n0) if weights else (at["N"], *place)
        stored[(*inner, at["C"] % c0)] = value
    if weights:
        return stored.reshape(-1, n1, n0, c0)
    return stored if "D" in order else stored[:, 0]
