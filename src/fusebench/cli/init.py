"""`fusebench init`: a config and a model file that run as they are, and the schema for editors."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fusebench.cli.commands import name_of, words_or_line
from fusebench.config.measure import Limits
from fusebench.config.presets import presets, presets_folder
from fusebench.config.schema import benchmark_schema
from fusebench.errors import InputError, suggest
from fusebench.files import read_text, write_json, write_text
from fusebench.program.configs import checked_command, write_configs
from fusebench.program.watching import Program
from fusebench.runs import CAPTURE

_CONFIG = "fusebench.yaml"
_EXAMPLES = {_CONFIG: "example_config.txt", "model.py": "example_model.txt"}
_SCHEMA = "fusebench.schema.json"


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the files.")] = Path(),
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]", help="A Python program, whose models and calls are captured."
        ),
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(
            "--preset",
            "--from",
            metavar="NAME",
            help="Start from a preset, such as generate, train or pipeline.",
        ),
    ] = None,
) -> None:
    """Write a config for the models of a program, or a commented config and a model file to start from."""
    if "--" in sys.argv and command and sys.argv[sys.argv.index("--") + 1 :][1:] == command:
        # No folder was named, so the program's name was taken for one.
        folder, command = Path(), sys.argv[sys.argv.index("--") + 1 :]
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder.")
    if preset and command:
        raise InputError("Give --preset or a command, not both.")
    files = {} if command else _of_preset(preset) if preset else _of_example()
    for name in files or (_CONFIG, CAPTURE):
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} exists and is left alone. Name another folder: fusebench init DIR"
            )
    for name, text in files.items():
        write_text(folder / name, text)
    written, next_step = (_capture(command, folder), "tune") if command else (list(files), "run")
    write_json(folder / _SCHEMA, benchmark_schema())
    typer.echo(f"Wrote {', '.join([*written, _SCHEMA])}. Next: fusebench {next_step} {folder / _CONFIG}")


def _capture(words: list[str], folder: Path) -> list[str]:
    program = Program(checked_command(words_or_line(words), "fusebench init"), Limits().stage_s)
    configs = write_configs(program, name_of(words), folder / _CONFIG, _SCHEMA)
    return [*(path.name for path in configs), f"{CAPTURE}/"]


def _of_example() -> dict[str, str]:
    return {name: read_text(Path(__file__).with_name(example)) for name, example in _EXAMPLES.items()}


def _of_preset(name: str) -> dict[str, str]:
    """Return a preset's config, and the Python files that the config names."""
    if name not in presets():
        raise InputError(f"--preset: '{name}' is not a preset. {suggest(name, presets())}")
    config = read_text(presets()[name])
    scripts = {path.name: read_text(path) for path in presets_folder().glob("*.py") if path.name in config}
    schema = "" if "\nflow:" in f"\n{config}" else f"# yaml-language-server: $schema={_SCHEMA}\n"
    return {_CONFIG: schema + config, **scripts}
