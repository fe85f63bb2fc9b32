"""A matrix of benchmarks, each a subflow, with one summary."""

from prefect import flow

from fusebench.config.suite import SuiteConfig
from fusebench.flows.benchmark import benchmark
from fusebench.service.cells import check_cells, run_cells_here, run_cells_on_workers
from fusebench.service.faults import masked_errors
from fusebench.suite.matrix import load_models, plan_cells, runnable, start_matrix
from fusebench.tasks.lifecycle import recorded_run


@flow(name="suite")
def suite(config: SuiteConfig, out: str | None = None) -> str:
    """Benchmark every model at every dtype and size with every variant."""
    with masked_errors():
        models = load_models(config)
        planned = plan_cells(config, models)
        check_cells([runnable(config, data) for _, data in planned], config.pool)
    with recorded_run("suite", config, out) as run_dir:
        matrix = start_matrix(config, models, planned, run_dir)
        if config.pool:
            run_cells_on_workers(matrix, config.pool, config.wait_s)
            # Those that went on while the suite was dead have finished only now.
            if matrix.reopen_outdated():
                run_cells_on_workers(matrix, config.pool, config.wait_s)
        else:
            run_cells_here(matrix, benchmark, out)
    return str(run_dir)
