"""The command line's entry point: progress on standard error, and a fault as one message."""

import io
import logging
import sys

from fusebench import secrets
from fusebench.cli.app import build_app
from fusebench.errors import FusebenchError
from fusebench.render.document import printable

_INTERRUPTED = 130


class _ProgressFormatter(logging.Formatter):
    """A message may quote a workload's error, with its secrets and its escape characters."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%H:%M:%S')}  {printable(secrets.mask(record.message))}"


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show a name must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    progress = logging.StreamHandler(sys.stderr)
    progress.setFormatter(_ProgressFormatter())
    logger = logging.getLogger("fusebench")
    logger.addHandler(progress)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        build_app(*sys.argv[1:2])(prog_name="fusebench")
    except (FusebenchError, OSError) as error:
        print(f"Error: {printable(secrets.mask(str(error)))}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, FusebenchError) else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
