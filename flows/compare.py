"""Compare two profiles: what was replaced, and where the difference in time comes from."""

from prefect import flow

from fusebench.config.compare import CompareConfig
from fusebench.tasks.compare import compare_profiles
from fusebench.tasks.lifecycle import recorded_run


@flow
def compare(config: CompareConfig, out: str | None = None) -> str:
    with recorded_run("compare", config, out) as run_dir:
        compare_profiles(config, run_dir)
    return str(run_dir)
