import pytest
import torch
from torch import nn

from fusebench.config.presets import presets_folder
from fusebench.worker.backends import create_backend
from fusebench.worker.errors import BadInput, NotApplied, WorkloadError
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request, Workload
from tests.worker.workloads import tiny_models


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: tiny_models.saved(folder, name) for name in ("llama", "t5", "bert")}


@pytest.fixture
def side(models, tmp_path):
    def make(model="llama", **params):
        params = {"tokens": 8, "batch": 2, "learning_rate": 0.01, "dropout": False} | params
        return tiny_models.built("train", models[model], tmp_path, **params)

    return make


def losses(step, count=9):
    return [float(step()["loss"]) for _ in range(count)]


def changed(workload, name):
    return LoadedSide(workload, create_backend("cpu"), [{"name": name}])


@pytest.mark.parametrize("model", ["llama", "t5", "bert"])
def test_a_hub_model_learns_and_without_dropout_does_so_alike_every_time(side, model):
    workload = side(model)
    found = losses(workload.probe, 40)
    assert sum(found[-4:]) < sum(found[:4])
    assert losses(side(model).probe) == found[:9]
    assert list(workload.metrics()) == ["forward_s", "backward_s", "optimizer_s"]
    assert workload.items == {"tokens": 16, "samples": 2}


def test_a_larger_batch_of_the_same_rows_trains_alike(side):
    assert losses(side(batch=6, rows=2).probe, 3) == pytest.approx(losses(side().probe, 3), rel=1e-4)


def test_more_tokens_than_the_model_takes_are_refused(side):
    with pytest.raises(BadInput, match="129, but the model's length is 128"):
        side(tokens=129)


def test_the_fused_optimiser_runs_its_kernel_and_follows_the_same_curve(side):
    expected = losses(side().probe)
    # Seeing how the model is entered takes the first step, and finding the optimiser the second.
    arm = changed(side(), "fused_optimizer")
    with arm.active(), torch.profiler.profile() as recording:
        found = losses(arm.step, 7)
    assert found == pytest.approx(expected[2:], rel=1e-4)
    assert sum(one.name == "aten::_fused_adamw_" for one in recording.events()) == 7
    assert arm.prove()[0]["calls_per_step"] == 1


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_checkpointing_keeps_less_and_gives_the_same_losses(side, model):
    def kept(step):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            return losses(step, 3), sum(sizes)

    arm = changed(side(model), "checkpointing")
    plain = side(model).probe
    # The arm took one step to see how the model is entered.
    plain()
    with arm.active():
        (expected, before), (found, after) = kept(plain), kept(arm.step)
    assert found == pytest.approx(expected, rel=1e-5)
    assert after < before / 2
    assert arm.prove()[0]["calls_per_step"] == {"llama": 2, "t5": 4}[model]


@pytest.mark.parametrize(
    ("name", "layer", "cause"),
    [
        ("fused_optimizer", nn.ReLU, "no optimiser"),
        ("checkpointing", nn.ReLU, "for a step that trains"),
        ("checkpointing", lambda: nn.BatchNorm1d(4), "batch norm"),
    ],
)
def test_neither_is_applied_where_it_would_do_nothing_or_harm(name, layer, cause):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), layer()) for _ in range(2)))
    step = torch.no_grad()(lambda: model(torch.ones(2, 4)))
    with pytest.raises(NotApplied, match=cause):
        changed(Workload(lambda: step, step, model, may_train=True), name).prove()


def own(factory, tmp_path, **params):
    return build_workload("train", Request("cpu", params, {"factory": factory}, None, tmp_path))


def test_a_users_own_parts_are_trained_and_their_samples_counted(tmp_path):
    workload = own(f"{presets_folder() / 'small_training.py'}:build", tmp_path, width=16, batch=5)
    found = losses(workload.probe)
    assert found[8] < found[0]
    assert workload.items == {"samples": 5}


def test_a_factory_is_told_which_part_it_lacks(tmp_path):
    (tmp_path / "lacking.py").write_text("def build(device): return {'model': 1, 'loss': 1, 'batches': [1]}")
    with pytest.raises(WorkloadError, match="it gave no optimizer"):
        own(f"{tmp_path / 'lacking.py'}:build", tmp_path)
