"""From a captured model to the config that measures it."""

import io
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from fusebench import runs, secrets
from fusebench.config.loading import config_of_command
from fusebench.config.profile import ProfileConfig
from fusebench.config.tune import TuneConfig
from fusebench.config.validation import validate
from fusebench.errors import InputError
from fusebench.files import write_text
from fusebench.program.watching import Program, capture
from fusebench.worker.program.frames import is_own
from fusebench.worker.program.records import ModelRecord, ProcessRecord

_HEADER = """\
# yaml-language-server: $schema={schema}
# {label}, as `{command}` calls it.
# Each worker runs the program up to this model's first call, so the model follows your code.
# The calls are those that were captured. They may be private, so git ignores their folder.
"""
_VARIANTS = """\
variants:
  - name: control              # no change: shows how noisy this machine is
  # - name: bf16
  #   optimizations: [{autocast: bf16}]
  # - name: compiled
  #   optimizations: [torch_compile]
"""


def checked_command(command: str | Sequence[str], origin: str) -> list[str]:
    """Return the command's words, or raise InputError if it cannot start here."""
    return validate(ProfileConfig, {"name": "-", "command": command}, origin=origin).command


def tune_config(data: dict[str, Any], overrides: Sequence[str]) -> TuneConfig:
    return config_of_command(TuneConfig, data, overrides)


def settings_only(name: str, overrides: Sequence[str]) -> TuneConfig:
    """Check the user's settings before the program runs, on a workload that stands for the captured ones."""
    workload = {"kind": "objects", "params": {"model": os.devnull, "calls": os.devnull}}
    return tune_config({"name": name, "workload": workload}, overrides)


def config_data(name: str, process: ProcessRecord, model: ModelRecord, from_file: bool) -> dict[str, Any]:
    """Return a config whose workers run under the program's Python, on its device and with its threads."""
    params: dict[str, Any] = {"calls": model["calls_file"], "saved_on": model["device"]}
    if from_file:
        params["model"] = model["model_file"]
    else:
        first, *rest = process["arguments"]
        script = first if first in ("-m", "-c") else str(Path(process["cwd"], first))
        params["program"] = {
            "run": [script, *rest],
            "cwd": process["cwd"],
            "class_name": model["identity"]["class_name"],
            "number": model["number_in_class"],
        }
    if model["component"]:
        params["module"] = model["component"]
    # A script's own folder is on the path once the script is run.
    if folders := _own_folders(process["import_path"][0 if from_file else 1 :]):
        params["import_path"] = folders
    data: dict[str, Any] = {"name": name[:100], "device": model["device"]}
    if process["python"] != sys.executable:
        data["python"] = process["python"]
    data["workload"] = {"kind": "objects", "params": params}
    visible = process["visible_devices"]
    if env := {key: value for key, value in visible.items() if os.environ.get(key) != value}:
        data["workload"]["env"] = env
    if model["device"] == "cpu":
        data["measure"] = {"threads": model["threads"]}
    return data


def _own_folders(path: Sequence[str]) -> list[str]:
    return [folder for folder in dict.fromkeys(path) if is_own(f"{folder}/") and Path(folder).is_dir()]


def write_configs(program: Program, name: str, first: Path, schema: str) -> list[Path]:
    """Capture the program beside `first`, the costliest model's config. Return the file of each model."""
    folder = first.parent.absolute()
    try:
        found = capture(program, folder / runs.CAPTURE, keep_models=False)
        texts: dict[Path, str] = {}
        for model, record in found.worth_tuning:
            own = name if len(found.worth_tuning) == 1 else f"{name}-{model.name}"
            data = _relative(config_data(own, found.process, record, from_file=False), folder)
            command = " ".join(secrets.mask(shlex.join(program.command)).split())[:200]
            header = _HEADER.format(schema=schema, label=model.label, command=command)
            texts[first.with_stem(f"{first.stem}-{model.name}") if texts else first] = (
                header + _as_yaml(data) + _VARIANTS
            )
        if taken := [path for path in texts if path.exists()]:
            raise InputError(f"{taken[0]} exists and is left alone. Name another folder.")
    except BaseException:
        shutil.rmtree(folder / runs.CAPTURE, ignore_errors=True)
        raise
    write_text(folder / runs.CAPTURE / ".gitignore", "*\n")
    for path, text in texts.items():
        write_text(path, text)
    return list(texts)


def _relative(data: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Write paths from the config's folder, so that it can move with its repository."""
    params = data["workload"]["params"]
    program = params["program"]
    params["calls"], program["cwd"] = (
        os.path.relpath(path, folder) for path in (params["calls"], program["cwd"])
    )
    if Path(script := program["run"][0]).is_relative_to(cwd := (folder / program["cwd"]).resolve()):
        program["run"][0] = str(Path(script).relative_to(cwd))
    if secrets.storable_config(data) != data:
        raise InputError("The command holds a secret, which the config would store. Give it in a variable.")
    return data


def _as_yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.dump(data, text)
    return text.getvalue()
