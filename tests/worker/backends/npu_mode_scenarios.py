"""The whole-model optimisations on the stand-in. Run by test_npu.py."""

import os
from pathlib import Path

import pytest
import torch
import torch_npu
from torch import nn
from torch_npu._placement import state

from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.runtime.inline import is_a2_or_later
from fusebench.worker.optimizations.traits import catalogue
from fusebench.worker.workloads.base import Workload
from tests import standins
from tests.worker.optimizations import whole_model
from tests.worker.optimizations.whole_model import calls, error_of, exported, inference, stepped

DEVICE = "npu:1"


@pytest.fixture(autouse=True)
def atlas_a2(monkeypatch):
    monkeypatch.setenv("STANDIN_SOC_NAME", "Ascend910B3")
    torch.npu.set_device(1)
    torch.manual_seed(0)
    is_a2_or_later.cache_clear()
    yield
    is_a2_or_later.cache_clear()
    state.pop("options", None), state.pop("jit_compile", None)


def arm_of(workload, *optimizations):
    return whole_model.arm_of(workload, *optimizations, device=DEVICE)


def mlp(dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4)).to(DEVICE, dtype).eval()


def drawn(rows=32, dtype=torch.float32):
    return torch.randn(rows, 128).to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("options", "compiler"),
    [
        ({"backend": "npugraph_ex"}, "npugraph_ex"),
        ({"backend": "torchair"}, "torchair"),
        ({"backend": "torchair", "frozen": True}, "torchair, frozen"),
        ({"npu_backend": "dvm"}, "dvm"),
    ],
)
def test_each_graph_back_end_is_reached_by_the_variant_and_by_its_export(options, compiler):
    def logged():
        return [one["by"] for one in standins.calls(Path(os.environ["STANDIN_LOG"]).parent, "compile")]

    before = len(logged())
    arm = arm_of(inference(mlp(), drawn()), {"torch_compile": options})
    assert calls(arm) == [1]
    inference(exported(arm, mlp()), drawn()).probe()
    assert logged()[before:] == [compiler] * 2


@pytest.mark.parametrize(
    ("change", "variable", "reason"),
    [
        ({"torch_compile": {"npu_backend": "dvm"}}, "STANDIN_FAULT=old_release", "cannot use dvm"),
        ({"torch_compile": {"backend": "npugraphs"}}, "STANDIN_FAULT=", "has no backend npugraphs"),
        ({"torch_compile": {"backend": "npugraph_ex"}}, "TASK_QUEUE_ENABLE=2", "no graph can be captured"),
        ("graph_replay", "TASK_QUEUE_ENABLE=2", "no graph can be captured"),
        ("task_queue", "TASK_QUEUE_ENABLE=1", "needs TASK_QUEUE_ENABLE=2"),
        ("int8_weights", "STANDIN_SOC_NAME=Ascend910A", "needs an Atlas A2"),
        ("internal_formats", "STANDIN_SOC_NAME=Ascend910A", "already"),
        ("prebuilt_kernels", "STANDIN_SOC_NAME=Ascend910B3", "already"),
        ("packed_weights", "STANDIN_FAULT=", "for 16-bit weights"),
        ("channels_last", "STANDIN_FAULT=", "is for cpu or cuda"),
    ],
)
def test_what_the_machine_cannot_do_is_refused(monkeypatch, change, variable, reason):
    monkeypatch.setenv(*variable.split("="))
    with pytest.raises(NotApplied, match=reason):
        arm_of(inference(mlp(), drawn()), change)


@pytest.mark.parametrize("changes", [["graph_replay"], ["graph_replay", "autocast"]])
@torch.no_grad()
def test_a_replay_follows_new_inputs_and_shapes_and_leaves_earlier_outputs_alone(changes):
    model, plain, python_calls = mlp(), mlp(), []
    arm = arm_of(inference(model, drawn()), *changes)
    assert calls(arm)[-1] == 1
    exported(arm_of(arm.workload, *changes[1:]), plain)
    replayed = exported(arm, mlp())
    replayed[0].register_forward_hook(lambda *_: python_calls.append(1))
    inputs = [drawn(rows) for rows in (32, 32, 5, 32, 5, 5, 32)]
    outputs = [replayed(x) for x in inputs]
    with arm.active():
        in_variant = [model(x) for x in inputs]
    for x, *found in zip(inputs, outputs, in_variant, strict=True):
        assert all(one.equal(plain(x)) for one in found)
    assert len(python_calls) == 4


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.parametrize(
    ("function", "more", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, (), "cannot be captured: Not allow to synchronize"),
        (lambda x: x.add_(1), (), "writes into its input"),
        (lambda x, scale: x * scale, (torch.tensor(2.0),), "takes a tensor on cpu"),
        (lambda x, cache: x + 1, (object(),), "takes a value of type object"),
        (lambda x: (x + 1, {1}), (), "returns a value of type set"),
    ],
)
def test_a_model_that_a_replay_would_get_wrong_is_refused(function, more, reason):
    with pytest.raises(NotApplied, match=reason):
        arm_of(inference(Does(function), drawn(), *more), "graph_replay")


def test_a_number_that_changes_at_each_call_is_never_replayed():
    model, x, numbers = Does(lambda x, scale: x * scale), drawn(), iter(range(99))
    step = torch.no_grad()(lambda: model(x, next(numbers)))
    with pytest.raises(NotApplied, match="nothing was replayed"):
        arm_of(Workload(lambda: step, step, model), "graph_replay").prove()


def test_16_bit_weights_become_fractal_nz():
    workload = inference(mlp(), drawn())
    expected = workload.probe()
    arm = arm_of(workload, "packed_weights", "half_weights")
    assert calls(arm) == [2, 1] and error_of(stepped(arm), expected) < 2e-2
    del state["options"]
    for model in (workload.module, exported(arm, mlp())):
        assert [torch_npu.get_npu_format(model[at].weight) for at in (0, 2)] == [29, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_int8_keeps_to_the_operators_types(dtype):
    x = drawn(dtype=dtype).view(2, 16, 128)
    workload = inference(mlp(dtype), x)
    expected = workload.probe()
    arm = arm_of(workload, "int8_weights")
    actual = stepped(arm)
    assert calls(arm) == [1] and actual.dtype == dtype and 1e-3 < error_of(actual, expected) < 3e-2
    assert inference(exported(arm, mlp(dtype)), x).probe().equal(actual)
    assert workload.module[0].weight.numel() == 0


@pytest.mark.parametrize(
    ("name", "card", "holds"),
    [
        ("prebuilt_kernels", "Ascend910A", lambda: torch.npu.is_jit_compile_false()),
        (
            "internal_formats",
            "Ascend910B3",
            lambda: torch.npu.options()["ALLOW_INTERNAL_FORMAT"] == b"enable",
        ),
    ],
)
def test_an_option_is_set_by_the_variant_and_by_its_export(monkeypatch, name, card, holds):
    monkeypatch.setenv("STANDIN_SOC_NAME", card)
    arm = arm_of(inference(mlp(), drawn()), name)
    assert holds() and calls(arm) == [None]
    state.pop("options", None), state.pop("jit_compile", None)
    with pytest.raises(NotApplied, match="again"):
        arm.prove()
    assert exported(arm, print) is print and holds()


def with_setting(monkeypatch, name):
    for variable, value in catalogue()[name]["environment"].items():
        monkeypatch.setenv(variable, value)
    return arm_of(inference(mlp(), drawn()), name)


def test_a_variable_that_torch_npu_would_ignore_is_not_applied(monkeypatch, tmp_path):
    assert calls(with_setting(monkeypatch, "task_queue")) == [None]
    arm = with_setting(monkeypatch, "expandable_segments")
    assert calls(arm) == [None]
    monkeypatch.setattr(torch.npu, "memory_snapshot", lambda: [{"is_expandable": False}])
    with pytest.raises(NotApplied, match="no segment is expandable"):
        arm.prove()

    monkeypatch.setattr(torch_npu, "__path__", [str(tmp_path)])
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libtorch_npu.so").write_bytes(b"\0TORCH_NPU_LAZY_FUSION\0")
    assert calls(with_setting(monkeypatch, "lazy_fusion")) == [None]
    (tmp_path / "lib/libtorch_npu.so").write_bytes(b"\0")
    with pytest.raises(NotApplied, match="does not read"):
        with_setting(monkeypatch, "lazy_fusion")

    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    with pytest.raises(NotApplied, match="ASCEND_LAUNCH_BLOCKING=1 turns off"):
        with_setting(monkeypatch, "task_queue")


@pytest.mark.parametrize("name", ["bound_process", "bound_threads"])
def test_binding_is_proved_by_the_threads_cores(monkeypatch, name):
    arm, cores = with_setting(monkeypatch, name), {os.getpid(): {0}}
    monkeypatch.setattr(os, "sched_getaffinity", lambda thread: cores.get(thread, {0, 1}))
    assert calls(arm) == [None]
    cores.clear()
    with pytest.raises(NotApplied, match="bound no thread"):
        arm.prove()
