"""A run of `analyze` or `compare` from the command line, which needs no Prefect."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusebench import runs
from fusebench.errors import InputError


@contextmanager
def direct_run(flow: str, name: str, config: object, out: Path | None) -> Iterator[Path]:
    """Yield a new run folder and record how the block ends. Bad input leaves no folder behind."""
    run_dir = runs.start_run(flow, name, config, out)
    try:
        yield run_dir
    except InputError:
        shutil.rmtree(run_dir, ignore_errors=True)
        raise
    except BaseException as error:
        status: runs.Status = "failed" if isinstance(error, Exception) else "interrupted"
        runs.finish_run(run_dir, status, str(error) or type(error).__name__)
        raise
    runs.finish_run(run_dir)
