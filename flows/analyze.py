"""Explain a profile: where the step went, its operators, and what to change."""

from prefect import flow

from fusebench.config.analyze import AnalyzeConfig
from fusebench.tasks.analyze import analyze_profile
from fusebench.tasks.lifecycle import recorded_run


@flow
def analyze(config: AnalyzeConfig, out: str | None = None) -> str:
    with recorded_run("analyze", config, out) as run_dir:
        analyze_profile(config, run_dir)
    return str(run_dir)
