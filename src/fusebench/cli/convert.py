"""`fusebench convert`: GE's dump and graph files to npy and JSON, with no CANN installed."""

from pathlib import Path
from typing import Annotated

import typer

from fusebench.cli.output import JsonOption, show
from fusebench.dumps.dump_convert import FAILURE_LIST, convert_dumps
from fusebench.dumps.graph_convert import convert_graph
from fusebench.errors import InputError
from fusebench.render.units import plural

_FAILURES_SHOWN = 5

group = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Convert GE's dumps to npy, or its graphs to JSON."
)


@group.command()
def dump(
    source: Annotated[Path, typer.Argument(help="A raw dump file, or a folder of them at any depth.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the npy files.")],
    layout: Annotated[
        str | None,
        typer.Option(
            "--format",
            "-f",
            metavar="LAYOUT",
            help="Undo blocked layouts: ND for the model's own order, or NCHW, NHWC, HWCN, NCDHW, NDHWC.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Convert raw datadumps to npy, as msaccucmp does."""
    done = convert_dumps(source, out, layout)
    told = [f"Wrote {plural(done.files, 'file')} from {plural(done.dumps, 'dump')} to {out}"]
    if done.ignored:
        told.append(f"Ignored {plural(len(done.ignored), 'other file')}, such as {done.ignored[0]}")
    show({"out": out.absolute(), **vars(done)}, told, as_json)
    if done.failures:
        lines = [failure.message for failure in done.failures[:_FAILURES_SHOWN]]
        if len(done.failures) > _FAILURES_SHOWN:
            lines.append(f"All {len(done.failures):,} failures are listed in {out / FAILURE_LIST}")
        raise InputError("\n".join(lines))


@group.command()
def graph(
    source: Annotated[Path, typer.Argument(metavar="TXT", help="A ge_proto_*.txt or a binary .air file.")],
    out: Annotated[Path, typer.Option("--out", metavar="JSON", help="The file to write.")],
    no_atc: Annotated[
        bool, typer.Option("--no-atc", help="Use the built-in converter even where atc is installed.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Convert a GE graph to the JSON that `atc --mode=5` writes."""
    converter = convert_graph(source, out, use_atc=not no_atc)
    told = f"Wrote {out} with {'atc' if converter == 'atc' else 'the built-in converter'}"
    show({"out": out.absolute(), "converter": converter}, [told], as_json)
