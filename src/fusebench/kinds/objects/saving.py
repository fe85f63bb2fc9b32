"""Saves a program's objects in a folder, and gives the config that runs them."""

import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fusebench.errors import InputError
from fusebench.worker import sending
from fusebench.worker.workloads.traffic import MOST_INPUTS


@dataclass(frozen=True)
class SavedModel:
    name: str
    params: dict[str, Any]
    devices: set[str]
    recipe: Path | None
    """The folder of the recipe that it had. The saved model is the plain one."""


def comparison_config(baseline: object, variant: object, inputs: object, folder: Path) -> dict[str, Any]:
    calls = _calls_of(inputs)
    before, after = _save_model(baseline, "baseline", folder), _save_model(variant, "variant", folder)
    changes: dict[str, Any] = {"name": "variant", "params": after.params}
    if after.recipe:
        function = f"{after.recipe / 'fusebench_recipe.py'}:apply"
        changes["optimizations"] = [{"name": "recipe", "function": function}]
    return _config(before, calls, after.devices, folder) | {"variants": [changes]}


def tuning_config(module: object, inputs: object, folder: Path) -> dict[str, Any]:
    calls, saved = _calls_of(inputs), _save_model(module, "module", folder)
    if not saved.params["module"]:
        raise InputError(
            "module: give an nn.Module, one of its methods, or a function that holds exactly one model."
        )
    return _config(saved, calls, set(), folder) | {"flow": "tune"}


def _calls_of(inputs: object) -> list[dict[str, Any]]:
    if not isinstance(inputs, list):
        raise InputError(
            f"inputs: give a list with one item for each call, not a {type(inputs).__name__}. "
            "For a single call, write [x], [(x, y)] or [{'x': x}]."
        )
    if not 0 < len(inputs) <= MOST_INPUTS:
        raise InputError(f"inputs: give 1 to {MOST_INPUTS} calls, not {len(inputs):,}.")
    calls: list[dict[str, Any]] = []
    for item in inputs:
        if isinstance(item, Mapping) and all(isinstance(key, str) for key in item):
            calls.append({"args": (), "kwargs": dict(item)})
        else:
            # A named tuple, such as a PackedSequence, is one value.
            calls.append({"args": item if type(item) is tuple else (item,), "kwargs": {}})
    return calls


def _config(model: SavedModel, calls: list[dict[str, Any]], others: set[str], folder: Path) -> dict[str, Any]:
    if model.recipe:
        raise InputError(
            f"{model.name} has a recipe, which only a variant may have. Call its remove() first."
        )
    held = _contents([call["kwargs"] or call["args"] for call in calls], "inputs")
    sending.save(calls, folder / "calls.pt", "inputs")
    accelerators = sorted({*model.devices, *others, *_devices(held)} - {"cpu"})
    if len(accelerators) > 1:
        raise InputError(
            f"The models and inputs lie on {' and '.join(accelerators)}. Put them on one device."
        )
    device = accelerators[0] if accelerators else "cpu"
    params = {"calls": str(folder / "calls.pt"), "saved_on": device, "import_path": _import_path()}
    config = {
        "name": model.name,
        "device": device,
        "workload": {"kind": "objects", "params": model.params | params},
    }
    # The program's own choice, unless it takes the core that the measuring needs.
    threads = torch.get_num_threads()
    return config | ({"measure": {"threads": threads}} if threads < len(os.sched_getaffinity(0)) else {})


def _save_model(model: Any, role: str, folder: Path) -> SavedModel:
    if not callable(model):
        raise InputError(f"{role}: give a module or a callable, not a {type(model).__name__}.")
    if inspect.isfunction(model) and hasattr(model, "_torchdynamo_orig_callable"):
        raise InputError(f"{role}: a compiled function cannot be sent. Give torch.compile(module) instead.")
    target, entry = model, "__call__"
    if inspect.ismethod(model) and getattr(model.__self__, model.__name__, None) == model:
        # By its name, since an optimisation puts a method of its own on the instance.
        target, entry = model.__self__, model.__name__
    holder = SimpleNamespace(target=target, module=None)
    held = _contents(target, role)
    layers = [part for part in held if isinstance(part, nn.Module)]
    inner = {id(child) for layer in layers for child in layer.children()}
    outermost = [layer for layer in layers if id(layer) not in inner]
    holder.module = target if isinstance(target, nn.Module) else outermost[0] if len(outermost) == 1 else None
    for layer in layers:
        # Pickling leaves both out, and the plain model would be timed in their place.
        if getattr(layer, "_compiled_call_impl", None):
            raise InputError(
                f"{role}: what .compile() did cannot be sent. Give torch.compile(model) instead."
            )
        if vars(layer).get("_recipe") and layer is not holder.module:
            raise InputError(
                f"{role}: the recipe on its {type(layer).__name__} cannot be sent. Give that module."
            )
    in_use = vars(holder.module).get("_recipe") if holder.module is not None else None
    path = folder / f"{role}.pt"
    sending.save(holder, path, role)
    params = {
        "model": str(path),
        "entry": f"target.{entry}",
        "module": "" if holder.module is None else "module",
    }
    name = getattr(model, "__name__", "") if holder.module is None else type(holder.module).__name__
    return SavedModel(
        name.strip("<>") or type(model).__name__, params, _devices(held), in_use and in_use.recipe._folder
    )


def _contents(value: object, name: str) -> list[Any]:
    try:
        return sending.contents(value, name)
    except sending.Unsendable as error:
        raise InputError(f"{error}.") from None


def _devices(held: list[Any]) -> set[str]:
    return {str(part.device) for part in held if isinstance(part, torch.Tensor)}


def _import_path() -> list[str]:
    """List the program's own folders. A worker finds the installed packages by itself."""
    folders = (Path(entry).absolute() for entry in sys.path)
    installed = [Path(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
    own = (folder for folder in folders if folder.is_dir() and not any(map(folder.is_relative_to, installed)))
    return list(dict.fromkeys(map(str, own)))
