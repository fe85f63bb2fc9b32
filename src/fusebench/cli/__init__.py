"""The command line. Each command module has a `register(app)` and imports its work only when called."""

import io
import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import typer

from fusebench import __version__, secrets
from fusebench.errors import FusebenchError
from fusebench.reports.document import printable

_COMMANDS = (
    "run",
    "init",
    "report",
    "analyze",
    "compare",
    "accuracy",
    "convert",
    "autofuse",
    "profile",
    "kernel",
    "fetch",
    "doctor",
    "serve",
    "deploy",
    "rerun",
    "history",
)
_INTERRUPTED = 130


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Did an optimisation make my model faster, is the output still right, and which operators explain it?"""


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in _COMMANDS:
        if find_spec(f"fusebench.cli.{name}"):
            import_module(f"fusebench.cli.{name}").register(app)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show a name must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    progress = logging.StreamHandler(sys.stderr)
    progress.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("fusebench")
    logger.addHandler(progress)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        build_app()(prog_name="fusebench")
    except (FusebenchError, OSError) as error:
        typer.echo(f"Error: {printable(secrets.mask(str(error)))}", err=True)
        sys.exit(error.exit_code if isinstance(error, FusebenchError) else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
