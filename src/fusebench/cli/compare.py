"""`fusebench compare`: what changed between two profiles."""

from pathlib import Path
from typing import Annotated

import typer

from fusebench import direct, jobs
from fusebench.cli.analyze import RankOption
from fusebench.cli.output import JsonOption, OutOption, finish, settings_in
from fusebench.config.compare import CompareConfig

CaptureOption = Annotated[
    str | None,
    typer.Option(metavar="WHICH", help="One of that side's captures: its number or a part of its name."),
]
_STEP_HELP = "Only this step of that side. May be repeated."


def compare(
    context: typer.Context,
    baseline: Annotated[
        Path, typer.Argument(help="The profile from before: its file, or any folder above it.")
    ],
    variant: Annotated[Path, typer.Argument(help="The profile from after.")],
    baseline_capture: CaptureOption = None,
    variant_capture: CaptureOption = None,
    baseline_steps: Annotated[
        list[int] | None, typer.Option("--baseline-step", metavar="N", min=0, help=_STEP_HELP)
    ] = None,
    variant_steps: Annotated[
        list[int] | None, typer.Option("--variant-step", metavar="N", min=0, help=_STEP_HELP)
    ] = None,
    ranks: RankOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two profiles: which operators were replaced, and where the difference in time comes from."""
    choices = settings_in(context, CompareConfig)
    del choices["baseline"], choices["variant"]
    finish(jobs.outcome_of(direct.compare_profiles(baseline, variant, choices, out)), as_json)
