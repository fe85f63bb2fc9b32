"""Starting a program with the hooks of `worker/program`, and reading where its time went."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from fusebench.files import read_json
from fusebench.result import ProgramLayer, ProgramModel, WatchedProgram
from fusebench.worker import startup
from fusebench.worker.program.records import (
    VARIABLE,
    ApplySettings,
    ModelRecord,
    ProcessRecord,
    WatchSettings,
)


def with_hooks(env: Mapping[str, str], settings: WatchSettings | ApplySettings | None) -> dict[str, str]:
    """Return `env` with what makes every Python in a program load the hooks.

    Without `settings` none is started, but `fusebench_hooks.worker` can be imported.
    """
    path = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    return {
        **env,
        "PYTHONPATH": os.pathsep.join(filter(None, [startup.FOLDER, path])),
        VARIABLE: json.dumps(settings or {}),
    }


def records_in(folder: Path) -> list[ProcessRecord]:
    """Return each Python's record. The one whose models took longest is first."""
    records: list[ProcessRecord] = [read_json(path) for path in folder.glob("*.json") if path.stat().st_size]
    return sorted(
        records,
        key=lambda record: (sum(model["total_s"] for model in record["models"]), record["total_s"]),
        reverse=True,
    )


def summary_of(record: ProcessRecord, total_s: float = 0.0) -> WatchedProgram:
    """Divide up the process's time, or the whole command's `total_s`. The models keep the record's order."""
    known_s = record["importing_s"] + record["loading_s"] + sum(own["total_s"] for own in record["models"])
    # Calls in several threads can add up to more than the wall time.
    total_s = max(total_s, record["total_s"], known_s)
    names: list[str] = []
    for model in record["models"]:
        name = _name_of(model)
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return WatchedProgram(
        total_s=total_s,
        importing_s=record["importing_s"],
        loading_s=record["loading_s"],
        other_s=total_s - known_s,
        lines=record["lines"],
        models=[_model(own, name, total_s) for own, name in zip(record["models"], names, strict=True)],
    )


def _name_of(model: ModelRecord) -> str:
    """Return a name that can start a package's, such as `unet` for `pipe.unet`."""
    words = re.findall(r"[A-Za-z]\w*", model["expression"] or model["identity"]["class_name"], re.ASCII)
    return str(words[-1]).lower()[:40] if words else "model"


def _model(model: ModelRecord, name: str, total_s: float) -> ProgramModel:
    return ProgramModel(
        name=name,
        class_name=model["identity"]["class_name"],
        identity=dict(model["identity"]),
        expression=model["expression"],
        place=model["place"],
        entries=model["entries"],
        called_by=model["called_by"],
        device=model["device"],
        parameters=model["parameters"],
        calls=model["calls"],
        total_s=model["total_s"],
        share_pct=100 * model["total_s"] / total_s,
        layers=[ProgramLayer(**layer) for layer in model["layers"]],
        notes=model["notes"],
    )
