import copy
import re
import threading

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from torch import nn

import fusebench
from fusebench.config.loading import config_from_data
from fusebench.kinds.objects.saving import comparison_config, tuning_config
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request
from tests.worker.optimizations.whole_model import arm_of, calls, inference, recipe_of, stepped

CELLS = [
    """
import copy, json, torch, fusebench
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x, scale=1.0):
        return self.norm(self.conv(x.mul_(scale)))

a = Net().eval()
b, inputs = copy.deepcopy(a), [torch.randn(1, 3, 4, 4), {"x": torch.randn(2, 3, 4, 4), "scale": 2.0}]
before = copy.deepcopy((a.state_dict(), inputs[1]["x"], list(vars(a))))
quick = {"measure.budget_s": 1, "measure.max_processes": 3, "profile.enabled": False}
""",
    "compared = fusebench.compare_models(a, b, inputs, overrides=quick)\ncompared",
    """
search = {"tune.only": ["folded_batch_norm"], "tune.confirm": False}
tuned = fusebench.tune_model(a, inputs, overrides=quick | search)
tuned
""",
    """
(found,), (trial,) = json.loads(json.dumps(compared))["comparisons"], tuned["trials"]
assert found["accuracy"] == "passed" and len(found["shapes"]) == 2, found
assert trial["proofs"][0]["calls_per_step"] == 2 and trial["improvement_pct"] is not None, trial
torch.testing.assert_close((a.state_dict(), inputs[1]["x"]), before[:2])
assert list(vars(a)) == before[2]
""",
]


def built(config, folder):
    workload = config_from_data(config).workload
    params = workload.definition.complete(workload.params)
    return build_workload("objects", Request("cpu", params, {}, None, folder))


@pytest.mark.slow
def test_a_notebook_compares_two_modules_and_tunes_one(prefect_server, monkeypatch, tmp_path, home):
    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, timeout=500).execute(cwd=tmp_path)
    for cell, words in zip(notebook.cells[1:3], ("Gain by shape", "folded_batch_norm"), strict=True):
        *streams, shown = cell.outputs
        assert words in shown.data["text/html"]
        progress = "".join(stream.text for stream in streams)
        assert re.search(r"(?m)^\d\d:\d\d:\d\d  Device: cpu", progress) and "Task run" not in progress
    assert not list(home.rglob("*.pt"))


def test_a_method_or_a_function_that_holds_one_model_is_tuned_through_that_model(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2)).eval(), torch.ones(3, 2)
    for given in (model, model.forward, lambda x: model(x)):
        arm = arm_of(built(tuning_config(given, [x], tmp_path), tmp_path), "autocast")
        assert calls(arm) == [1] and stepped(arm).shape == (3, 2)


def test_a_variants_recipe_is_applied_again_in_its_process(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2)).eval(), torch.ones(3, 2)
    recipe = recipe_of(arm_of(inference(copy.deepcopy(model), x), "autocast"), tmp_path / "recipe")
    tuned = recipe.apply(copy.deepcopy(model))
    (variant,) = config_from_data(comparison_config(model, tuned, [x], tmp_path)).variants
    assert variant.optimizations[0].function == f"{tmp_path}/recipe/fusebench_recipe.py:apply"
    with pytest.raises(fusebench.InputError, match="only a variant may have"):
        fusebench.compare_models(tuned, model, [x])


def test_what_cannot_be_compared_is_refused_by_name_and_leaves_no_file(home):
    model, locked, compiled, x = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)), nn.ReLU(), torch.ones(2)
    locked[0].guard = threading.Lock()
    compiled.compile(backend="eager")
    for variant, inputs, words in [
        (locked, [x], r"variant\.0\.guard is a lock"),
        (model, [x, {"input": (size for size in x)}], r"inputs\[1\]\['input'\] is a generator"),
        (compiled, [x], r"Give torch\.compile\(model\)"),
        (torch.compile(lambda x: x, backend="eager"), [x], "a compiled function cannot be sent"),
        (model, x, "a list with one item for each call, not a Tensor"),
        (model, [], "1 to 256 calls"),
        ("model", [x], "variant: give a module or a callable, not a str"),
    ]:
        with pytest.raises(fusebench.InputError, match=words):
            fusebench.compare_models(model, variant, inputs)
    with pytest.raises(fusebench.InputError, match="exactly one model"):
        fusebench.tune_model(torch.sin, [x])
    assert not list(home.rglob("*.pt"))
