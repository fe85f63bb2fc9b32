"""The steps of a kernel run, each of which stores what it found."""

import logging
from pathlib import Path

from fusebench import runs, secrets
from fusebench.config.kernel import KernelConfig
from fusebench.custom_kernels.launch import LOG, launch
from fusebench.custom_kernels.prints import read_prints
from fusebench.custom_kernels.reading import read_launches
from fusebench.custom_kernels.runs import prints_in, record_prints, record_profile
from fusebench.devices.discovery import resolve_device
from fusebench.devices.lock import hold

logger = logging.getLogger(__name__)


def run_kernel(config: KernelConfig, run_dir: Path) -> Path:
    """Return the folder of its profile. Its prints are kept even if it fails: that is when they help."""
    options = config.device_options
    if config.simulator:
        # The simulator keeps every core of the host busy, which would spoil a timing on the CPU.
        device, held = None, resolve_device("cpu", options)
        runs.update_result(run_dir, device=f"{config.simulator} (simulator)")
    else:
        name = "npu:0" if config.device == "auto" else config.device
        device = held = resolve_device(name, options, env=secrets.resolve_env(config.env), needs_torch=False)
        runs.update_result(run_dir, device=held.fingerprint.get("device_name"), fingerprint=held.fingerprint)
    try:
        with hold(held, options.wait_s, run_dir.name):
            logger.info("Running under msprof op. Its output goes to %s", run_dir / LOG)
            return launch(config, device, run_dir)
    finally:
        if (run_dir / LOG).exists():
            record_prints(run_dir, read_prints(run_dir / LOG))


def pull_prints(log: Path, run_dir: Path) -> None:
    record_prints(run_dir, prints_in(log))


def analyze_launches(profile: Path, baseline: str | None, run_dir: Path) -> None:
    before = (read_launches(Path(baseline)), Path(baseline)) if baseline else None
    record_profile(run_dir, read_launches(profile), profile, before)
