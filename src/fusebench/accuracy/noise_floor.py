"""How far the reference's output moves when nothing is wrong: in a second process, or with other rounding."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from fusebench.accuracy.grading import Tolerance
from fusebench.accuracy.metrics import TensorMetrics
from fusebench.accuracy.outputs import Part, SavedCall, compare_outputs, read_outputs

# The error of a few values is small in one call by luck, so the calls before and just after count too.
FEW_VALUES = 64
_CALLS_AHEAD = 2
_SIMILAR_RATIO = 4
# The worst of many slices varies more than the whole tensor's error does.
_LEAST_SLICE_FACTOR = 3


class NoiseFloor:
    """Compares the reference with a replay of its calls. The replay is made when it is first needed."""

    def __init__(self, calls: Sequence[SavedCall], replay: Callable[[bool], Sequence[SavedCall]]) -> None:
        self._calls = calls
        self._replay = replay
        self._replayed: dict[str, SavedCall] = {}
        self._parts: dict[str, dict[str, Part]] = {}

    def replayed(self, call: SavedCall) -> SavedCall:
        if call.label not in self._replayed:
            self._replayed |= {other.label: other for other in self._replay(call.final)}
        return self._replayed.get(call.label, call)

    def parts(self, call: SavedCall) -> dict[str, Part]:
        if call.label not in self._parts:
            outputs = read_outputs(call.folder), read_outputs(self.replayed(call).folder)
            self._parts[call.label] = compare_outputs(*outputs)
        return self._parts[call.label]

    def known_error(self, call: SavedCall, name: str) -> float | None:
        """Returns an output's noise without making a replay for it."""
        return self._parts.get(call.label, {}).get(name, Part()).error or None

    def everywhere(self, name: str) -> list[Part]:
        """Returns an output's noise in every call but the whole job."""
        return [self.parts(call).get(name, Part()) for call in self._calls if not call.final]

    def near(self, call: SavedCall, name: str) -> list[Part]:
        """Returns an output's noise in this call, and then in the calls nearby if it has few values."""
        own = self.parts(call).get(name, Part())
        if own.weight >= FEW_VALUES or call.final:
            return [own]
        nearby = [other for other in self._calls if other.number <= call.number + _CALLS_AHEAD]
        return [own, *(self.parts(other).get(name, Part()) for other in nearby if not other.final)]

    def widened(self, tolerance: Tolerance, call: SavedCall, name: str, factor: float) -> Tolerance:
        """Raises each limit to `factor` times the noise."""
        for part in self.near(call, name):
            if part.metrics and not part.same:
                tolerance = _widened(tolerance, part.metrics, factor)
        return tolerance

    def widened_in_training(
        self, tolerance: Tolerance, call: SavedCall, name: str, found: TensorMetrics, factor: float
    ) -> Tolerance:
        """Raises the limits where rounding acts through rare events, as when an activation crosses zero.

        A small tensor may have none in one run and two in the next, so tensors of about its magnitude count
        too. Such events change few values by much, so the mean error must stay small as well.
        """
        wide = self.widened(tolerance, call, name, factor)
        size, group = _rms(found), name.partition(" of ")[0].partition(".")[0]
        similar = [
            metrics
            for metrics in metrics_of(self.parts(call), group)
            if size / _SIMILAR_RATIO < _rms(metrics) < size * _SIMILAR_RATIO
        ]
        if not (similar and found.elements > 1 and found.mean_abs_error):
            return wide
        count = sum(metrics.elements for metrics in similar)
        event = max(metrics.max_abs_error or 0 for metrics in similar)
        of_similar = max(error_norm(similar) / math.sqrt(count), event / math.sqrt(found.elements))
        most = max(wide.relative_l2, factor * of_similar / size)
        own = [part.metrics.mean_abs_error or 0 for part in self.near(call, name) if part.metrics]
        pooled = sum((metrics.mean_abs_error or 0) * metrics.elements for metrics in similar) / count
        usual_mean = factor * (max([pooled, *own]) + event / found.elements)
        if found.mean_abs_error > usual_mean:
            most = min(most, (found.relative_l2 or 0) * usual_mean / found.mean_abs_error)
        of_slice = max(wide.of_slice, factor * max(metrics.slice_error or 0 for metrics in similar))
        return replace(wide, relative_l2=max(tolerance.relative_l2, most), slice_l2=of_slice)


def metrics_of(parts: Mapping[str, Part], prefix: str) -> list[TensorMetrics]:
    """Returns the errors of the outputs whose names start with `prefix`, such as all gradients."""
    return [part.metrics for name, part in parts.items() if name.startswith(prefix) and part.metrics]


def error_norm(errors: Iterable[TensorMetrics]) -> float:
    """Returns the norm of the difference of several tensors, taken as one."""
    return math.hypot(*((metrics.rmse or 0) * math.sqrt(metrics.elements) for metrics in errors))


def reference_norm(errors: Iterable[TensorMetrics]) -> float:
    return math.hypot(*(_rms(metrics) * math.sqrt(metrics.elements) for metrics in errors))


def _rms(metrics: TensorMetrics) -> float:
    return math.hypot(metrics.reference_mean or 0, metrics.reference_std or 0)


def _widened(tolerance: Tolerance, own: TensorMetrics, factor: float) -> Tolerance:
    cosine, abs_error, largest = tolerance.cosine, tolerance.abs_error, factor * (own.max_abs_error or 0)
    wider = replace(tolerance, relative_l2=max(tolerance.relative_l2, factor * (own.relative_l2 or 0)))
    return replace(
        wider,
        # 1 - cosine grows with the square of the error.
        cosine=None if cosine is None else min(cosine, 1 - factor**2 * (1 - (own.cosine or 1))),
        abs_error=None if abs_error is None else max(abs_error, largest),
        zero_abs_error=max(tolerance.zero_abs_error, largest),
        slice_l2=max(wider.of_slice, max(factor, _LEAST_SLICE_FACTOR) * (own.slice_error or 0)),
        exact_integers=False,
    )
