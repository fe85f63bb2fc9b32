"""Faults on their way to Prefect, which stores every message, and faults that must not end a run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE

from fusebench.errors import FusebenchError
from fusebench.render.document import printable
from fusebench.secrets import mask

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")


def stage(**options: Any) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Prefect's `task`, with masked errors and no cache: a measurement is only worth anything when new."""
    return lambda function: Task(masked_errors()(function), cache_policy=NO_CACHE, **options)


@contextmanager
def masked_errors() -> Iterator[None]:
    """Prefect makes an error's text a state's message, and pickles a flow's. The type stays if it can."""
    try:
        yield
    except Exception as error:
        error.args = tuple(mask(part) if isinstance(part, str) else part for part in error.args)
        vars(error).update({key: mask(part) for key, part in vars(error).items() if isinstance(part, str)})
        if mask(str(error)) != str(error):
            raise FusebenchError(mask(f"{type(error).__name__}: {error}")) from None
        raise


@contextmanager
def tolerated(consequence: str) -> Iterator[None]:
    """Warn of an error in the block, and go on."""
    try:
        yield
    except Exception as error:
        logger.warning("%s: %s", consequence, mask(str(error) or type(error).__name__))


def _is_no_signal(record: logging.LogRecord) -> bool:
    """Drop a task's report of Cancel as a crash. Its flow can tell them apart, and logs which it was."""
    return "aborted by a termination signal" not in record.getMessage()


def _masked(record: logging.LogRecord) -> bool:
    """Mask a log record, whose traceback also quotes the errors behind the one that was masked."""
    record.msg, record.args = printable(mask(record.getMessage())), None
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        record.exc_text, record.exc_info = printable(mask(traceback)), None
    return True


logging.getLogger("prefect.task_runs").addFilter(_is_no_signal)
logging.getLogger("prefect.task_runs").addFilter(_masked)
logging.getLogger("prefect.flow_runs").addFilter(_masked)
