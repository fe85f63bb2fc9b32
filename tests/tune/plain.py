"""A tuning through the library, without Prefect."""

from time import monotonic

from fusebench import runs
from fusebench.benchmark.sides import prepare
from fusebench.config.benchmark import UNCHANGED
from fusebench.result import TuneResult
from fusebench.tune.confirmation import ProofStages, confirm
from fusebench.tune.floor import measure_floor
from fusebench.tune.progress import Progress, Searched
from fusebench.tune.screening import screen
from fusebench.tune.slots import all_held, open_benches, open_slot, screening_on
from fusebench.tune.survey import survey


def tune_plain(config, out, stages=None):
    run_dir = runs.start_run("tune", config.name, config, out)
    (bench,) = open_benches(config, run_dir)
    with all_held([bench]):
        baseline = prepare(bench, UNCHANGED)
        slot = open_slot(config, bench, baseline)
        with screening_on([slot]):
            measure_floor(slot)
            progress = Progress(config, [slot], Searched(survey(config, slot)), monotonic())
            while requests := progress.next_requests():
                progress.add([screen(slot, request) for request in requests])
        confirm(config, bench, baseline, progress.state, stages or ProofStages())
    return run_dir, runs.load_result(run_dir, TuneResult)
