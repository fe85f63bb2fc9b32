"""The search: which optimisations make this workload faster, and by how much?"""

from time import monotonic

from prefect import flow

from fusebench.config.benchmark import UNCHANGED
from fusebench.config.tune import TuneConfig
from fusebench.service.remote_trials import check_pool
from fusebench.tasks import tune as tasks
from fusebench.tasks.benchmark import prepare
from fusebench.tasks.lifecycle import recorded_run
from fusebench.tune.confirmation import confirm
from fusebench.tune.progress import Progress, Searched, recall
from fusebench.tune.slots import all_held, screening_on


@flow(name="tune")
def tune(config: TuneConfig, out: str | None = None) -> str:
    """Search for optimisations, confirm the best in fresh processes, and export it as a recipe."""
    with recorded_run("tune", config, out) as run_dir:
        check_pool(config)
        benches = tasks.open_benches(config, run_dir)
        with all_held(benches):
            baseline, started_s = prepare(benches[0], UNCHANGED), monotonic()
            slots = [tasks.open_slot(config, bench, baseline) for bench in benches]
            with screening_on(slots):
                tasks.measure_floor(slots[0])
                searched = recall(config, slots[0]) or Searched(tasks.survey(config, slots[0]))
                progress = Progress(config, slots, searched, started_s)
                while requests := progress.next_requests():
                    progress.add(tasks.screen_side_by_side(config, slots, requests))
            confirm(config, benches[0], baseline, progress.state, tasks.PROOF)
    return str(run_dir)
