"""The plain alternative to a lossy change: saving the same time by taking fewer denoising steps."""

import math
from collections.abc import Sequence

from fusebench.benchmark.bench import Bench
from fusebench.benchmark.checking import check_accuracy
from fusebench.benchmark.inspection import Inspection, inspect
from fusebench.benchmark.sides import prepare
from fusebench.errors import FusebenchError
from fusebench.result import Contribution, FewerSteps
from fusebench.tune.space import Candidate, variant_of


def fewer_steps(
    bench: Bench, reference: Inspection, candidate: Candidate, contributions: Sequence[Contribution]
) -> FewerSteps | None:
    """Return None unless the candidate is lossy and the workload's job is a number of steps."""
    lossy = {choice for choice in candidate if choice.precision == "lossy"}
    if not (lossy and reference.steps_per_sample > 1 and "steps" in reference.side.params):
        return None
    labels = {choice.label for choice in lossy}
    left = math.prod(1 - (part.improvement_pct or 0) / 100 for part in contributions if part.part in labels)
    steps = max(2, math.floor(reference.steps_per_sample * left))
    changes = {"params": {"steps": steps}, "accuracy": variant_of("-", candidate).accuracy}
    variant = variant_of("with fewer steps", candidate - lossy).model_copy(update=changes)
    try:
        inspection = inspect(bench, prepare(bench, variant, reference.side), reference)
        checked = check_accuracy(bench, reference, inspection)
    except FusebenchError as error:
        return FewerSteps(steps=steps, accuracy="not_checked", reason=str(error))
    finally:
        bench.pool.release(variant.name)
    detail = checked.detail
    return FewerSteps(steps=steps, accuracy=checked.status, reason=detail.reason, quality=detail.quality)
