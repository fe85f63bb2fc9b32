"""The command line's entry point: progress on standard error, and a fault as one message."""

import io
import sys

from fusebench import secrets
from fusebench.cli.app import build_app
from fusebench.errors import FusebenchError
from fusebench.render.document import printable
from fusebench.render.progress import progress_shown

_INTERRUPTED = 130


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show a name must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with progress_shown():
            build_app(*sys.argv[1:2])(prog_name="fusebench")
    except (FusebenchError, OSError) as error:
        print(f"Error: {printable(secrets.mask(str(error)))}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, FusebenchError) else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
