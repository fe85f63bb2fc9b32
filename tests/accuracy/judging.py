"""The gate on outputs that a test has made itself, and on a step that runs in the test's own process."""

from functools import cache
from types import SimpleNamespace

from fusebench.accuracy.gate import judge
from fusebench.accuracy.limits import lowest_precision
from fusebench.accuracy.outputs import SavedCall, read_outputs
from fusebench.config.gate import Accuracy
from fusebench.worker.backends import create_backend
from fusebench.worker.examining import Examiner
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.plans import PlanStore
from fusebench.worker.outputs import save


def _flat(gate):
    return SimpleNamespace(status=gate.status, **dict(gate.detail))


def judge_outputs(folder, reference, actual, again=None, **settings):
    """Each side is a list of outputs, one for each call."""

    def saved(name, outputs):
        for number, output in enumerate(outputs, 1):
            save(output, folder / name / str(number))
        return [SavedCall(at + 1, 0, False, folder / name / str(at + 1)) for at in range(len(outputs))]

    first, second, third = (
        saved("reference", reference),
        saved("actual", actual),
        saved("again", again or reference),
    )
    dtypes = [
        one.dtype for side in (first, second) for one in read_outputs(side[0].folder).values() if one.dtype
    ]
    precision = lowest_precision(dtypes)
    return _flat(
        judge(first, second, precision, Accuracy(**settings), lambda rerun: first if rerun.bits else third)
    )


def judge_workloads(folder, reference, actual, precision, calls=3, optimizations=(), low_weights=False):
    """Each side is a function that builds its workload afresh. The reference computes in fp32."""

    def made(name, workload, options=(), rerun=None):
        plans = PlanStore(folder / name / "plans", {})
        if options:
            # Finding their places moves a step with state on.
            LoadedSide(actual(), create_backend("cpu"), options, plans)
        examiner, saved = Examiner(LoadedSide(workload, create_backend("cpu"), options, plans)), []
        plan = [(at + 1, 0, False) for at in range(calls)] + [(1, 0, True)] * bool(workload.final)
        plan[2:2] = [(2, which, False) for which in range(1, len(workload.inputs.choices))]
        for at, (number, which, final) in enumerate(plan):
            place, rounded = (
                folder / name / str(at),
                rerun and rerun.bits and at < (rerun.rounded_calls or len(plan)),
            )
            spec = {"folder": str(place), "number": number, "input": which, "final": final, "media": None}
            rounding = (
                {"bits": rerun.bits, "grid": rerun.grid, "low_weights": low_weights} if rounded else None
            )
            seen = examiner.examine(spec | {"rounding": rounding})
            saved.append(SavedCall(number, which, final, place, seen["draws"], seen["passes"]))
        return saved

    @cache
    def replay(rerun):
        return made(str(rerun), reference(), (), rerun)

    first, second = made("reference", reference()), made("actual", actual(), optimizations)
    return _flat(judge(first, second, precision, Accuracy(), replay, lowered=precision != "float32"))
