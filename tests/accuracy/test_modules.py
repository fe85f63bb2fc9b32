import copy
import json

import pytest
import torch
from torch import nn

from fusebench.accuracy.modules import first_wrong_module
from fusebench.kinds.sana_video.kind import SanaVideoParams
from fusebench.worker import module_outputs
from fusebench.worker.module_outputs import record
from fusebench.worker.optimizations.finding.swapping import swapped_forwards
from fusebench.worker.workloads.base import Request

TOLERANCE = 1e-3
X = torch.randn(300, 64, generator=torch.Generator().manual_seed(0))


def trace(folder, module, call, changes, tolerance=TOLERANCE):
    """Record the model as it is, then with `changes`: for a module's name, a function of its output."""

    def changed(name):
        forward = module.get_submodule(name).forward
        return module.get_submodule(name), lambda *args, **kwargs: changes[name](forward(*args, **kwargs))

    with torch.no_grad():
        record(module, call, folder / "reference")
        with swapped_forwards([changed(name) for name in changes]):
            record(module, call, folder / "actual")
    return first_wrong_module(folder / "reference", folder / "actual", tolerance)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads spin for each other through thousands of small operations."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def sana(tmp_path_factory):
    from fusebench.kinds.sana_video import build as sana_video

    params = SanaVideoParams(depth=3, head_dim=24, height=8, width=8, text_dim=32).model_dump()
    return sana_video.build(Request("cpu", params, {}, None, tmp_path_factory.mktemp("scratch")))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, 64), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(64, 64)), nn.Tanh()
    )


def test_an_error_planted_in_any_layer_of_sanas_middle_block_is_traced_to_that_layer(sana, tmp_path):
    assert trace(tmp_path, sana.module, sana.probe, {}) is None
    calls = json.loads((tmp_path / "actual" / module_outputs.INDEX).read_text())["calls"]
    layers = {
        call["module"]: call["type"] for call in calls if call["module"].startswith("transformer_blocks.1")
    }
    assert len(layers) > 15
    for name, kind in layers.items():
        found = trace(tmp_path, sana.module, sana.probe, {name: lambda output: output * 1.05})
        assert (found["module"], found["type"], found["input_relative_l2"]) == (name, kind, 0)
        assert found["relative_l2"] == pytest.approx(0.05, rel=1e-3)
        json.dumps(found, allow_nan=False)


def test_a_changed_weight_in_sana_is_traced_through_bf16_noise(sana, tmp_path):
    record(sana.module, sana.probe, tmp_path / "reference")
    weights = copy.deepcopy(sana.module.state_dict())
    name = "transformer_blocks.1.attn1.to_v"
    try:
        sana.module.get_submodule(name).weight.data[:4] = 0
        with torch.autocast("cpu", torch.bfloat16):
            record(sana.module, sana.probe, tmp_path / "actual")
    finally:
        sana.module.load_state_dict(weights)
    assert first_wrong_module(tmp_path / "reference", tmp_path / "actual", 0.05)["module"] == name


@pytest.mark.parametrize("shape", [(300, 64), (3, 1_000_000)])
@pytest.mark.parametrize("error", ["one element", "a constant"])
def test_a_large_tensor_takes_little_space_and_no_element_escapes(tmp_path, shape, error):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    offset = torch.full(shape, 0.1) if error == "a constant" else torch.zeros(shape)
    offset[2, 17] += 50 * (error == "one element")
    module = nn.Sequential(nn.Identity())
    found = trace(tmp_path, module, lambda: module(x), {"0": lambda output: output + offset})
    assert (found["module"], found["estimated"]) == ("0", True)
    assert found["relative_l2"] == pytest.approx(float(offset.norm() / x.norm()), rel=0.08)
    assert (tmp_path / "actual" / module_outputs.VALUES).stat().st_size < 70_000


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda output: output[:5], "shape [5, 64]"),
        (lambda output: output.index_put((torch.tensor(7), torch.tensor(3)), torch.tensor(torch.nan)), "NaN"),
    ],
)
def test_a_wrong_shape_or_one_nan_is_traced(model, tmp_path, change, reason):
    found = trace(tmp_path, model, lambda: model(X), {"1.1": change})
    assert (found["module"], found["relative_l2"]) == ("1.1", None)
    assert reason in found["reason"]


def test_an_error_that_starts_below_the_tolerance_is_traced_to_its_start(model, tmp_path):
    changes = {"0": lambda output: output * 1.0008, "1.1": lambda output: output * 1.0008}
    assert trace(tmp_path, model, lambda: model(X), changes)["module"] == "0"


def test_an_error_outside_the_module_blames_none(model, tmp_path):
    for side, x in (("reference", X), ("actual", X * 2)):
        record(model, lambda x=x: model(x), tmp_path / side)
    assert first_wrong_module(tmp_path / "reference", tmp_path / "actual", TOLERANCE) is None
    assert first_wrong_module(tmp_path / "reference", tmp_path / "missing", TOLERANCE) is None


@torch.no_grad()
def test_a_chunked_module_is_blamed_not_the_children_that_it_calls_more_often(model, tmp_path):
    record(model, lambda: model(X), tmp_path / "reference")
    forward = model[1].forward
    with swapped_forwards([(model[1], lambda x: torch.cat([forward(part) for part in x.chunk(2)[::-1]]))]):
        record(model, lambda: model(X), tmp_path / "actual")
    assert first_wrong_module(tmp_path / "reference", tmp_path / "actual", TOLERANCE)["module"] == "1"


def test_a_compiled_model_is_recorded(model, tmp_path):
    compiled = torch.compile(model, backend="eager")
    found = trace(tmp_path, model, lambda: compiled(X), {"1.1": lambda output: output * 2})
    assert found["module"] == "1.1"


def test_recording_stops_at_its_limit_and_what_it_has_is_used(model, tmp_path, monkeypatch):
    monkeypatch.setattr(module_outputs, "MAX_VALUES", 3 * module_outputs.WIDTH)
    assert trace(tmp_path, model, lambda: model(X), {"0": torch.neg})["module"] == "0"
    index = json.loads((tmp_path / "actual" / module_outputs.INDEX).read_text())
    assert (index["complete"], [call["module"] for call in index["calls"]]) == (False, ["0", ""])


def test_recording_leaves_no_hook_and_no_mark_on_the_random_numbers(model, tmp_path):
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError):
        record(model, lambda: (model(X), model(X[:, :3])), tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
