"""Capture one run of a program, and explain it."""

from prefect import flow

from fusebench.config.profile import ProfileConfig
from fusebench.tasks.lifecycle import recorded_run
from fusebench.tasks.profile import analyze_capture, capture_command, export_capture, find_device


@flow
def profile(config: ProfileConfig, out: str | None = None) -> str:
    """Run a program under msprof or torch.profiler, and analyse what was recorded."""
    with recorded_run("profile", config, out) as run_dir:
        device = find_device(config)
        profiler = capture_command(config, device, run_dir)
        if profiler == "msprof":
            export_capture(config, device, run_dir)
        if profiler:
            analyze_capture(run_dir)
    return str(run_dir)
