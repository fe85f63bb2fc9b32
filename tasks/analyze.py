"""The task of the `analyze` flow."""

from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from fusebench.config.analyze import AnalyzeConfig
from fusebench.profiles.analysis import analyze_configured


@task(cache_policy=NO_CACHE)
def analyze_profile(config: AnalyzeConfig, run_dir: Path) -> None:
    analyze_configured(config, run_dir)
