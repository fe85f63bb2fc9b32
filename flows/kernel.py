"""Profile a custom kernel, and say what bounds it."""

from pathlib import Path

from prefect import flow

from fusebench.config.kernel import KernelConfig
from fusebench.tasks.kernel import analyze_launches, pull_prints, run_kernel
from fusebench.tasks.lifecycle import recorded_run


@flow
def kernel(config: KernelConfig, out: str | None = None) -> str:
    """Run a kernel's program under msprof op, on a device or in the simulator, and analyse its counters."""
    with recorded_run("kernel", config, out) as run_dir:
        profile = run_kernel(config, run_dir) if config.command else config.profile
        if config.log:
            pull_prints(Path(config.log), run_dir)
        if profile:
            analyze_launches(Path(profile), config.baseline, run_dir)
    return str(run_dir)
