"""The task of the `compare` flow."""

from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from fusebench.config.compare import CompareConfig
from fusebench.profiles.sides import compare_into


@task(cache_policy=NO_CACHE)
def compare_profiles(config: CompareConfig, run_dir: Path) -> None:
    compare_into(config.model_dump(), run_dir)
