"""Says how far a tuning is from the least time that its device allows."""

import json

from fusebench.render.document import Column, Table, Text
from fusebench.result import Best, Floor, TuneResult

_GIGA = 1e9
_NEAR = 1.3


def sentence(result: TuneResult) -> list[Text]:
    floor, best = result.floor, result.best
    # The device's rates were measured with the baseline's threads.
    if not floor or (best and any(entry["name"] == "threads" for entry in best.optimizations)):
        return []
    precision, step_s = _precision(floor, best), _step_s(floor, best)
    if not (roofline := floor.precisions.get(precision)):
        return []
    subject, ratio = "The recipe" if best else "The baseline", step_s / roofline.step_s
    least = f"{1000 * roofline.step_s:,.2f} ms"
    text = f"In {precision}, this device needs at least {least} for the baseline's products. "
    if ratio < 1:
        return [Text(f"{text}{subject} is quicker, so it leaves out some of their work.")]
    text += f"{subject} takes {ratio:,.1f} times that."
    rate, read = floor.operations / step_s, floor.weights_read * roofline.weight_bytes / step_s
    if read / roofline.bytes_per_s > rate / roofline.operations_per_s:
        text += f" It reads weights at {read / _GIGA:,.1f} of {roofline.bytes_per_s / _GIGA:,.1f} GB/s."
    else:
        text += f" It multiplies at {rate / _GIGA:,.0f} of {roofline.operations_per_s / _GIGA:,.0f} GOP/s."
    return [Text(text + " Only less work or fewer bits can gain much more." * (ratio < _NEAR))]


def table(result: TuneResult) -> list[Table]:
    if not (floor := result.floor):
        return []
    columns = [
        Column("Precision"),
        Column("Matrix rate GOP/s", ",.0f"),
        Column("Bandwidth GB/s", ",.1f"),
        Column("Floor ms", ",.2f"),
    ]
    rows: list[list[str | float]] = [
        [name, roofline.operations_per_s / _GIGA, roofline.bytes_per_s / _GIGA, 1000 * roofline.step_s]
        for name, roofline in floor.precisions.items()
    ]
    note = (
        f"The baseline's matrix products and convolutions make {floor.operations / _GIGA:,.3g} billion "
        f"operations a step, and read {floor.weights_read / 1e6:,.1f} million weights. "
        "Its other operators are not counted."
    )
    return [Table("The floor", columns, rows, note)]


def _precision(floor: Floor, best: Best | None) -> str:
    if not best:
        return floor.baseline_precision
    # The gate knows only floating-point types.
    quantised = (name for name in ("int4", "int8") if name in json.dumps(best.optimizations))
    checked = best.accuracy_detail and best.accuracy_detail.precision
    return next(quantised, checked or floor.baseline_precision)


def _step_s(floor: Floor, best: Best | None) -> float:
    return (best and best.variant_latency_s) or floor.baseline_s
