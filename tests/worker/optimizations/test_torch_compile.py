import copy
from unittest import mock

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.torch_compile import settings
from fusebench.worker.workloads.base import Workload
from tests.worker.optimizations.whole_model import arm_of, calls, exported, inference, stepped, training


def test_inductor_is_reached_by_the_private_class_that_torch_compile_uses_and_torch_npu_patches(monkeypatch):
    reached = []

    def call(wrapper, graph, inputs):
        reached.append(wrapper)
        return graph.forward

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", call)
    x = torch.ones(2)
    torch.compile(lambda: x.sin(), mode="max-autotune")()
    workload = Workload(lambda: lambda: x.cos(), x.cos)
    assert stepped(arm_of(workload, {"torch_compile": "max-autotune"})).equal(x.cos())
    theirs, ours = reached
    assert ours == theirs and ours.config["max_autotune"]


def test_frozen_weights_are_constants_to_inductor_in_the_variant_and_in_its_export(monkeypatch):
    seen = []

    def call(wrapper, graph, inputs):
        seen.append((torch._inductor.config.freezing, len(inputs)))
        return graph.forward

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", call)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
    for frozen, inputs in ((True, 1), (False, 3)):
        seen.clear()
        torch.compiler.reset()
        arm = arm_of(inference(Calling(model), x), {"torch_compile": {"frozen": frozen}})
        assert calls(arm) == [1]
        inference(exported(arm, Calling(model)), x).probe()
        assert seen == [(frozen, inputs)] * 2 and not torch._inductor.config.freezing


def test_a_torch_that_cannot_isolate_recompiles_still_compiles_for_the_twelfth_candidate(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, backend, dynamic=None: real(call, backend=backend))
    workload = inference(Calling(nn.Linear(4, 4)), torch.ones(2, 4))
    assert [calls(arm_of(workload, {"torch_compile": {"backend": "eager"}})) for _ in range(12)] == [[1]] * 12


def test_overlapping_calls_leave_a_setting_of_the_whole_process_as_it_was():
    state = {"freezing": False}
    setting = settings._Shared(lambda: mock.patch.dict(state, freezing=True))
    first, second = setting(), setting()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert state["freezing"]
    second.__exit__(None, None, None)
    assert not state["freezing"]


def test_frozen_weights_are_refused_for_a_step_that_trains():
    with pytest.raises(NotApplied, match="records gradients"):
        arm_of(training(nn.Linear(4, 4), torch.ones(4)), {"torch_compile": {"frozen": True}})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"backend": "torchair"}, "is for an NPU"),
        ({"npu_backend": "dvm"}, "is for an NPU"),
        ({"backend": "eager", "frozen": True}, "only inductor and torchair"),
    ],
)
def test_options_that_would_do_nothing_are_refused(options, reason):
    with pytest.raises(NotApplied, match=reason):
        arm_of(inference(nn.Linear(2, 2), torch.ones(2)), {"torch_compile": options})


def test_the_exports_of_autocast_and_compile_take_a_module_or_a_function():
    model, x = Calling(nn.Linear(4, 4)), torch.randn(2, 4)
    changes = ({"torch_compile": {"backend": "eager"}}, "autocast")
    arm = arm_of(inference(model, x), *changes)
    expected, fresh = stepped(arm), copy.deepcopy(model)
    assert exported(arm, fresh) is fresh
    assert not model(x).equal(expected) and fresh(x).equal(expected)

    def step():
        return model(x)

    assert exported(arm_of(Workload(lambda: step, step), *changes), step)().equal(expected.bfloat16())
    assert step().dtype == torch.float32


class Calling(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)
