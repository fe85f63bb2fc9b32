import sys

import pytest
import torch
from torch import nn

from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.fused_rotary import apply as rotary
from tests.worker.optimizations import inline_models as models
from tests.worker.optimizations import rotations
from tests.worker.optimizations.inline_models import (
    Odd,
    applied,
    arm_with,
    check,
    find,
    forced,
    fused_calls,
    operators,
    workload_of,
)
from tests.worker.optimizations.rotations import Stack, halved, inputs

NAME = "fused_rotary"


def test_llama_keeps_its_output():
    assert check(NAME, models.llama(), 6)["steps"][0] == {
        "layers": ["model.layers.*.self_attn"],
        "function": "apply_rotary_pos_emb",
        "rotates": ["q", "k"],
        "pairs": "half",
    }


def test_sana_keeps_its_output():
    plan = check(NAME, models.sana(), 4)
    assert (plan["steps"][0]["pairs"], plan["refused"]) == ("interleave", [])
    assert plan["targets"] == ["transformer_blocks.0.attn1", "transformer_blocks.1.attn1"]


def test_the_five_changes_of_ascends_recipe_apply_together():
    models.check_five_changes(models.sana(), "cpu")


@pytest.mark.parametrize("model", [models.vit, models.t5])
def test_a_model_without_it_is_told_so(model):
    with pytest.raises(NotApplied, match="no function that a layer calls"):
        find(NAME, model())
    assert sys.getprofile() is None


@pytest.mark.parametrize(("model", "calls"), [(models.llama, 6), (models.sana, 4)])
def test_under_autocast_the_types_stay(model, calls):
    with torch.autocast("cpu", torch.bfloat16):
        check(NAME, model(), calls, 0.15)


@pytest.mark.parametrize("code", rotations.SPELLINGS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_each_spelling_keeps_values_type_and_strides(code, dtype, tolerance):
    check(NAME, workload_of(Stack(code), *inputs(dtype)), 3, tolerance)


def test_the_function_runs_once_in_a_step_and_without_batch_or_heads():
    workload = workload_of(Stack(rotations.noting), *(one.contiguous() for one in inputs()))
    with applied(NAME, workload):
        workload.probe()
        rotations.NOTED.clear()
        assert "aten::roll" in operators(workload.probe)
    assert rotations.NOTED == [(1, 1, 1, 8)]


@pytest.mark.parametrize("code", rotations.SPELLINGS)
def test_other_shapes_and_tables_that_change_in_place_are_followed(code):
    model, plain = Stack(code), Stack(code)
    with applied(NAME, workload_of(model, *inputs())), torch.inference_mode():
        for batch, tokens in ((1, 1), (3, 9), (2, 5)):
            x, angles = inputs(batch=batch, tokens=tokens)
            for _ in range(2):
                angles += 1
                torch.testing.assert_close(model(x, angles), plain(x, angles))
            assert fused_calls(NAME, lambda x=x, angles=angles: model(x, angles)) == 3


def test_a_table_that_is_overwritten_between_two_layers_is_read_again():
    class Shifting(Stack):
        def forward(self, x, angles):
            angles = angles.clone()
            for layer in self:
                x = layer(x, angles.add_(1))
            return x

    check(NAME, workload_of(Shifting(halved), *inputs()), 3)


def test_a_generation_with_a_cache_gives_the_same_tokens_beside_fused_attention():
    workload = models.llama()
    options = {**models.tokens(length=5), "max_new_tokens": 4}
    expected = workload.module.generate(**options)
    with arm_with(workload, "fused_attention", NAME).active():
        assert fused_calls(NAME, lambda: workload.module.generate(**options)) == 4 * 6
        assert torch.equal(workload.module.generate(**options), expected)


class Holding(nn.Module):
    def forward(self, x, angles):
        self.angles = angles
        return self.turn(x)

    def turn(self, x):
        cos, sin = self.angles.cos(), self.angles.sin()
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Holding(), "depends on more than the tensors"),
        (Odd(rotations.clipped), "on drawn inputs its function does more"),
        (Odd(rotations.mirrored), "does more than turn pairs"),
        (Odd(rotations.with_a_default), "`turn` is defined in a way that cannot be replaced"),
        (Odd(lambda x, angles: x + 0.05 * torch.randn_like(x)), "no function"),
        (Odd(lambda x, angles: 2 * x), "no function"),
    ],
)
def test_what_is_no_plain_rotation_is_refused(model, reason):
    with pytest.raises(NotApplied, match=reason):
        find(NAME, workload_of(model, *inputs()))


def test_layers_that_are_left_alone_are_named():
    model = Stack(halved).append(Holding())
    assert check(NAME, workload_of(model, *inputs()), 3)["refused"] == [f"3 left alone: {rotary.STATEFUL}."]


@pytest.mark.parametrize("code", [halved, rotations.complex_product])
@pytest.mark.parametrize(("trained", "calls"), [(0, 3), (1, 0)])
def test_gradients_stay(code, trained, calls):
    model, given = Stack(code), inputs()
    with applied(NAME, workload_of(model, *given)):
        given[trained].requires_grad_()
        assert fused_calls(NAME, lambda: model(*given)) == calls
        found = (torch.autograd.grad(one(*given).sin().sum(), given[trained]) for one in (model, Stack(code)))
        torch.testing.assert_close(*found)


def test_a_plan_for_other_code_is_an_error_or_runs_that_code():
    model, plan = Stack(halved), {"layers": ["*"], "rotates": ["x"], "defined_in": rotations.__name__}
    with pytest.raises(LookupError, match="has no function gone"):
        forced(rotary.apply, model, function="gone", pairs="half", **plan)
    forced(rotary.apply, model, function="halved", pairs="interleave", **plan)
    assert fused_calls(NAME, lambda: model(*inputs())) == 0
    assert torch.equal(model(*inputs()), Stack(halved)(*inputs()))


def test_the_function_is_its_own_again_after_a_call_even_one_that_fails():
    model, code = Stack(halved), halved.__code__
    with applied(NAME, workload_of(model, *inputs())):
        with pytest.raises(RuntimeError):
            model(inputs()[0], torch.ones(7, 7))
        assert halved.__code__ is code
