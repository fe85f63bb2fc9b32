"""The jobs that only read files, run without Prefect. Each returns its run's folder."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from fusebench import jobs, runs
from fusebench.accuracy import results as accuracy
from fusebench.config.accuracy import AccuracyConfig
from fusebench.config.analyze import AnalyzeConfig
from fusebench.config.base import JobConfig
from fusebench.config.compare import CompareConfig
from fusebench.config.jobs import job_of
from fusebench.config.kernel import KernelConfig
from fusebench.config.loading import config_of_command
from fusebench.config.validation import validate
from fusebench.custom_kernels.comparing import compare
from fusebench.custom_kernels.discovery import is_kernel_profile
from fusebench.custom_kernels.reading import read_launches
from fusebench.custom_kernels.runs import prints_in, record_prints, record_profile
from fusebench.errors import InputError
from fusebench.profiles.analysis import analyze_configured
from fusebench.profiles.sides import compare_configured


def run(
    config: JobConfig, out: Path | None, work: Callable[[Path], object], keep_partial: bool = False
) -> Path:
    """Do `work` in a new run folder, record how it ends, and write the reports.

    Bad input leaves no folder, unless `keep_partial` says that the work has stored what it could.
    """
    run_dir = runs.start_run(job_of(config).name, config.name, config, out)
    try:
        work(run_dir)
    except InputError as error:
        if keep_partial:
            runs.finish_run(run_dir, "failed", str(error))
            jobs.write_reports(run_dir)
        else:
            shutil.rmtree(run_dir, ignore_errors=True)
            runs.release(run_dir)
        raise
    except BaseException as error:
        reason = str(error) or type(error).__name__
        runs.finish_run(run_dir, "failed" if isinstance(error, Exception) else "interrupted", reason)
        raise
    runs.finish_run(run_dir)
    jobs.write_reports(run_dir)
    return run_dir


def compare_tensors(config: AccuracyConfig, out: Path | None) -> Path:
    return run(config, out, partial(accuracy.store, accuracy.compare(config), config), keep_partial=True)


def analyze_profile(
    path: Path, choices: Mapping[str, object], overrides: Sequence[str], out: Path | None
) -> Path:
    """Analyse a model's profile or a kernel's. `choices` are keys of an AnalyzeConfig."""
    if is_kernel_profile(path):
        if any(choices.values()) or overrides:
            raise InputError(
                f"{path}: is a kernel profile, which takes no --capture, --step, --rank or --set."
            )
        return analyze_kernel(path, out)
    config = config_of_command(AnalyzeConfig, {"profile": path, **choices}, overrides)
    return run(config, out, partial(analyze_configured, config))


def compare_profiles(baseline: Path, variant: Path, choices: Mapping[str, object], out: Path | None) -> Path:
    """Compare two profiles of a model or of a kernel. `choices` are keys of a CompareConfig."""
    if is_kernel_profile(baseline) or is_kernel_profile(variant):
        if any(choices.values()):
            raise InputError("Kernel profiles have no captures, steps or ranks to choose from.")
        return compare_kernels(baseline, variant, out)
    config = config_of_command(CompareConfig, {"baseline": baseline, "variant": variant, **choices})
    return run(config, out, partial(compare_configured, config))


def analyze_kernel(path: Path, out: Path | None) -> Path:
    launches = read_launches(path)
    config = _kernel_config(launches[0].name, profile=path)
    return run(config, out, lambda run_dir: record_profile(run_dir, launches, path))


def compare_kernels(baseline: Path, variant: Path, out: Path | None) -> Path:
    before, after = read_launches(baseline), read_launches(variant)
    compare(before, after)  # Refuses unlike sides before a folder is made.
    config = _kernel_config(after[0].name, profile=variant, baseline=baseline)
    return run(config, out, lambda run_dir: record_profile(run_dir, after, variant, (before, baseline)))


def extract_prints(log: Path, out: Path | None) -> Path:
    prints = prints_in(log)
    return run(_kernel_config(log.stem, log=log), out, lambda run_dir: record_prints(run_dir, prints))


def _kernel_config(name: str, **paths: Path) -> KernelConfig:
    # Without its build's hash, so that the versions of a kernel share a name in the history.
    name = re.sub("_[0-9a-f]{32}.*", "", name)[:100] or "kernel"
    return validate(KernelConfig, {"name": name, **{key: str(path) for key, path in paths.items()}})
