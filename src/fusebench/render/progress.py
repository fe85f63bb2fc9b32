"""A run's progress, as lines on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fusebench import secrets
from fusebench.render.document import printable


class _ProgressFormatter(logging.Formatter):
    """A message may quote a workload's error, with its secrets and its escape characters."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%H:%M:%S')}  {printable(secrets.mask(record.message))}"


@contextmanager
def progress_shown() -> Iterator[None]:
    logger, progress = logging.getLogger("fusebench"), logging.StreamHandler(sys.stderr)
    progress.setFormatter(_ProgressFormatter())
    level, propagates = logger.level, logger.propagate
    logger.addHandler(progress)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(progress)
        logger.setLevel(level)
        logger.propagate = propagates
