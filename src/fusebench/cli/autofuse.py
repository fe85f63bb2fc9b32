"""`fusebench autofuse`: the vendor's comparison script, with the same options."""

from pathlib import Path
from typing import Annotated

import typer

from fusebench.autofuse.ge_plan import given_material, survey
from fusebench.cli.output import FailOnOption, JsonOption, OutOption, SetOption, settings_in
from fusebench.cli.run import run_and_finish
from fusebench.config.autofuse import AutofuseConfig
from fusebench.config.loading import config_of_command


def autofuse(
    context: typer.Context,
    whole_graph: Annotated[
        Path, typer.Option("-f", "--whole_graph", "--whole-graph", help="The Build graph, as txt or JSON.")
    ],
    subgraph_dir: Annotated[
        Path,
        typer.Option(
            "-d",
            "--subgraph_dir",
            "--subgraph-dir",
            help="The folder of <op>_origin_subgraph.air or <op>.txt files.",
        ),
    ],
    dump_path: Annotated[
        Path, typer.Option("-p", "--dump_path", "--dump-path", help="The folder of dumps, raw or as npy.")
    ],
    output_path: Annotated[
        Path, typer.Option("-o", "--output_path", "--output-path", help="The folder for the workbook.")
    ] = Path(),
    library: Annotated[
        Path | None, typer.Option(help="The path of ExecuteGraph_C.so, unless it is on PYTHONPATH.")
    ] = None,
    overrides: SetOption = None,
    out: OutOption = None,
    fail_on: FailOnOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replay each fused operator of an Ascend graph with autofuse off and on."""
    data = {"name": f"autofuse-{whole_graph.stem}"[:100], "replay": {"library": library}}
    config = config_of_command(AutofuseConfig, settings_in(context, AutofuseConfig) | data, overrides)
    # Bad files are refused before a flow has to start.
    survey(given_material(config), config.operators)
    run_and_finish(config, out, as_json, fail_on or ())
