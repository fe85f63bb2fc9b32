"""Every kind of job that a config's `flow` key can name, each as one record."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from fusebench import result
from fusebench.config.accuracy import AccuracyConfig
from fusebench.config.analyze import AnalyzeConfig
from fusebench.config.autofuse import AutofuseConfig
from fusebench.config.base import JobConfig
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.bisect import BisectConfig
from fusebench.config.compare import CompareConfig
from fusebench.config.kernel import KernelConfig
from fusebench.config.profile import ProfileConfig
from fusebench.config.suite import SuiteConfig
from fusebench.config.tune import TuneConfig


@dataclass(frozen=True)
class Job:
    """A job's flow and its report are imported on first use, since they load Prefect, pandas and plotly."""

    config: type[JobConfig]
    result: type[result.Result]

    @property
    def name(self) -> str:
        return str(self.config.model_fields["flow"].default)

    @property
    def flow(self) -> Any:
        """Return the Prefect flow NAME of `flows/NAME.py`."""
        return resolve_name(f"fusebench.flows.{self.name}:{self.name}")

    @property
    def report(self) -> Any:
        """Return the module `reports/NAME.py`."""
        return resolve_name(f"fusebench.reports.{self.name}:")


JOBS = {
    job.name: job
    for job in (
        Job(BenchmarkConfig, result.BenchmarkResult),
        Job(AnalyzeConfig, result.AnalyzeResult),
        Job(CompareConfig, result.CompareResult),
        Job(AutofuseConfig, result.AutofuseResult),
        Job(AccuracyConfig, result.AccuracyResult),
        Job(ProfileConfig, result.ProfileResult),
        Job(KernelConfig, result.KernelResult),
        Job(SuiteConfig, result.SuiteResult),
        Job(TuneConfig, result.TuneResult),
        Job(BisectConfig, result.BisectResult),
    )
}


def job_of(config: JobConfig) -> Job:
    return JOBS[config.model_dump(include={"flow"})["flow"]]
