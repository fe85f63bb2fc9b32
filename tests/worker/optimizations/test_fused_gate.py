import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.worker.optimizations.layer_arms import calls, checked, drawn, operators, refusal
from tests.worker.optimizations.layer_models import (
    Wired,
    linear,
    one_layer_gate,
    tanh_gelu,
    tokens,
    two_layer_gate,
)

GATES = {"silu": lambda x: x * x.sigmoid(), "gelu": functional.gelu, "gelu_tanh": tanh_gelu}


def plan(arm):
    return arm.optimizations[-1].steps[0]["plan"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", GATES)
def test_the_activation_and_the_layer_that_gates_are_told_by_their_values(name, dtype, tolerance):
    model = drawn(two_layer_gate(GATES[name])).to(dtype)
    arm = checked(model, [tokens().to(dtype)], "fused_gate", tolerance=tolerance)
    assert plan(arm) == {"blocks": [""], "activation": name, "layers": ["b", "a"], "down": "c"}
    assert calls(arm) == [1]


@pytest.mark.parametrize("gate_first", [True, False])
def test_one_layer_may_give_both_halves(gate_first):
    arm = checked(drawn(one_layer_gate(functional.gelu, gate_first)), [tokens()], "fused_gate")
    assert plan(arm).get("gate_first", True) is gate_first


def test_a_gelu_that_is_written_out_becomes_one_operator():
    ran = operators(checked(drawn(two_layer_gate(tanh_gelu)), [tokens()], "fused_gate"))
    assert "gelu" in ran
    assert not {"tanh", "pow"} & set(ran)


@pytest.mark.parametrize(
    "activation",
    [functional.relu, lambda x: x * (1.702 * x).sigmoid(), lambda x: functional.silu(x.clamp(max=7))],
    ids=["relu", "quick gelu", "clipped"],
)
def test_another_gate_is_left_alone_even_where_real_values_would_not_show_it(activation):
    why = refusal(drawn(two_layer_gate(activation)), [tokens() / 1000], "fused_gate")
    assert "not a plain SiLU or GELU gate" in why


def test_a_gate_within_a_longer_forward_is_named():
    model = Wired(lambda self, x: x + functional.silu(self.a(x)) * x.sin(), a=linear())
    assert "one part of a longer forward" in refusal(drawn(model), [tokens()], "fused_gate")


def test_dropout_comes_back_in_training_mode():
    def wiring(self, x):
        return self.c(self.d(functional.silu(self.a(x)) * self.b(x)))

    model = drawn(Wired(wiring, a=linear(), b=linear(), c=linear(bias=False), d=nn.Dropout(1)))
    arm = checked(model, [tokens()], "fused_gate")
    model.train()
    with arm.active():
        assert not arm.step().any()


def test_gradients_are_kept():
    model = drawn(two_layer_gate(functional.silu))
    arm = checked(model, [tokens()], "fused_gate", gradients=True)
    expected = torch.autograd.grad(arm.step().sin().sum(), model.parameters())
    with arm.active():
        torch.testing.assert_close(torch.autograd.grad(arm.step().sin().sum(), model.parameters()), expected)


def test_after_merging_the_gate_takes_one_product_and_both_have_their_proof():
    arm = checked(drawn(two_layer_gate(functional.silu)), [tokens()], "fused_gate", "merged_linears")
    assert calls(arm) == [2, 1]
    assert operators(arm).count("linear") == 2
