"""What a program needs in order to run, unchanged, with its models' recipes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from fusebench import runs
from fusebench.capture.watching import with_hooks
from fusebench.errors import InputError
from fusebench.files import read_json
from fusebench.result import ProgramModel, TuneResult
from fusebench.tune.recipe import PLAN
from fusebench.worker.program.records import Identity, Target


def targets_of(models: Sequence[ProgramModel], run_dir: Path, with_recipes: bool = True) -> list[Target]:
    return [
        {
            "name": model.name,
            "identity": cast(Identity, model.identity),
            "entries": model.entries,
            "recipe": str(run_dir / model.recipe) if with_recipes else None,
        }
        for model in models
        if model.recipe
    ]


def variables_of(targets: Sequence[Target]) -> dict[str, str]:
    """Return the variables that the recipes need before Python starts. The first recipe's win."""
    plans = [read_json(Path(target["recipe"], PLAN)) for target in reversed(targets) if target["recipe"]]
    return {name: os.path.expandvars(value) for plan in plans for name, value in plan["environment"].items()}


def environment_with_recipes(run_dir: Path) -> dict[str, str]:
    """Return the whole environment in which a program gets the recipes of this run."""
    program = runs.load_result(run_dir, TuneResult).program
    if not program:
        raise InputError(f"{run_dir} is no run of `fusebench tune -- COMMAND`. Import its recipe instead.")
    if not (targets := targets_of(program.models, run_dir)):
        raise InputError(f"{run_dir} found no recipe.")
    return with_hooks({**os.environ, **variables_of(targets)}, {"targets": targets, "folder": None})
