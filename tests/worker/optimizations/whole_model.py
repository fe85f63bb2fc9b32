"""Small workloads for the optimisations that change a whole model."""

import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

from fusebench.config.kind import kind_of
from fusebench.config.variant import Variant
from fusebench.tune.recipe import MODULE, write_recipe
from fusebench.worker.backends import create_backend
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.plans import PlanStore
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request, Workload

_RECIPES = tempfile.TemporaryDirectory()


def arm_of(workload, *optimizations, device="cpu", folder=None):
    """The optimisations are written as in a config. `folder` is for what they build."""
    variant = Variant(name="v", optimizations=list(optimizations))
    options, plans = [one.model_dump() for one in variant.optimizations], folder and PlanStore(folder, {})
    return LoadedSide(workload, create_backend(device), options, plans)


def inference(model, *inputs):
    step = torch.no_grad()(lambda: model(*inputs))
    return Workload(lambda: step, step, model.eval())


def training(model, *inputs):
    def step():
        model(*inputs).sum().backward()

    return Workload(lambda: step, step, model)


def sana(tmp_path, **params):
    params = kind_of("sana-video").complete({"depth": 1, "frames": 2, "height": 4, "width": 4} | params)
    return build_workload("sana-video", Request("cpu", params, {}, None, tmp_path))


def stepped(arm):
    with arm.active():
        return arm.step()


def calls(arm):
    return [proof["calls_per_step"] for proof in arm.prove()]


def recipe_of(arm, folder=None):
    """Write the arm's recipe, and import it."""
    folder = folder or Path(tempfile.mkdtemp(dir=_RECIPES.name))
    variant = Variant(name="v", optimizations=arm.options)
    steps = [step for optimization in arm.optimizations for step in optimization.steps]
    write_recipe(folder, variant, steps, {}, has_module=arm.workload.module is not None)
    return SimpleNamespace(**runpy.run_path(str(folder / MODULE)))


def exported(arm, target):
    """Return `target` with the arm's changes, as its recipe makes them."""
    return recipe_of(arm).apply(target)


def error_of(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
