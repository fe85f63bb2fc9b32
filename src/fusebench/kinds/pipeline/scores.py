"""Two pipelines' decoded images or frames: PSNR and SSIM."""

import math
from collections.abc import Callable

import numpy as np
from scipy.ndimage import gaussian_filter

from fusebench.accuracy.scores import Pairs, Score
from fusebench.config.gate import Criteria
from fusebench.dumps.dtypes import Array

# Wang, Bovik, Sheikh and Simoncelli's (2004) window and constants, for values from 0 to 1.
_SIGMA, _RADIUS = 1.5, 5
_C1, _C2 = 0.01**2, 0.03**2


def scores(pairs: Pairs, limits: Criteria, precision: str, drift: Callable[[], Pairs]) -> list[Score]:
    """Scores the worst image or frame. An output that is no picture, such as sound, gets no score."""
    found = []
    for call, ours, theirs in {
        (*pair[1].values(), *pair[2].values()): pair for pair in reversed(pairs)
    }.values():
        expected, actual = (next(iter(side.values())).array() for side in (ours, theirs))
        if expected.ndim in (4, 5) and expected.shape[-1] <= 4:
            for at in np.ndindex(expected.shape[:-3]):
                what = f"frame {at[1] + 1} of video {at[0] + 1}" if at[1:] else f"image {at[0] + 1}"
                found.append(
                    (psnr(expected[at], actual[at]), ssim(expected[at], actual[at]), f"in {what} of {call}")
                )
    if not found:
        return []
    noisiest, least_alike = (min(found, key=lambda frame: frame[at]) for at in (0, 1))
    return [
        Score("PSNR in dB", noisiest[0], min=limits.min_psnr_db, where=noisiest[2]),
        Score("SSIM", least_alike[1], min=limits.min_ssim, where=least_alike[2]),
    ]


def psnr(expected: Array, actual: Array) -> float:
    error = float(np.mean(np.square(np.subtract(expected, actual, dtype=np.float64))))
    return -10 * math.log10(error) if error else math.inf


def ssim(expected: Array, actual: Array) -> float:
    """Return the SSIM of height x width x channels: the mean over the channels and the windows that fit."""

    def local(values: Array) -> Array:
        means: Array = gaussian_filter(values, (_SIGMA, _SIGMA, 0), radius=(_RADIUS, _RADIUS, 0))
        return means[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] if min(values.shape[:2]) > 2 * _RADIUS else means

    x, y = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    mean_x, mean_y = local(x), local(y)
    spreads, covariance = local(x * x + y * y) - mean_x**2 - mean_y**2, local(x * y) - mean_x * mean_y
    light = (2 * mean_x * mean_y + _C1) / (mean_x**2 + mean_y**2 + _C1)
    return float(np.mean(light * (2 * covariance + _C2) / (spreads + _C2)))
