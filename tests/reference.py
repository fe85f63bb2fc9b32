"""The manual's reference pages, made from the code. `make docs` writes them."""

import json
import re
from pathlib import Path

import typer

from fusebench.cli.app import build_app
from fusebench.config.history import HistorySettings
from fusebench.config.jobs import JOBS
from fusebench.config.kind import kinds
from fusebench.config.schedule import DeploymentFile
from fusebench.config.schema import benchmark_schema
from fusebench.files import write_json

DOCS = Path(__file__).parents[1] / "docs"
_MADE = "This page is generated from the code by `make docs`."


def _cell(text):
    return " ".join(str(text).split()).replace("|", "\\|")


def _commands(command, path):
    inner = getattr(command, "commands", {})
    if not inner:
        names = {one: one.metavar or one.name.upper() for one in command.params}
        arguments = [
            names[one] if one.required or names[one].startswith("[") else f"[{names[one]}]"
            for one in command.params
            if one.param_type_name == "argument"
        ]
        rows = []
        for one in command.params:
            takes = "" if getattr(one, "is_flag", True) else f" {names[one]}"
            name = names[one] if one.param_type_name == "argument" else ", ".join(one.opts) + takes
            rows.append(f"| `{_cell(name)}` | {_cell(one.help or '')} |")
        usage = " ".join([path, *arguments])
        table = "\n".join(["| Argument or option | Meaning |", "|---|---|", *rows])
        yield f"## {path}\n\n`{usage}`\n\n{_cell(command.help)}\n\n{table}"
    for name, one in inner.items():
        yield from _commands(one, f"{path} {name}")


def commands():
    parts = _commands(typer.main.get_command(build_app()), "fusebench")
    intro = f"# Reference: commands\n\nEvery command also has `--help`. {_MADE}"
    return "\n\n".join([intro, *parts]) + "\n"


def _kinds(schema):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return [f"[{name}](#{name.lower()})"]
    if "anyOf" in schema:
        return [kind for one in schema["anyOf"] for kind in _kinds(one)]
    if "enum" in schema or "const" in schema:
        return [f"`{value}`" for value in schema.get("enum") or [schema["const"]]]
    if schema.get("type") == "array":
        return [f"list of {', '.join(_kinds(schema['items']))}" if schema.get("items") else "list"]
    words = {"string": "text", "object": "mapping", "boolean": "true or false", "null": None}
    return list(filter(None, [words.get(schema.get("type"), schema.get("type", "any"))]))


def _keys(title, schema, without=()):
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for key, one in schema["properties"].items():
        if key not in without:
            default = "required" if key in schema.get("required", ()) and key != "name" else ""
            if one.get("default") not in (None, "", []):
                default = f"`{json.dumps(one['default']).removesuffix('.0')}`"
            takes = ", ".join(dict.fromkeys(_kinds(one)))
            rows.append(f"| `{key}` | {takes} | {_cell(default)} | {_cell(one.get('description', ''))} |")
    return f"### {title}\n\n" + "\n".join(rows)


def settings():
    files = {f"flow: {flow}": job.config for flow, job in JOBS.items()}
    files |= {"A deployment file": DeploymentFile, "The history's settings": HistorySettings}
    params = {f"kind: {name}": kind.params for name, kind in kinds().items() if kind.params}
    parts, groups = [], {}
    for heading, models in (("Files", files), ("workload.params, by kind", params)):
        parts.append(f"## {heading}")
        for title, model in models.items():
            schema = model.model_json_schema()
            groups |= schema.get("$defs", {})
            if title == "flow: benchmark":
                schema["properties"]["sweep"] = benchmark_schema()["properties"]["sweep"]
            extends = title != "flow: benchmark" and issubclass(model, JOBS["benchmark"].config)
            inherited = (
                JOBS["benchmark"].config.model_fields.keys() - model.__annotations__.keys() if extends else ()
            )
            parts.append(
                _keys(title, schema, inherited) + "\n\nIt also takes every key of a benchmark." * extends
            )
    parts += ["## Groups of keys", *(_keys(name, groups[name]) for name in sorted(groups))]
    intro = f"# Reference: settings\n\nA key without a default is unset or empty until you give it. {_MADE}"
    return re.sub(r"\|  \|", "| |", "\n\n".join([intro, *parts])) + "\n"


PAGES = {"cli.md": commands, "settings.md": settings}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
    write_json(DOCS / "fusebench.schema.json", benchmark_schema())
