"""The task of the `accuracy` flow."""

from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from fusebench.accuracy import results
from fusebench.config.accuracy import AccuracyConfig


@task(cache_policy=NO_CACHE)
def compare_tensors(config: AccuracyConfig, run_dir: Path) -> None:
    results.store(results.compare(config), run_dir)
