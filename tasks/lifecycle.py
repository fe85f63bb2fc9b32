"""The start and the end of any flow's run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from fusebench import jobs, runs
from fusebench.config.base import JobConfig
from fusebench.config.loading import check_files
from fusebench.reports.markdown import to_markdown

logger = logging.getLogger(__name__)


@contextmanager
def recorded_run(flow: str, config: JobConfig, out: str | None) -> Iterator[Path]:
    """Yield a new run folder; when the block ends, however it ends, record how, report and publish."""
    check_files(config)
    run_dir = runs.start_run(flow, config.name, config, out)
    logger.info("Run folder: %s", run_dir)
    try:
        yield run_dir
    except BaseException as error:
        # Ctrl-C and Prefect's cancellation are not Exceptions.
        status: runs.Status = "failed" if isinstance(error, Exception) else "interrupted"
        with suppress(Exception):
            runs.finish_run(run_dir, status, str(error) or type(error).__name__)
            jobs.write_reports(run_dir)
        raise
    runs.finish_run(run_dir)
    report(run_dir)


@task(cache_policy=NO_CACHE)
def report(run_dir: Path) -> None:
    jobs.write_reports(run_dir)
    create_markdown_artifact(to_markdown(jobs.outcome_of(run_dir).brief))
