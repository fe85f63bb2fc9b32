"""`fusebench accuracy`: two runs of a model, tensor by tensor."""

from pathlib import Path
from typing import Annotated

import typer

from fusebench.cli.output import JsonOption, OutOption, finish, settings_in
from fusebench.config.accuracy import AccuracyConfig
from fusebench.config.loading import config_of_command
from fusebench.direct import compare_tensors
from fusebench.jobs import outcome_of


def accuracy(
    context: typer.Context,
    reference: Annotated[Path, typer.Argument(help="The tensors taken as right: npy files or raw dumps.")],
    actual: Annotated[Path, typer.Argument(help="The tensors to check, in either form.")],
    graph: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The GE Build graph of ACTUAL, to match fused operators."),
    ] = None,
    reference_graph: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The GE Build graph of REFERENCE.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a limit: thresholds.fail_cosine=0.999."),
    ] = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two folders of tensors, and name the operator where they part. Exits with 3 on a FAIL."""
    config = config_of_command(AccuracyConfig, settings_in(context, AccuracyConfig), overrides)
    finish(outcome_of(compare_tensors(config, out)), as_json)
