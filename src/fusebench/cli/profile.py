"""`fusebench profile`: any program, captured and analysed."""

from typing import Annotated

import typer

from fusebench.cli.commands import name_of, words_or_line
from fusebench.cli.output import JsonOption, OutOption, SetOption, settings_in
from fusebench.cli.run import run_and_finish
from fusebench.config.loading import config_of_command
from fusebench.config.profile import MsprofOptions, ProfileConfig, TorchOptions


def profile(
    context: typer.Context,
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    device: Annotated[str, typer.Option(help="auto, cpu, cuda:N or npu:N.")] = "auto",
    name: Annotated[
        str | None, typer.Option(help="Names the run. By default, the script or program.")
    ] = None,
    aic_metrics: Annotated[
        str | None, typer.Option(metavar="GROUP", help="NPU: the counters, such as Memory or L2Cache.")
    ] = None,
    task_time: Annotated[str, typer.Option(metavar="LEVEL", help="NPU: l0 (times only), l1 or l2.")] = "l1",
    aicpu: Annotated[
        bool, typer.Option("--aicpu", help="NPU: record the details of AI CPU operators.")
    ] = False,
    hccl: Annotated[bool, typer.Option("--hccl", help="NPU: record communication.")] = False,
    runtime_api: Annotated[
        bool, typer.Option("--runtime-api", help="NPU: record runtime API calls.")
    ] = False,
    dvpp: Annotated[bool, typer.Option("--dvpp", help="NPU: record the media processing units.")] = False,
    memory: Annotated[
        bool, typer.Option("--memory", help="CPU and CUDA: record torch's allocations.")
    ] = False,
    stacks: Annotated[
        bool, typer.Option("--stacks", help="CPU and CUDA: record Python stacks and modules.")
    ] = False,
    overrides: SetOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Profile a program, with msprof on an NPU and torch.profiler elsewhere, and analyse the result."""
    data = {
        "name": name or name_of(command),
        "command": words_or_line(command),
        "device": device,
        "msprof": settings_in(context, MsprofOptions),
        "torch": settings_in(context, TorchOptions),
    }
    run_and_finish(config_of_command(ProfileConfig, data, overrides), out, as_json)
