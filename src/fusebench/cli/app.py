"""The commands, in the order that `--help` lists them."""

from importlib import import_module
from typing import Annotated

import typer

from fusebench import __version__

# Each is a module of this package, with a function of the same name or a `group`.
_COMMANDS = (
    "run",
    "tune",
    "apply",
    "bisect",
    "init",
    "report",
    "analyze",
    "compare",
    "accuracy",
    "autofuse",
    "profile",
    "kernel",
    "fetch",
    "doctor",
    "serve",
    "deploy",
    "rerun",
    "history",
    "convert",
)
# Whatever follows the program's name is the program's, with or without `--`.
_WRAPPERS = ("profile", "kernel")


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


def build_app(asked: str | None = None) -> typer.Typer:
    """Build the app. If `asked` names a command, load only that one: loading all takes over a second."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in (asked,) if asked in _COMMANDS else _COMMANDS:
        module = import_module(f"fusebench.cli.{name}")
        if hasattr(module, "group"):
            app.add_typer(module.group, name=name)
        else:
            settings = {"allow_interspersed_args": name not in _WRAPPERS}
            app.command(context_settings=settings)(getattr(module, name))
    return app
