"""Writing a recipe: a package that makes a variant's changes without fusebench."""

import ast
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from fusebench.config.variant import Variant
from fusebench.files import plain, write_text
from fusebench.secrets import mask_data, storable_config
from fusebench.tune.carrying import carry_function
from fusebench.worker import optimizations
from fusebench.worker.optimizations.runtime.recipe import FORMAT_VERSION
from fusebench.worker.protocol import RecipeCall

FOLDER = "recipe"
MODULE = "fusebench_recipe.py"
VARIANT = "variant.yaml"
PLAN = "plan.json"
_PARTS = "recipe_parts"

_PACKAGE = '''"""Optimisations that were measured and checked for one model, on the device in CONFIRMED_ON.

Copy this folder under any name, such as `unet_recipe`. plan.json says what it changes.

    import unet_recipe
    model = unet_recipe.apply(model)  # With its weights loaded, and on its device.
    unet_recipe.warm_up(model)        # Pays now for compiling.
    unet_recipe.remove(model)         # Gives the plain model back.

On another device, with other versions or at other sizes the gain may differ. Measure it again there.
"""

from pathlib import Path

from .recipe_parts.runtime.recipe import Recipe

_recipe = Recipe(Path(__file__).absolute().parent)
apply, remove, reset, warm_up = _recipe.apply, _recipe.remove, _recipe.reset, _recipe.warm_up
CONFIRMED_ON, ENVIRONMENT = _recipe.plan["confirmed_on"], _recipe.plan["environment"]
'''
_MODULE = '''"""The recipe in this folder, for a program with the folder on its path. See __init__.py."""

import hashlib
import importlib.util
import sys
from pathlib import Path

_file = Path(__file__).resolve().with_name("__init__.py")
_digest = hashlib.sha256(bytes(_file) + _file.with_name("plan.json").read_bytes())
_name = "fusebench_recipe_" + _digest.hexdigest()[:12]
if _name not in sys.modules:
    _spec = importlib.util.spec_from_file_location(_name, _file)
    sys.modules[_name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_name])

_package = sys.modules[_name]
apply, remove, reset, warm_up = _package.apply, _package.remove, _package.reset, _package.warm_up
CONFIRMED_ON, ENVIRONMENT = _package.CONFIRMED_ON, _package.ENVIRONMENT
'''


def write_recipe(
    folder: Path,
    variant: Variant,
    calls: Sequence[RecipeCall],
    confirmed_on: Mapping[str, Any],
    has_module: bool,
) -> dict[str, str]:
    """Write the recipe for a variant, from the `recipe_calls` that a worker gave when it loaded that variant.

    Returns the `env` that a side needs to run it. That holds the secrets, which the folder does not.
    """
    shutil.rmtree(folder, ignore_errors=True)
    declared = [entry.traits.get("environment", {}) for entry in variant.optimizations]
    env = {name: value for variables in (*declared, variant.env) for name, value in variables.items()}
    permanent = {entry.name for entry in variant.optimizations if entry.traits.get("permanent")}
    plan = {
        "format_version": FORMAT_VERSION,
        "confirmed_on": mask_data(confirmed_on),
        "environment": storable_config({"env": env})["env"],
        "has_module": has_module,
        "precision": next(filter(None, (call.get("precision") for call in calls)), None),
        "steps": [],
        "model": next(filter(None, (call.get("model") for call in calls)), None),
    }
    for number, call in enumerate(calls, 1):
        arguments = plain(call["plan"])
        if call.get("imports"):
            carried = folder / _PARTS / call["part"] / f"step{number}"
            arguments["function"] = carry_function(arguments["function"], call["imports"], carried)
            env |= _take_secrets(arguments)
        files = _copy_files(call.get("files", {}), folder, f"files/{number}")
        plan["steps"].append(
            {"part": call["part"], "permanent": call["part"] in permanent, "plan": arguments, "files": files}
        )
    write_text(folder / PLAN, json.dumps(plan, indent=1, ensure_ascii=False) + "\n")
    write_text(folder / "__init__.py", _PACKAGE)
    write_text(folder / MODULE, _MODULE)
    _copy_parts(["runtime.recipe", *(f"{call['part']}.apply" for call in calls)], folder / _PARTS)
    _write_variant(folder / VARIANT, variant)
    return env


def _take_secrets(arguments: dict[str, Any]) -> dict[str, str]:
    """Move each secret out of a function's `params`, into a variable that the recipe reads."""
    params, variables = arguments.get("params", {}), {}
    for holder, path in list(_hidden(params, storable_config({"params": params})["params"], [])):
        variable = re.sub(r"\W", "_", "_".join(map(str, ["recipe", *path])), flags=re.ASCII).upper()
        variables[variable] = str(holder[path[-1]]).replace("${", "$${")
        holder[path[-1]] = None
        arguments.setdefault("secrets", {})[variable] = path
    return variables


def _hidden(given: Any, stored: Any, path: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    for key, value in given.items() if isinstance(given, dict) else enumerate(given):
        if isinstance(value, dict | list):
            yield from _hidden(value, stored[key], [*path, key])
        elif value != stored[key]:
            yield given, [*path, key]


def _copy_files(files: Mapping[str, str], folder: Path, place: str) -> dict[str, str]:
    copied = {name: f"{place}/{name}/{Path(source).name}" for name, source in files.items()}
    for name, source in files.items():
        (folder / copied[name]).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, folder / copied[name])
    return copied


def _copy_parts(modules: Sequence[str], target: Path) -> None:
    """Copy these modules of the catalogue, with those that they import and any file of the same stem."""
    write_text(target / "__init__.py", "")
    done: set[str] = set()
    waiting = {f"{optimizations.__name__}.{name}" for name in modules}
    while waiting:
        done.add(name := waiting.pop())
        package = name.rpartition(".")[0]
        spec = find_spec(name)
        assert spec and spec.origin
        source, copy = Path(spec.origin), target / package.rpartition(".")[2]
        write_text(copy / "__init__.py", "")
        for file in source.parent.glob(f"{source.stem}.*"):
            shutil.copy(file, copy)
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                imported = resolve_name("." * node.level + (node.module or ""), package)
                is_folder = imported.count(".") == package.count(".")
                waiting |= {
                    f"{imported}.{alias.name}" if is_folder else imported for alias in node.names
                } - done


def _write_variant(path: Path, variant: Variant) -> None:
    written = storable_config(variant.model_dump(mode="json", exclude_defaults=True)) | {"name": "tuned"}
    if "optimizations" in written:
        written["optimizations"] = [
            entry if len(entry) > 1 else entry["name"] for entry in written["optimizations"]
        ]
    yaml = YAML()
    yaml.indent(sequence=4, offset=2)
    yaml.dump({"variants": [written]}, path)
