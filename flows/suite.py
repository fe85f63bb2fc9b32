"""A matrix of benchmarks, each a subflow, with one summary."""

from pkgutil import resolve_name

from prefect import flow

from fusebench.config.suite import SuiteConfig
from fusebench.jobs import JOBS
from fusebench.service.matrix import load_models, plan_cells, start_matrix
from fusebench.tasks.lifecycle import recorded_run
from fusebench.tasks.suite import check_cells, run_cells_here, run_cells_on_workers


@flow(name="suite")
def suite(config: SuiteConfig, out: str | None = None) -> str:
    """Benchmark every model at every dtype and size with every variant."""
    models = load_models(config)
    planned = plan_cells(config, models)
    check_cells([data for _, data in planned], config.pool)
    with recorded_run("suite", config, out) as run_dir:
        matrix = start_matrix(config, models, planned, run_dir)
        if config.pool:
            run_cells_on_workers(matrix, config.pool, config.wait_s)
        else:
            run_cells_here(matrix, resolve_name(JOBS["benchmark"].flow), out)
    return str(run_dir)
