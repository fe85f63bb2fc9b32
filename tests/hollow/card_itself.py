"""The hollow card does what the other tests rely on."""

import copy
import time

import pytest
import torch
import torch_npu
from torch import nn
from torch.nn import functional

from tests.hollow import launched, off_the_fast_path

NPU = "npu:1"


@pytest.fixture(autouse=True)
def card():
    torch.npu.set_device(NPU)
    torch.manual_seed(0)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.GroupNorm(2, 4))
        self.tokens = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU())

    def forward(self, image):
        heads = self.tokens(self.image(image).flatten(2)).unflatten(-1, (2, 16)).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads * 2, is_causal=True)


def test_outputs_and_gradients_are_the_cpus():
    model, image = Network(), torch.randn(2, 3, 6, 6)
    moved = copy.deepcopy(model).to(NPU)
    with launched() as names:
        (output := moved(image.to(NPU))).square().sum().backward()
    (expected := model(image)).square().sum().backward()
    torch.testing.assert_close(output.cpu(), expected)
    for ours, theirs in zip(moved.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-3, atol=1e-3)
    assert {"aclnnConvolution", "aclnnFlashAttentionScore"} <= set(names)


def test_operators_that_size_their_output_by_values_are_right_and_show_in_the_log():
    values = torch.tensor([3.0, 0.0, -1.0], device=NPU)
    with launched() as names:
        positive = values[values > 0]
    assert positive.tolist() == [3.0]
    assert off_the_fast_path(names)
    values[values < 0] = 7
    assert values.repeat_interleave(torch.tensor([1, 0, 2], device=NPU)).tolist() == [3, 7, 7]


def test_a_fallback_to_the_cpu_shows_in_the_log():
    values = torch.rand(4, device=NPU)
    with launched() as names:
        torch.special.bessel_j0(values)
    assert "read" in off_the_fast_path(names)


def test_mixed_devices_and_operators_without_a_formula_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=NPU) + torch.ones(2)
    with pytest.raises(NotImplementedError, match="no formula"):
        torch_npu.npu_fast_gelu(torch.ones(2, device=NPU))


def test_random_values_follow_the_cards_generator_and_leave_the_cpus_alone():
    before = torch.get_rng_state()
    first, second = (torch.randn(4, device=NPU).tolist() for _ in range(2))
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(0)
    assert torch.randn(4, device=NPU).tolist() == first != second
    ones = torch.ones(200, device=NPU, requires_grad=True)
    (dropped := functional.dropout(ones, 0.5)).sum().backward()
    assert ones.grad.tolist() == dropped.tolist()
    assert set(dropped.tolist()) == {0, 2}


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (lambda x, w: torch_npu.npu_rms_norm(x, w)[0], [(3, 16), (16,)]),
        (torch_npu.npu_swiglu, [(3, 16)]),
        (lambda x: torch_npu.npu_geglu(x)[0], [(3, 16)]),
        (lambda x, r: torch_npu.npu_rotary_mul(x, r.cos(), r.sin()), [(1, 2, 3, 8), (1, 1, 3, 8)]),
    ],
)
def test_a_fused_operators_gradient_is_its_slope(call, shapes):
    first, *others = (torch.randn(shape).to(NPU) for shape in shapes)
    direction = torch.randn(shapes[0]).to(NPU)
    call(first.requires_grad_(), *others).sum().backward()
    slope = (call(first + direction / 200, *others) - call(first - direction / 200, *others)).sum() * 100
    assert (first.grad * direction).sum().item() == pytest.approx(slope.item(), rel=0.01, abs=0.01)


def test_the_host_feels_a_kernels_time_only_when_it_waits(monkeypatch):
    values, (start, end) = torch.ones(2, device=NPU), (torch.npu.Event(enable_timing=True) for _ in range(2))
    monkeypatch.setenv("HOLLOW_KERNEL_US", "200000")
    started = time.perf_counter()
    with launched() as names:
        start.record()
        values.exp()
        end.record()
    assert names == ["aclnnExp"]
    torch.npu.synchronize()
    assert time.perf_counter() - started >= 0.2
    assert start.elapsed_time(end) >= 199


def test_memory_is_limited(monkeypatch):
    monkeypatch.setenv("HOLLOW_MEMORY_MB", "256")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(300 << 20, dtype=torch.uint8, device=NPU)


def test_a_replay_runs_what_was_captured_on_the_same_addresses():
    given, graph = torch.zeros(4, device=NPU), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = (given + 1).exp()
    given.fill_(-1)
    with launched() as names:
        graph.replay()
    assert result.tolist() == [1] * 4
    assert names == ["replay", "aclnnAdds", "aclnnExp"]


def test_a_capture_refuses_to_wait_for_a_value():
    given = torch.zeros(1, device=NPU)
    with pytest.raises(RuntimeError, match="107027"), torch.npu.graph(torch.npu.NPUGraph()):
        given.item()
