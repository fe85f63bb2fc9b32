import pytest
import torch
from torch import nn

from tests.worker.optimizations.layer_arms import calls, checked, drawn, operators, refusal
from tests.worker.optimizations.layer_models import Wired, linear, tokens

VIEWS = {"name": "merged_linears", "pieces": "views"}


def joined(self, x):
    return torch.cat([self.b(x), self.a(x).sin(), self.c(x)], -1)


def three(wiring=joined):
    return drawn(Wired(wiring, a=linear(), b=linear(outputs=8, bias=False), c=linear(outputs=4)))


@pytest.mark.parametrize("options", ["merged_linears", VIEWS])
def test_layers_of_any_width_and_with_or_without_bias_become_one_product(options):
    arm = checked(three(), [tokens()], options)
    assert arm.optimizations[0].steps[0]["plan"]["layers"] == ["b", "a", "c"]
    assert (calls(arm), operators(arm).count("linear")) == ([3], 1)


@torch.no_grad()
def test_each_layer_is_still_right_alone_and_on_another_input():
    model, x, other = three(), tokens(), tokens()
    expected, weight = model.a(other), model.a.weight.clone()
    with checked(model, [x], "merged_linears").active():
        model.wiring = lambda self, x: (self.b(x), self.a(other))[1]
        torch.testing.assert_close(model(x), expected)
    assert torch.equal(model.a.weight, weight)


def test_of_cross_attention_only_the_keys_and_values_are_merged():
    model = three(lambda self, x: torch.cat([self.a(x + 1), self.b(x), self.c(x)], -1))
    arm = checked(model, [tokens()], "merged_linears")
    assert arm.optimizations[0].plan["targets"] == ["b", "c"]


def test_an_input_that_changes_between_the_calls_is_not_the_same_input():
    def wiring(self, x):
        x = x.clone()
        return torch.cat([self.a(x), self.b(x.add_(1))], -1)

    assert "no two linear layers" in refusal(three(wiring), [tokens()], "merged_linears")


def test_repeated_blocks_are_merged_each_by_itself():
    model = Wired(lambda self, x: sum(one(x) for one in self.all), all=nn.ModuleList([three(), three()]))
    (step,) = checked(model.eval(), [tokens()], "merged_linears").optimizations[0].steps
    assert step["plan"]["blocks"] == ["all.*"]


def test_views_are_refused_where_the_model_needs_contiguous_outputs():
    model = three(lambda self, x: torch.cat([self.a(x).view(-1), self.b(x).view(-1)]))
    assert "pieces: copies" in refusal(model, [tokens()], VIEWS)
    checked(model, [tokens()], "merged_linears")


@pytest.mark.parametrize(
    ("wiring", "why"),
    [
        (lambda self, x: joined(self, x).sum().backward(), "computes gradients"),
        (lambda self, x: (self.a(x), self.b(x), x @ self.a.weight), "uses or changes its weights elsewhere"),
    ],
)
def test_layers_whose_weights_are_needed_as_they_are_stay(wiring, why):
    assert why in refusal(three(wiring), [tokens()], "merged_linears", gradients=True)
