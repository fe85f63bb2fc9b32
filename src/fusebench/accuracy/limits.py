"""The limit for each output of each call, which follows the rounding. docs/gate.md gives the reasons."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusebench.accuracy.grading import Tolerance
from fusebench.accuracy.noise_floor import FEW_VALUES, NoiseFloor, error_norm, metrics_of, reference_norm
from fusebench.accuracy.outputs import Part, SavedCall, compare_outputs, is_trained, read_outputs
from fusebench.config.gate import Accuracy
from fusebench.worker.training import GRADIENT, UPDATE


@dataclass(frozen=True)
class Rerun:
    """How the reference's calls are made again."""

    bits: int | None = None
    """Rounds them to so many significant bits."""
    final: bool = False
    """Runs the whole job too."""
    grid: int = 0
    """Each number gives another rounding of the same size."""
    rounded_calls: int | None = None
    """Rounds only the first so many."""


Replay = Callable[[Rerun], Sequence[SavedCall]]

# The most relative L2 error within one forward pass, from the lowest precision up.
TOLERANCES = {"float8": 0.15, "bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-8}
LOW_PRECISIONS = ("float8", "bfloat16", "float16")
# A sum in another order costs a few of the last bits. Lower precisions add up in fp32, and lose none.
BITS = {"float8": 4, "bfloat16": 8, "float16": 11, "float32": 20, "float64": 45}
# Accelerators run fp32 convolutions in TF32 or HF32 by default.
_ACCELERATOR_FLOAT32 = 5e-3
_SAME_PRECISION = {"complex64": "float32", "complex128": "float64", "float": "float32"}
# Coarse enough that the rare events of training, such as an activation that crosses zero, happen in it.
_TRAINING_BITS = 16
_ZERO_ABS_ERROR = 1e-6
_REPEAT_FACTOR = 3
# Multiples of the drift. Two honest roundings of a large tensor cost nearly the same, until errors compound.
_DRIFT_FACTOR = 2.0
_COMPOUNDED_FACTOR = 4
# Where a few values make most of the error, one rounding can cost a third of another.
_GRIDS = 3
_POOLED_FACTOR = 2.5
_LEAST_POOLED_VALUES = 4096
# A drift that has grown this much since the first call depends on luck.
_CHAOTIC_GROWTH = 8
# Within one forward pass, the query, the key and the value share one input.
_LEAST_PASSES = 4
# A tolerance above this would let real faults pass.
_USELESS_TOLERANCE = 0.3
# An error that grows by no more than this from call to call may be rounding that compounds.
_CREEP = 30
# Other random numbers explain an error of at most this many times the spread of the reference's calls.
_DRAWS_FACTOR = 10
_LEAST_DRAWS = 8

DRAWS = "differs, but so do the random numbers that the two sides draw"
UNREPEATABLE = "differs between two runs of the reference itself"
SENSITIVE = "is too sensitive to rounding to be judged"
CREEPING = "drifts away gradually, which rounding may explain"


def lowest_precision(dtypes: Iterable[str]) -> str:
    names = {"float8" if name.startswith("float8") else _SAME_PRECISION.get(name, name) for name in dtypes}
    return next((name for name in TOLERANCES if name in names), "float32")


def usual_limit(precision: str, settings: Accuracy, on_accelerator: bool) -> float:
    """Returns the most relative L2 error that one forward pass may have."""
    if settings.max_relative_l2 is not None:
        return settings.max_relative_l2
    return _ACCELERATOR_FLOAT32 if on_accelerator and precision == "float32" else TOLERANCES[precision]


class Limits:
    """Takes a variant's calls in order, since what is known of the earlier ones bears on the later."""

    def __init__(
        self,
        reference: Sequence[SavedCall],
        precision: str,
        settings: Accuracy,
        replay: Replay,
        on_accelerator: bool,
        lowered: bool,
    ) -> None:
        self._own_limit = settings.max_relative_l2 is not None
        self.usual = Tolerance(
            usual_limit(precision, settings, on_accelerator),
            settings.min_cosine,
            settings.max_abs_error,
            _ZERO_ABS_ERROR,
            # Integers may be measurements as well as token ids; only the user can say which.
            exact_integers=not self._own_limit,
        )
        self._reference, self._replay, self._lowered = reference, replay, lowered
        self._plain = [call for call in reference if call.plain]
        outputs = [read_outputs(call.folder) for call in self._plain[:2]]
        self.trains = any(is_trained(name) for names in outputs for name in names)
        # Each call has another seed, so equal outputs show that the draws play no part.
        self._draws_matter = len(outputs) < 2 or outputs[0] != outputs[1]
        self._tightens = precision in LOW_PRECISIONS and not self._own_limit
        bits = BITS["float16" if on_accelerator and precision == "float32" else precision]
        self._bits = min(bits, _TRAINING_BITS) if self.trains and precision != "float64" else bits
        self._repeat = self._noise_floor(Rerun())
        self._drifts = [self._noise_floor(Rerun(self._bits, grid=grid)) for grid in range(_GRIDS)]
        self._drift = self._drifts[0]
        self.compared: list[tuple[SavedCall, dict[str, Part]]] = []
        self.repeatability: float | None = None
        self._draws_differ = False
        self._creeping: set[str] = set()

    def _noise_floor(self, rerun: Rerun) -> NoiseFloor:
        return NoiseFloor(self._reference, lambda final: self._replay(replace(rerun, final=final)))

    def add_call(self, expected: SavedCall, found: SavedCall, parts: dict[str, Part]) -> None:
        self._draws_differ |= self._draws_matter and expected.draws not in (None, found.draws)
        self.compared.append((expected, parts))

    def of_output(self, name: str) -> tuple[Tolerance, str]:
        """Returns the limit for an output of the latest call, and why it cannot be judged, if so."""
        call, parts = self.compared[-1]
        part, metrics = parts[name], parts[name].metrics
        tolerance = self._tightened(call, name, part)
        if not part.objection(tolerance):
            return tolerance, ""
        if (metrics and metrics.nonfinite_mismatches) or (is_trained(name) and not metrics):
            return tolerance, ""
        if self._draws_differ and part.weight and not part.is_lost:
            return tolerance, "" if self._beyond_any_draw(name, part) else DRAWS
        if name in self._creeping:
            return tolerance, CREEPING
        own = self._repeat.near(call, name)
        self.repeatability = own[0].error
        if any(noise.mismatch for noise in own) or self._is_a_reading(name, part):
            return tolerance, UNREPEATABLE
        tolerance = self._repeat.widened(tolerance, call, name, _REPEAT_FACTOR)
        if not part.objection(tolerance):
            return tolerance, UNREPEATABLE if self._is_useless(tolerance) else ""
        return self._loosened(call, name, part, tolerance) if self._may_drift(call, name) else (tolerance, "")

    def of_all_parameters(self, kind: str) -> tuple[float, float] | None:
        """Returns the error of all gradients or updates of the latest call together, if over its limit.

        The limit comes second. One tensor's error varies with rare events, and the total hardly does.
        """
        call, parts = self.compared[-1]
        found = metrics_of(parts, kind)
        if not (self._tightens and self._lowered) or self._draws_differ:
            return None
        if sum(metrics.elements for metrics in found) < _LEAST_POOLED_VALUES:
            return None
        size, drift = reference_norm(found), error_norm(metrics_of(self._drift.parts(call), kind))
        if not 0 < drift < size * _USELESS_TOLERANCE:
            return None
        error, limit = error_norm(found) / size, max(self._least_limit, _POOLED_FACTOR * drift / size)
        return (error, limit) if error > limit else None

    def drift_of(self, call: SavedCall, name: str) -> float | None:
        """Returns how far rounding alone moved an output, if its limit depended on that."""
        return self._drift.known_error(call, name)

    def compounds(self, name: str) -> bool:
        """Tells whether an output of the latest call comes from several passes, each fed by the last."""
        (call, parts), first = self.compared[-1], len(self.compared) == 1
        # Beside its first loss, a step that trains may return gradients or updated weights.
        is_first_loss = first and not is_trained(name) and parts[name].weight < 2
        if call.final or (self.trains and not is_first_loss):
            return True
        return self._drift.replayed(call).passes >= _LEAST_PASSES or (not first and self._carries_errors)

    @cached_property
    def _carries_errors(self) -> bool:
        """Tells a sampler from a stream of requests: rounding its early calls changes the later ones."""
        calls = [call for call in self._reference if not call.final]
        if len(self._plain) < 2:
            return False
        rounded = len(calls) // 2
        later = self._noise_floor(Rerun(self._bits, rounded_calls=rounded))
        return any(not part.same for call in calls[rounded:] for part in later.parts(call).values())

    @property
    def _least_limit(self) -> float:
        """Allow a little over twice the error of rounding once, which any variant may do to its result."""
        return 2.0**-self._bits

    def _tightened(self, call: SavedCall, name: str, part: Part) -> Tolerance:
        if not (self._tightens and part.metrics and part.error):
            return self.usual
        # Some backward kernels add up in the lower precision, so gradients are tightened only as a whole.
        if self.trains and (is_trained(name) or part.metrics.elements > 1):
            return self.usual
        least = replace(self.usual, relative_l2=self._least_limit)
        if not part.objection(least):
            return least
        drift = self._drift.near(call, name)
        # No product leads to this output, or the reference cannot be rounded.
        if not any(noise.error for noise in drift):
            return self.usual
        tight = self._by_drift(least, call, name, part)
        return replace(
            self.usual,
            relative_l2=min(self.usual.relative_l2, tight.relative_l2),
            slice_l2=min(self.usual.of_slice, tight.of_slice),
        )

    def _by_drift(self, tolerance: Tolerance, call: SavedCall, name: str, part: Part) -> Tolerance:
        """Allows a multiple of the drift. Other roundings are tried if they might explain the error."""
        # The fewer the values, the more luck decides.
        factor = _DRIFT_FACTOR + FEW_VALUES / (part.metrics.elements if part.metrics else 1)
        tolerance = self._drift.widened(tolerance, call, name, factor)
        if not self.trains and not part.objection(
            self._drift.widened(tolerance, call, name, _GRIDS * factor)
        ):
            for drift in self._drifts[1:]:
                if part.objection(tolerance):
                    tolerance = drift.widened(tolerance, call, name, factor)
        return tolerance

    def _loosened(
        self, call: SavedCall, name: str, part: Part, tolerance: Tolerance
    ) -> tuple[Tolerance, str]:
        drift = self._drift.near(call, name)
        if any(noise.mismatch for noise in drift):
            return tolerance, SENSITIVE
        if part.metrics is None or (part.is_lost and drift[0].error < _USELESS_TOLERANCE):
            return tolerance, ""
        if all(noise.same for noise in self._drift.parts(call).values()) and self._creeps(call, name, part):
            self._creeping.add(name)
            return tolerance, CREEPING
        if self.trains:
            share = self._share(call, name) if drift[0].error < _USELESS_TOLERANCE / 3 else 1.0
            wide = self._drift.widened_in_training(
                tolerance, call, name, part.metrics, share * _COMPOUNDED_FACTOR
            )
        else:
            wide = self._drift.widened(tolerance, call, name, _COMPOUNDED_FACTOR)
            if self._tightens and not self._is_chaotic(call, name):
                wide = self._by_drift(tolerance, call, name, part)
        if not part.objection(wide) and self.compounds(name):
            return wide, SENSITIVE if self._is_useless(wide) else ""
        if part.objection(wide):
            return wide if wide.relative_l2 <= self.usual.relative_l2 or self.trains else tolerance, ""
        if not part.objection(self.usual):
            return replace(wide, relative_l2=min(wide.relative_l2, self.usual.relative_l2)), ""
        # One pass is past the usual limit. That is a fault of a lower precision, but not of the same one.
        return self.usual, "" if self._own_limit or (self._lowered and part.real) else SENSITIVE

    def _is_chaotic(self, call: SavedCall, name: str) -> bool:
        first, now = (self._drift.parts(at).get(name, Part()).error for at in (self._reference[0], call))
        in_one_call = not call.final and self._drift.replayed(call).passes >= _LEAST_PASSES
        return in_one_call or now > _CHAOTIC_GROWTH * first

    def _is_useless(self, tolerance: Tolerance) -> bool:
        return tolerance.relative_l2 > max(_USELESS_TOLERANCE, self.usual.relative_l2)

    def _is_a_reading(self, name: str, part: Part) -> bool:
        """Tells a number beside other outputs that is never the same twice, such as the time taken."""
        if not (part.metrics and part.metrics.elements == 1 and len(self.compared[-1][1]) > 1):
            return False
        return any(noise.error > TOLERANCES["float32"] for noise in self._repeat.everywhere(name))

    def _beyond_any_draw(self, name: str, part: Part) -> bool:
        """Tells whether the first call is much further off than the reference's own calls lie apart."""
        if len(self.compared) > 1 or self.trains or len(self._plain) < _LEAST_DRAWS:
            return False
        first, *later = (read_outputs(call.folder) for call in self._plain)
        spread = [compare_outputs(first, outputs).get(name, Part()) for outputs in later]
        varies = all(noise.error and not noise.mismatch for noise in spread)
        return varies and part.error > _DRAWS_FACTOR * max(noise.error for noise in spread)

    def _may_drift(self, call: SavedCall, name: str) -> bool:
        if call.final or name.startswith(UPDATE):
            return True
        if len(self.compared) == 1:
            return is_trained(name) or not self._own_limit
        # A variant that has matched to the last bit does not round differently.
        earlier = [part for _, parts in self.compared[:-1] for part in parts.values()]
        matched = any(part.real and not part.skipped for part in earlier)
        return not (matched and all(part.same for part in earlier))

    def _creeps(self, call: SavedCall, name: str, part: Part) -> bool:
        before = [parts.get(name, Part()).error for earlier, parts in self.compared[:-1] if earlier.plain]
        grown = len(before) > 1 and before[0] < before[-1]
        return call.plain and grown and not self._own_limit and part.error <= _CREEP * before[-1]

    def _share(self, call: SavedCall, name: str) -> float:
        """Returns the share of the drift that an update is allowed, if all its gradients were seen.

        Equal gradients give equal updates. How many of Adam's steps change their sign follows the gradients'
        error, and their norm its root.
        """
        seen = any(other.startswith(GRADIENT) for _, parts in self.compared for other in parts)
        if not (seen and name.startswith(UPDATE)) or call.number > 2:
            return 1.0
        found = max(_gradient_error(parts) for _, parts in self.compared)
        usual = _gradient_error(self._drift.parts(call))
        return min(1.0, 3 * math.sqrt(found / usual)) if usual else 1.0


def _gradient_error(parts: Mapping[str, Part]) -> float:
    return error_norm(metrics_of(parts, GRADIENT))
