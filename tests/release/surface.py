"""Everything public, one fact a line. Run as a module to print the list."""

import inspect
import json

import typer

import fusebench
from fusebench.cli.app import build_app
from fusebench.config.history import HistorySettings
from fusebench.config.jobs import JOBS
from fusebench.config.kind import kinds
from fusebench.config.presets import presets
from fusebench.config.schedule import DeploymentFile


def python_names():
    for name in fusebench.__all__:
        value = getattr(fusebench, name)
        yield f"python {name}"
        if inspect.isclass(value) and not issubclass(value, Exception):
            public = [key for key in vars(value) if key[0] != "_" or key in ("__init__", "__enter__")]
            for key in public:
                yield from _signature(f"{name}.{key}", getattr(value, key))
        elif inspect.isfunction(value):
            yield from _signature(name, value)


def _signature(name, function):
    yield f"python {name}"
    for at, parameter in enumerate(
        inspect.signature(function).parameters.values() if callable(function) else ()
    ):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"position {at}"
        yield f"python {name} {place} {parameter.name}"
        if parameter.default is not parameter.empty:
            yield f"python {name} optional {parameter.name}"


def command_line(command=None, path="fusebench"):
    command = command or typer.main.get_command(build_app())
    yield f"command {path}"
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"command {path} ARGUMENT{at}" for at in range(1, len(arguments) + 1))
    for parameter in command.params:
        if parameter not in arguments:
            yield from (f"command {path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_line(inner, f"{path} {name}")


def config_keys():
    models = {name: job.config for name, job in JOBS.items()} | {
        f"params({kind})": model
        for kind, model in [(name, kind.params) for name, kind in kinds().items() if kind.params]
    }
    for name, model in (models | {"history": HistorySettings, "deployment": DeploymentFile}).items():
        schema = model.model_json_schema()
        yield from _keys(f"config {name}", schema, schema.get("$defs", {}))
    yield from (f"preset {name}" for name in presets())


def _keys(path, schema, definitions):
    if "$ref" in schema:
        yield from _keys(path, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for inner in (*schema.get("anyOf", ()), schema.get("items")):
        if inner:
            yield from _keys(path, inner, definitions)
    yield from (f"{path} = {json.dumps(value)}" for value in schema.get("enum", ()))
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        if key in schema.get("required", ()):
            yield f"required {path}.{key}"
        yield from _keys(f"{path}.{key}", inner, definitions)


def surface():
    return sorted({*python_names(), *command_line(), *config_keys()})


if __name__ == "__main__":
    print("\n".join(surface()))
