"""Recipes, written from chosen entries and used as their owners would use them."""

import copy
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fusebench.config.loading import load_config
from fusebench.config.variant import Variant
from fusebench.files import plain
from fusebench.measure.side import Side
from fusebench.result import WorkloadInfo
from fusebench.tune.export import fit_to_ship
from fusebench.tune.recipe import MODULE, write_recipe
from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.traits import catalogue
from fusebench.worker.product_costs import product_costs
from fusebench.worker.workloads.base import Workload
from tests.tune.alone import run_without_fusebench
from tests.tune.models import MODELS, built
from tests.worker.optimizations.whole_model import arm_of, inference, recipe_of, stepped

ROOT = Path(__file__).parents[2]
SIDE_BY_SIDE = """
import torch, models, llama_recipe, resnet_recipe, sana_recipe
for name, recipe in (("llama", llama_recipe), ("resnet", resnet_recipe), ("sana", sana_recipe)):
    model, step = models.built(name)
    assert recipe.apply(model) is recipe.apply(model) is model
    recipe.warm_up(model)
    torch.save(step(), recipe.__path__[0] + "/output.pt")
    recipe.remove(model)
    assert step().equal(models.built(name)[1]())
"""


def workload_of(name):
    model, step = built(name)
    return Workload(lambda: step, step, model)


def all_that_apply(name):
    workload, kept, arm = workload_of(name), [], None
    for entry, traits in sorted(catalogue().items(), key=lambda item: item[1].get("order", 0)):
        if (
            traits["precision"] != "same"
            or traits.get("compiles")
            or traits.get("permanent")
            or not traits.get("tries", 1)
        ):
            continue
        if set(traits.get("conflicts", ())) & set(kept) or any(
            entry in catalogue()[other].get("conflicts", ()) for other in kept
        ):
            continue
        try:
            arm = arm_of(workload, *kept, entry)
        except NotApplied:
            continue
        kept.append(entry)
    return arm


def test_several_recipes_serve_one_program_without_fusebench_and_give_the_outputs_that_were_checked(tmp_path):
    arms = {name: all_that_apply(name) for name in MODELS}
    for name, arm in arms.items():
        recipe_of(arm, tmp_path / f"{name}_recipe")
    run_without_fusebench(SIDE_BY_SIDE, tmp_path, Path(__file__).parent)
    for name, arm in arms.items():
        output = torch.load(tmp_path / f"{name}_recipe" / "output.pt")
        assert len(arm.optimizations) >= 2 and torch.equal(output, stepped(arm))
        torch.testing.assert_close(output, built(name)[1](), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("case", "entry", "limit"),
    [
        ("copy-runs-original", "autocast", 1e-2),
        ("packed-weights-stale", "packed_weights", 1e-5),
        ("folded-norm-reloaded", "folded_batch_norm", 1e-5),
        ("folded-norm-reloaded", "half_weights", 2e-2),
        ("step-cache-leaks", "step_cache", 5e-2),
        pytest.param(
            "frozen-weights-stale", {"torch_compile": {"frozen": True}}, 1e-5, marks=pytest.mark.slow
        ),
    ],
)
def test_each_use_of_a_known_case_gives_the_plain_models_result(
    cases, tmp_path, monkeypatch, capsys, case, entry, limit
):
    folder = cases / "recipes" / case
    step, model = runpy.run_path(str(folder / "model.py"))["build"]("cpu")
    recipe_of(arm_of(Workload(lambda: step, step, model), entry), tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    monkeypatch.setattr(sys, "argv", ["use.py", str(tmp_path)])
    try:
        with torch.enable_grad():
            runpy.run_path(str(folder / "use.py"))
    finally:
        del sys.modules["model"], sys.modules["fusebench_recipe"]
    errors = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert len(errors) >= 3 and all(
        "raises" not in error and float(error) < limit for error in errors.values()
    ), errors


LOAD = """
import json, sys
from fusebench.worker.session import Session
print(json.dumps(Session().load("side", json.loads(sys.argv[1]))["recipe_calls"]))
"""


def written_for(config_file, *names):
    """Write the recipe for some of a config's variants together. A worker loads them, as in a run."""
    config = load_config(config_file)
    chosen = [variant for variant in config.variants if variant.name in names]
    env = {name: value for variant in chosen for name, value in variant.env.items()}
    variant = Variant(
        name="v", optimizations=[entry for variant in chosen for entry in variant.optimizations], env=env
    )
    side = Side(
        "v",
        "python",
        config_file.parent,
        settings={"factory": config.workload.factory},
        optimizations=plain(variant.optimizations),
    )
    done = subprocess.run([sys.executable, "-c", LOAD, json.dumps(side.spec)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    folder = config_file.parents[1] / "recipe"
    return folder, write_recipe(folder, variant, json.loads(done.stdout), {}, has_module=False)


@pytest.fixture
def own(cases, tmp_path):
    return lambda case: Path(
        shutil.copytree(cases / "recipes" / case, tmp_path / "case", copy_function=shutil.copyfile)
    )


def writable(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o700)
    return folder


def test_two_functions_in_files_of_one_name_both_go_in_with_their_own_neighbours(own):
    case = writable(own("own-same-name"))
    for folder, value in (("x", "é"), ("y", "ü")):
        (case / folder / "consts.py").write_text(f"NAME = {value!r}")
        with (case / folder / "opt.py").open("a") as file:
            file.write("'é'; import consts, os\nm.WAIT[consts.NAME] = 0\n")
    recipe, _ = written_for(case / "t.yaml", "a", "b")
    shutil.rmtree(case / "x"), shutil.rmtree(case / "y")
    script = "import m, fusebench_recipe; fusebench_recipe.apply(m.build('cpu'))(); print(m.WAIT)"
    assert eval(run_without_fusebench(script, recipe, case).stdout) == {
        "a": 0.005,
        "b": 0.005,
        "é": 0,
        "ü": 0,
    }


def test_the_files_that_a_function_imports_go_with_it_and_do_not_clash_with_the_programs(own):
    case = writable(own("own-imports"))
    (case / "x/tools/deep").mkdir(parents=True)
    (case / "x/tools/__init__.py").write_text("from . import half")
    (case / "x/tools/half.py").write_text("from consts import (\n    FAST as VALUE,\n)")
    (case / "x/tools/deep/late.py").write_text("from ..half import VALUE")
    with (case / "x/opt.py").open("a") as file:
        file.write(
            "def apply(step, note='', plain=apply):\n    import tools.deep.late\n"
            "    step.b = tools.deep.late.VALUE\n    step.note = note\n    return plain(step)\n"
        )
    recipe, _ = written_for(case / "t.yaml", "a")
    shutil.rmtree(case / "x")
    (case / "consts.py").write_text("FAST = 1")
    script = "import consts, m, recipe; step = m.build('cpu'); recipe.apply(step)()"
    script += "; print((vars(step), consts.FAST))"
    expected = {"a": 0.005, "b": 0.01, "note": 'it\'s """\nimport os #<b>'}
    assert eval(run_without_fusebench(script, recipe.parent, case).stdout) == (expected, 1)


def test_a_recipe_holds_no_secret_and_asks_for_it(own, monkeypatch):
    case = own("own-secret")
    recipe, env = written_for(case / "t.yaml", "fast")
    assert not any(b"Made0Up1" in path.read_bytes() for path in recipe.rglob("*") if path.is_file())
    assert env == {"HUB_TOKEN": "Made0Up1Token2For3Test4", "RECIPE_API_KEY": "Made0Up1Key2For3Test4"}
    script = "import m, fusebench_recipe; fusebench_recipe.apply(m.build('cpu')); print(m.WAIT['a'])"
    with pytest.raises(AssertionError, match="Set RECIPE_API_KEY"):
        run_without_fusebench(script, recipe, case)
    monkeypatch.setenv("RECIPE_API_KEY", "key")
    assert run_without_fusebench(script, recipe, case).stdout == "0.002\n"


def test_a_recipe_names_its_workload_without_prompts_or_paths():
    kept = {"steps": 20, "dtype": "bf16", "guidance": 6.5, "cached": True}
    private = {"prompt": "a memo on the merger", "prompts": ["layoffs"], "calls": "/home/me/calls.pt"}
    private["negative_prompt"] = "一只猫在草地上"
    for model, shipped in (("/home/me/models/ours", "ours"), ("google/flan-t5-small",) * 2, (None, None)):
        workload = fit_to_ship(WorkloadInfo(kind="generate", model=model, params=kept | private))
        assert (workload.model, workload.params) == (shipped, kept)


def test_a_recipe_of_the_last_release_still_runs_as_a_variant_and_within_a_new_recipe(tmp_path):
    old = tmp_path / "old"
    (old / "recipe_parts").mkdir(parents=True)
    (old / "recipe_parts/__init__.py").write_text("")
    (old / "recipe_parts/doubling.py").write_text("def apply(module):\n    module.weight.data *= 2")
    (old / MODULE).write_text(
        "from recipe_parts import doubling\ndef apply(module):\n    doubling.apply(module)\n    return module"
    )
    model, x = nn.Linear(4, 4, bias=False), torch.randn(4)
    fresh, expected = copy.deepcopy(model), 2 * model(x).detach()
    arm = arm_of(inference(model, x), {"recipe": f"{old / MODULE}:apply"})
    assert stepped(arm).equal(expected) and recipe_of(arm).apply(fresh)(x).equal(expected)


def test_a_recipe_refuses_another_model_and_a_second_recipe():
    model, x = nn.Sequential(nn.Linear(128, 128)), torch.randn(4, 128)
    packed, lowered = (
        recipe_of(arm_of(inference(model, x), entry)) for entry in ("packed_weights", "autocast")
    )
    with pytest.raises(LookupError, match="0 has another class"):
        packed.apply(nn.Sequential(type("Adapted", (nn.Linear,), {})(128, 128)))
    with pytest.raises(RuntimeError, match="another recipe"):
        lowered.apply(packed.apply(model))


def test_warming_up_compiles_for_the_tuned_shapes_and_the_recipe_holds_no_value_of_them(
    tmp_path, monkeypatch
):
    graphs = []
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, inputs: graphs.append(graph) or graph
    )
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.full((5, 3), 0.123456)
    recipe = recipe_of(arm_of(inference(model, x), "torch_compile"), tmp_path)
    state = torch.get_rng_state()
    recipe.warm_up(recipe.apply(model))
    assert len(graphs) == 1 and torch.get_rng_state().equal(state)
    inference(model, x).probe()
    assert len(graphs) == 1 and "0.123" not in (tmp_path / "plan.json").read_text()


NEW_ENTRY = """
import pathlib, sys, torch
from fusebench.worker import optimizations
optimizations.__path__.append(sys.argv[1])
from tests.worker.optimizations.whole_model import arm_of, calls, inference, recipe_of, stepped
model, x = torch.nn.Sequential(torch.nn.GELU(), torch.nn.GELU()), torch.randn(64)
arm = arm_of(inference(model, x), {"tanh_gelu": {"layers": "1"}})
expected = torch.nn.functional.gelu(model[0](x), approximate="tanh")
assert calls(arm) == [1] and stepped(arm).equal(expected) and not model(x).equal(expected)
recipe = recipe_of(arm, pathlib.Path(sys.argv[2]))
assert recipe.apply(model)(x).equal(expected) and not recipe.remove(model)(x).equal(expected)
"""


def test_the_manuals_new_optimisation_is_one_folder_and_goes_through_to_a_recipe(tmp_path):
    manual = (ROOT / "docs/architecture.md").read_text()
    files = re.findall(r"```python\n# (tanh_gelu/\w+\.py)\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "new/tanh_gelu").mkdir(parents=True)
    for name, text in files:
        (tmp_path / "new" / name).write_text(text)
    command = [sys.executable, "-c", NEW_ENTRY, tmp_path / "new", tmp_path / "recipe"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert len(files) == 3 and done.returncode == 0, done.stderr
    assert (tmp_path / "recipe/recipe_parts/tanh_gelu/apply.py").is_file()


def test_the_survey_times_the_products_in_each_type_and_an_entry_says_when_it_has_no_place():
    arm = arm_of(workload_of("llama"))
    costs = product_costs(arm, ["bf16", "fp16", "int8"])
    assert sorted(costs) == ["bf16", "fp16", "int8"] and min(costs.values()) > 0
    with pytest.raises(NotApplied, match="conv1x1_as_matmul"):
        arm.find({"name": "conv1x1_as_matmul"})
    with pytest.raises(NotApplied, match="no 2-D or 3-D convolution"):
        arm.find({"name": "channels_last"})
