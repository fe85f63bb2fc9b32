"""What every per-layer entry must bear: the modes that steps run in, and a compiler after it."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.worker.optimizations import layer_models as models
from tests.worker.optimizations.layer_arms import calls, checked, drawn, refusal
from tests.worker.optimizations.layer_models import WIDTH, Wired, images, tokens

CASES = {
    "fused_rms_norm": lambda: (models.one_plus_norm(), tokens()),
    "fused_gate": lambda: (models.two_layer_gate(functional.silu), tokens()),
    "merged_linears": lambda: (models.two_layer_gate(functional.silu), tokens()),
    "fused_group_norm_silu": lambda: (models.normed_silu(), images()),
    "folded_batch_norm": lambda: (nn.Sequential(nn.Conv2d(WIDTH, 4, 1), nn.BatchNorm2d(4)), images()),
    "fused_conv_gate": models.video,
    "conv1x1_as_matmul": models.video,
    "turned_temporal_conv": models.video,
}
MODES = {"inference": torch.inference_mode, "autocast": lambda: torch.autocast("cpu", torch.bfloat16)}


def within(name, wiring):
    inner, x = CASES[name]()
    return drawn(Wired(wiring, inner=inner)), x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_the_step_may_set_a_mode(name, mode):
    model, x = within(name, lambda self, x: MODES[mode]()(self.inner)(x))
    assert calls(checked(model, [x], name, tolerance=3e-2 if mode == "autocast" else 1e-5))[0] >= 1


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
@pytest.mark.long
def test_the_compiler_gets_one_graph_and_traces_it_once(name, monkeypatch):
    model, x = within(name, lambda self, x: self.inner(x))
    other = torch.randn_like(x)
    expected, graphs = model(other), []
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, inputs: graphs.append(graph) or graph
    )
    with checked(model, [x], name, "torch_compile").active():
        torch.testing.assert_close(model(other), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["fused_rms_norm", "fused_gate", "fused_conv_gate", "conv1x1_as_matmul"])
def test_a_step_may_train_with_activation_checkpointing(name):
    def gradient(self, x):
        return torch.autograd.grad(checkpoint(self.inner, x, use_reentrant=False).sin().sum(), x)[0]

    model, x = within(name, gradient)
    checked(model, [x.requires_grad_()], name, gradients=True)


def test_finding_leaves_the_random_generator_and_the_models_forwards_alone():
    model, x = within("fused_conv_gate", lambda self, x: self.inner(x))
    state = torch.get_rng_state()
    checked(model, [x], "fused_conv_gate")
    assert torch.equal(torch.get_rng_state(), state)
    assert not any("forward" in vars(layer) for layer in model.modules())


def test_a_layer_that_the_step_does_not_call_is_named():
    model = Wired(lambda self, x: x, spare=nn.Conv2d(WIDTH, 4, 1))
    assert "(spare): the step does not call it" in refusal(model, [images()], "conv1x1_as_matmul")
