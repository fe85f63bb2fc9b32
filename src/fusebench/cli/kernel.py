"""`fusebench kernel`: a custom kernel under msprof op, or the prints in its log."""

from pathlib import Path
from typing import Annotated

import typer

from fusebench.cli.commands import name_of
from fusebench.cli.output import JsonOption, OutOption, SetOption, finish, settings_in
from fusebench.cli.run import run_and_finish
from fusebench.config.kernel import KernelConfig
from fusebench.config.loading import config_of_command
from fusebench.direct import extract_prints
from fusebench.errors import InputError
from fusebench.jobs import outcome_of


def kernel(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- PROGRAM [ARGUMENT]...", help="What launches the kernel.")
    ] = None,
    simulator: Annotated[
        str | None,
        typer.Option("--simulator", "--soc-version", metavar="CHIP", help="Simulate, say, Ascend910B2."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="npu:N", help="The NPU to run on.")] = "npu:0",
    kernel_name: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX", help="Only the kernels whose names start so.")
    ] = None,
    launch_count: Annotated[int, typer.Option(metavar="N", help="How many launches to profile.")] = 1,
    aic_metrics: Annotated[
        list[str] | None, typer.Option(metavar="GROUP", help="Such as Memory. By default, all.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Compare with this earlier run or OPPROF folder.")
    ] = None,
    prints: Annotated[
        Path | None, typer.Option(metavar="LOG", help="Run nothing: pull text and tensors out of this log.")
    ] = None,
    overrides: SetOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Profile a custom Ascend kernel. To read an existing OPPROF folder, use `analyze`."""
    if bool(command) == bool(prints):
        raise InputError("Give either a program, as in `fusebench kernel -- ./add`, or --prints LOG.")
    if prints:
        finish(outcome_of(extract_prints(prints, out)), as_json)
    assert command
    if Path(command[0]).is_dir():
        raise InputError(f"{command[0]} is a folder. To read it, run `fusebench analyze {command[0]}`.")
    data = settings_in(context, KernelConfig) | {"name": name_of(command[:2])}
    run_and_finish(config_of_command(KernelConfig, data, overrides), out, as_json)
