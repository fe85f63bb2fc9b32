"""Compare two runs of a model tensor by tensor, and name the operator where they part."""

from prefect import flow

from fusebench.config.accuracy import AccuracyConfig
from fusebench.tasks.accuracy import compare_tensors
from fusebench.tasks.lifecycle import recorded_run


@flow
def accuracy(config: AccuracyConfig, out: str | None = None) -> str:
    with recorded_run("accuracy", config, out) as run_dir:
        compare_tensors(config, run_dir)
    return str(run_dir)
