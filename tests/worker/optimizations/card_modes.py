"""The optimisations of a whole model, on the real torch_npu."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch_npu
from torch import nn

from fusebench.worker import floor
from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.internal_formats.apply import are_allowed
from fusebench.worker.optimizations.traits import catalogue
from fusebench.worker.workloads.base import Workload
from tests import hollow
from tests.worker.optimizations import inline_models, test_skip_padding, whole_model, writers
from tests.worker.optimizations.on_card import DEVICE, card, kernels  # noqa: F401
from tests.worker.optimizations.whole_model import calls, error_of, exported, inference, stepped


def arm_of(workload, *optimizations):
    return whole_model.arm_of(workload, *optimizations, device=DEVICE)


def mlp(dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4)).to(DEVICE, dtype).eval()


def drawn(rows=32, dtype=torch.float32):
    return torch.randn(rows, 128).to(DEVICE, dtype)


@pytest.mark.parametrize("backend", ["npugraph_ex", "npugraphs"])
def test_a_graph_back_end_replays_and_an_earlier_output_keeps_its_values(backend):
    model, inputs = mlp(), [drawn() for _ in range(5)]
    arm = arm_of(inference(model, inputs[0]), {"torch_compile": {"backend": backend}})
    assert calls(arm) == [1] and kernels(arm)[1]["replay"] == 1
    with arm.active(), torch.no_grad():
        outputs = [model(x) for x in inputs]
    assert all(output.equal(model(x)) for x, output in zip(inputs, outputs, strict=True))


@pytest.mark.parametrize(
    ("entry", "waits"),
    [("graph_replay", 2), ({"torch_compile": {"backend": "npugraph_ex"}}, 2), ("autocast", 0)],
    ids=str,
)
def test_a_call_on_another_stream_waits_for_the_buffers_of_a_graph(monkeypatch, entry, waits):
    model, x = exported(arm_of(inference(mlp(), drawn()), entry), mlp()), drawn()
    step, usual, other, seen = inference(model, x).probe, torch.npu.current_stream(), torch.npu.Stream(), []
    step(), step(), step()
    monkeypatch.setattr(torch.npu.Stream, "wait_stream", lambda *streams: seen.append(streams))
    with torch.npu.stream(other):
        step(), step()
    step()
    assert seen == [(other, usual), (usual, other)][:waits]


def test_a_graph_is_captured_on_the_models_card_and_not_on_the_current_one(monkeypatch):
    model, x = exported(arm_of(inference(mlp(), drawn()), "graph_replay"), mlp()), drawn()
    begin, seen = torch.npu.NPUGraph.capture_begin, []

    def noted(graph, *args, **kwargs):
        seen.append(str(torch.npu.current_stream().device))
        begin(graph, *args, **kwargs)

    monkeypatch.setattr(torch.npu.NPUGraph, "capture_begin", noted)
    with torch.npu.device(0), torch.no_grad():
        outputs = [model(scale * x).cpu() for scale in (1, 2, 3)]
        assert torch.npu.current_device() == 0
    assert seen == [DEVICE] and outputs[2].equal(mlp()(3 * x).cpu())


@pytest.mark.parametrize("frozen", [False, True])
def test_torchair_is_reached_by_the_variant_and_by_its_export(monkeypatch, frozen):
    """Its own compiler needs CANN's graph engine."""
    reached = []

    def get_npu_backend(*, compiler_config):
        return lambda graph, inputs: (
            reached.append(compiler_config.experimental_config.frozen_parameter) or graph
        )

    config = SimpleNamespace(experimental_config=SimpleNamespace())
    monkeypatch.setitem(
        sys.modules,
        "torchair",
        SimpleNamespace(CompilerConfig=lambda: config, get_npu_backend=get_npu_backend),
    )
    arm = arm_of(inference(mlp(), drawn()), {"torch_compile": {"backend": "torchair", "frozen": frozen}})
    assert calls(arm) == [1]
    inference(exported(arm, mlp()), drawn()).probe()
    assert reached == [frozen] * 2


@pytest.mark.parametrize(
    ("change", "queue", "reason"),
    [
        ("torch_compile", "1", "pip install triton-ascend"),
        ({"torch_compile": {"npu_backend": "dvm"}}, "1", "pip install triton-ascend"),
        ({"torch_compile": {"backend": "npugraph_ex"}}, "2", "no graph can be captured"),
        ("graph_replay", "2", "no graph can be captured"),
        ("task_queue", "1", "needs TASK_QUEUE_ENABLE=2"),
        ({"internal_formats": False}, "1", "forbids them already"),
        ("prebuilt_kernels", "1", "already"),
        ("packed_weights", "1", "for 16-bit weights"),
        ("channels_last", "1", "is for cpu or cuda"),
    ],
)
def test_what_the_machine_cannot_do_is_refused(monkeypatch, change, queue, reason):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", queue)
    with pytest.raises(NotApplied, match=reason):
        arm_of(inference(mlp(), drawn()), change)


def test_int8_needs_a_later_card_than_the_first(card):  # noqa: F811
    card("Ascend910A")
    with pytest.raises(NotApplied, match="needs an Atlas A2"):
        arm_of(inference(mlp(), drawn()), "int8_weights")


@pytest.mark.parametrize("name", ["autocast", "half_weights"])
def test_lower_precision_stays_on_the_card_and_only_autocast_casts_weights_in_a_step(name):
    arm = arm_of(inference(mlp(), drawn()), {name: "fp16"})
    after = kernels(arm)[1]
    assert calls(arm) == [2] and after["Addmm"] == 2
    assert after.total() - 3 == (6 if name == "autocast" else 2), after


def test_training_keeps_to_the_card_with_the_fused_optimiser_and_with_checkpoints():
    model, x = nn.Sequential(mlp()[:2], mlp()[:2]), drawn()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()

    workload = Workload(lambda: step, step, model, may_train=True)
    before, after = kernels(arm_of(workload, "fused_optimizer", "checkpointing"))
    fused = [sum(count for name, count in found.items() if "AdamW" in name) for found in (before, after)]
    assert fused[0] == 0 < fused[1] and after["Addmm"] > before["Addmm"], after
    step()
    assert not optimizer.param_groups[0]["fused"] and optimizer.state[model[0][0].bias]["step"].is_cpu


def test_sgd_without_momentum_has_no_fused_form_on_the_card():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    workload = Workload(lambda: optimizer.step, optimizer.step, model, may_train=True)
    with pytest.raises(NotApplied, match="no fused form of SGD"):
        arm_of(workload, "fused_optimizer")


@writers.needs_recent
def test_a_padded_text_model_is_captured_with_its_default_attention():
    arm = arm_of(inline_models.llama("sdpa", DEVICE), "graph_replay")
    assert calls(arm) == [1] and kernels(arm)[1]["replay"] == 1
    torch.testing.assert_close(stepped(arm)[0].cpu(), arm.step()[0].cpu())


def test_the_attention_kernel_is_kept_out_of_a_graph():
    arm = arm_of(inline_models.vit(device=DEVICE), "fused_attention", "graph_replay")
    after = kernels(arm)[1]
    assert after["replay"] == 1 and not after["FlashAttentionScore"]


def test_after_a_capture_that_fails_at_its_end_the_worker_goes_on(monkeypatch):
    workload, stream = inference(mlp(), drawn()), torch.npu.current_stream()
    expected = workload.probe()
    with monkeypatch.context() as faulty, pytest.raises(NotApplied, match="cannot be captured"):
        faulty.setenv("HOLLOW_FAULT", "capture_end")
        arm_of(workload, "graph_replay")
    assert torch.npu.current_stream() == stream and workload.probe().equal(expected)
    assert torch.randn(4, device=DEVICE).isfinite().all() and calls(arm_of(workload, "graph_replay")) == [1]


@pytest.mark.parametrize("changes", [["graph_replay"], ["graph_replay", "autocast"]])
@torch.no_grad()
def test_a_replay_follows_new_inputs_and_shapes_and_leaves_earlier_outputs_alone(changes):
    model, plain = mlp(), mlp()
    arm = arm_of(inference(model, drawn()), *changes)
    assert calls(arm)[-1] == 1
    exported(arm_of(arm.workload, *changes[1:]), plain)
    replayed = exported(arm, mlp())
    inputs = [drawn(rows) for rows in (32, 32, 5, 32, 5, 5, 32)]
    with hollow.launched() as names:
        outputs = [replayed(x) for x in inputs]
    with arm.active():
        in_variant = [model(x) for x in inputs]
    for x, *found in zip(inputs, outputs, in_variant, strict=True):
        assert all(one.equal(plain(x)) for one in found)
    assert (names.count("capture"), names.count("replay")) == (2, 5)


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.parametrize(
    ("function", "more", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, (), "cannot be captured"),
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


def test_16_bit_weights_become_fractal_nz_and_a_convolution_beside_them_is_still_captured():
    layers = nn.Unflatten(1, (8, 4, 4)), nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(128, 128)
    workload = inference(nn.Sequential(*layers).to(DEVICE), drawn())
    arm = arm_of(workload, "packed_weights", "half_weights", "graph_replay")
    after = kernels(arm)[1]
    assert after["AddmmWeightNz"] == after["Convolution"] == after["replay"] == 1 and not are_allowed()
    assert error_of(stepped(arm), workload.probe()) < 2e-2
    assert torch_npu.get_npu_format(workload.module[3].weight) != 29


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_int8_keeps_to_the_operators_types(dtype):
    x = drawn(dtype=dtype).view(2, 16, 128)
    workload = inference(mlp(dtype), x)
    expected = workload.probe()
    arm = arm_of(workload, "int8_weights")
    actual = stepped(arm)
    assert calls(arm) == [1] and actual.dtype == dtype and 1e-3 < error_of(actual, expected) < 3e-2
    assert inference(exported(arm, mlp(dtype)), x).probe().equal(actual)
    before, after = kernels(arm)
    assert after["Addmm"] == before["Addmm"] - 1 and sum("Quant" in name for name in after.elements()) == 2


def test_internal_formats_can_be_forbidden_so_that_a_convolution_is_captured():
    workload = inference(nn.Sequential(nn.Conv2d(2, 2, 1)).to(DEVICE), torch.ones(1, 2, 4, 4).to(DEVICE))
    allowing = arm_of(workload, "internal_formats")
    try:
        assert are_allowed() and calls(allowing) == [None]
        with pytest.raises(NotApplied, match="cannot be captured"):
            arm_of(workload, "graph_replay")
    finally:
        forbidding = arm_of(workload, {"internal_formats": False}, "graph_replay")
    assert calls(forbidding) == [None, 1]
    with pytest.raises(NotApplied, match="again"):
        allowing.prove()


def test_prebuilt_kernels_are_set_by_the_variant_and_by_its_export():
    torch.npu.set_compile_mode(jit_compile=True)
    arm = arm_of(inference(nn.Identity(), 1), "prebuilt_kernels")
    assert calls(arm) == [None]
    torch.npu.set_compile_mode(jit_compile=True)
    with pytest.raises(NotApplied, match="again"):
        arm.prove()
    exported(arm, nn.Identity())
    assert torch.npu.is_jit_compile_false()


def with_setting(monkeypatch, name):
    for variable, value in catalogue()[name]["environment"].items():
        monkeypatch.setenv(variable, value)
    return arm_of(inference(mlp(), drawn()), name)


def test_a_variable_that_torch_npu_would_ignore_is_not_applied(monkeypatch, tmp_path):
    assert calls(with_setting(monkeypatch, "task_queue")) == [None]
    arm = with_setting(monkeypatch, "expandable_segments")
    with pytest.raises(NotApplied, match="no segment is expandable"):
        arm.prove()
    monkeypatch.setattr(torch.npu, "memory_snapshot", lambda: [{"is_expandable": True}])
    assert calls(arm) == [None]

    assert calls(with_setting(monkeypatch, "lazy_fusion")) == [None]
    monkeypatch.setattr(torch_npu, "__path__", [str(tmp_path)])
    (tmp_path / "lib").mkdir()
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


def test_skipping_the_padding_reads_only_the_mask_back():
    inputs = test_skip_padding.batch(30, 3, 4, device=DEVICE)
    workload = test_skip_padding.workload(test_skip_padding.Encoder().to(DEVICE), inputs)
    arm = arm_of(workload, test_skip_padding.ENTRY)
    before, after = kernels(arm, reads=1)
    assert after["Softmax"] == 2 * before["Softmax"] == 2
    assert error_of(stepped(arm).cpu(), workload.probe().cpu()) < 1e-5


def test_the_floor_is_measured_with_the_cards_own_kernels(monkeypatch):
    monkeypatch.setattr(floor, "_LARGEST_SIZE", 256)
    with hollow.launched() as names:
        found = floor.floor_of(arm_of(inference(mlp(), drawn())))
    assert found["operations"] == 2 * 32 * 128 * 132 and found["weights_read"] == 128 * 132
    assert list(found["precisions"]) == ["float32", "float16", "bfloat16", "int8", "int4"]
    assert any("QuantMatmul" in name for name in names) and not hollow.off_the_fast_path(names)
