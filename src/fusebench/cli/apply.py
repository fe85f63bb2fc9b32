"""`fusebench apply`: run a program, unchanged, with the recipes that were found for it."""

import os
from typing import Annotated

import typer

from fusebench.config.stored import find_run
from fusebench.errors import InputError
from fusebench.program.recipes import environment_with_recipes


def apply(
    run: Annotated[str, typer.Argument(help="The folder or id of a run of `fusebench tune -- COMMAND`.")],
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
) -> None:
    """Run a program with its recipes. Each model gets its own just before its first call."""
    env = environment_with_recipes(find_run(run))
    try:
        # The program takes this process's place, and so keeps its input, its output and its exit status.
        os.execvpe(command[0], command, env)
    except OSError as error:
        raise InputError(f"Cannot start {command[0]}: {error.strerror}.") from None
