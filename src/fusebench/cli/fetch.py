"""`fusebench fetch`: download a job's source and weights now, so that its runs need no network."""

from typing import Annotated

import typer

from fusebench.cli.output import JsonOption, SetOption, show
from fusebench.config.loading import load_config


def fetch(
    config: Annotated[str, typer.Argument(help="A preset's name or a YAML file.")],
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Download a job's source and weights, so that later runs need no network."""
    # Here, so that a timed command such as `convert` does not wait for httpx.
    from fusebench.suite.prefetch import prefetch

    fetched = prefetch(load_config(config, overrides or ()))
    told = [
        f"Source {source.url} at {source.ref}: {source.commit or 'a plain folder'}"
        for source in fetched.sources
    ]
    told += [f"Weights {weights.name}: {weights.path}" for weights in fetched.weights]
    show(fetched, [*told, "Ready to run offline." if told else "Nothing to fetch."], as_json)
