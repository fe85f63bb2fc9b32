"""The optimisations of code between layers, on the real torch_npu."""

import pytest
import torch
from diffusers.models import normalization
from torch import nn

from fusebench.worker.backends import create_backend
from fusebench.worker.errors import NotApplied
from fusebench.worker.loaded_side import LoadedSide
from tests.worker.optimizations import inline_models as models
from tests.worker.optimizations import rotations, writers
from tests.worker.optimizations.inline_models import (
    Odd,
    applied,
    arm_with,
    check,
    find,
    fused_calls,
    workload_of,
)
from tests.worker.optimizations.on_card import DEVICE, card, kernels  # noqa: F401
from tests.worker.optimizations.rotations import Stack, inputs

# The kernel that must come, and one that must go.
OPERATORS = {
    "fused_attention": ("FlashAttentionScore", "Softmax"),
    "fused_rotary": ("RotaryPositionEmbeddingV2", "Mul"),
    "fused_add_rms_norm": ("AddRmsNorm", "Rsqrt"),
}


@pytest.fixture(autouse=True)
def decomposed_norm(monkeypatch):
    monkeypatch.setattr(normalization, "is_torch_npu_available", lambda: False)


@pytest.mark.parametrize(
    ("entry", "model", "calls"),
    [
        ("fused_attention", models.sana, 2),
        ("fused_attention", models.llama, 3),
        ("fused_attention", models.vit, 2),
        ("fused_rotary", models.sana, 4),
        ("fused_rotary", models.llama, 6),
        ("fused_add_rms_norm", models.llama, 6),
        ("fused_add_rms_norm", models.t5, 10),
    ],
)
def test_library_models_reach_the_operator_and_keep_their_output(entry, model, calls):
    workload, (comes, goes) = model(device=DEVICE), OPERATORS[entry]
    assert not check(entry, workload, calls)["refused"]
    # Each masked attention reads once whether its mask only excludes keys.
    before, after = kernels(arm_with(workload, entry), reads=calls * (entry == "fused_attention"))
    assert after[comes] - before[comes] == calls and after[goes] < before[goes], (before, after)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2)])
def test_the_five_changes_of_ascends_recipe_apply_together(dtype, tolerance):
    models.check_five_changes(models.sana(DEVICE, dtype), DEVICE, tolerance)


def test_all_go_together_and_beside_the_fused_norm():
    workload = models.llama(device=DEVICE)
    names = ["fused_rms_norm", "fused_add_rms_norm", "fused_attention", "fused_rotary"]
    expected = models.first(workload.probe())
    arm = LoadedSide(workload, create_backend(DEVICE), [{"name": name} for name in names])
    assert [one["calls_per_step"] for one in arm.prove()] == [7, 6, 3, 6]
    with arm.active():
        torch.testing.assert_close(models.first(arm.step()), expected, atol=3e-2, rtol=3e-2)


@pytest.mark.parametrize("entry", OPERATORS)
def test_a_card_of_the_first_generation_is_told_why_not(entry, card):  # noqa: F811
    card("Ascend910B")
    with pytest.raises(NotApplied, match="Atlas A2"):
        find(entry, models.llama(device=DEVICE))


@writers.needs_recent
def test_a_learned_bias_keeps_t5_from_the_attention_kernel_but_for_its_cross_attention():
    plan = check("fused_attention", models.t5(device=DEVICE), 2)
    assert "adds a bias" in plan["refused"][0]


def test_the_first_generation_turns_the_halves_of_128(card):  # noqa: F811
    card("Ascend910A")
    check("fused_rotary", workload_of(Stack(rotations.halved), *inputs(width=128, device=DEVICE)), 3)


@pytest.mark.parametrize(
    ("code", "sizes", "reason"),
    [
        (rotations.halved, {"width": 896}, "narrower than 896"),
        (rotations.stacked, {"batch": 500, "heads": 2, "tokens": 2}, "does not take"),
        (rotations.scaled, {}, "within"),
        (rotations.backwards, {"width": 12}, "no multiple of 32 bytes"),
    ],
)
def test_a_rotation_past_the_operators_limits_is_left_alone(code, sizes, reason):
    with pytest.raises(NotApplied, match=reason):
        find("fused_rotary", workload_of(Stack(code), *inputs(**sizes, device=DEVICE)))


class Residual(nn.Module):
    def __init__(self, join, **norm):
        super().__init__()
        torch.manual_seed(0)
        self.join, self.first, self.second = join, nn.Linear(8, 8), nn.RMSNorm(8, eps=0.1, **norm)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        total = self.join(x, self.first(x))
        return self.second(total) - total


def residual(join, **norm):
    return workload_of(Residual(join, **norm).to(DEVICE), torch.randn(2, 3, 8).to(DEVICE))


@pytest.mark.parametrize("join", [torch.add, lambda x, y: y + x])
def test_a_sum_and_its_norm_are_timed_as_the_block_that_holds_both(join):
    plan = check("fused_add_rms_norm", residual(join), 1)
    assert plan["steps"][0] == {"terms": ["first"], "norms": ["second"], "eps": 0.1}
    assert plan["targets"] == [""]


@pytest.mark.parametrize(
    ("join", "norm", "reason"),
    [
        (lambda x, y: x * y, {}, "no RMSNorm layer is given the sum"),
        (lambda x, y: y.add_(x), {}, "in place"),
        (lambda x, y: x + 2 * y, {}, "neither term"),
        (lambda x, y: x[:1] + y, {}, "differ in shape"),
        (lambda x, y: x.half() + y, {}, "in one of fp32"),
        (lambda x, y: torch.add(x, y, alpha=2), {}, "no sum came"),
        (torch.add, {"elementwise_affine": False}, "multiplies by a weight"),
    ],
)
def test_other_sums_are_left_alone(join, norm, reason):
    with pytest.raises(NotApplied, match=reason):
        find("fused_add_rms_norm", residual(join, **norm))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("changed", [False, True])
def test_a_sum_that_is_changed_or_trained_goes_through_the_original_norm(mode, changed):
    workload, x = residual(torch.add), torch.randn(4, 8).to(DEVICE)
    model = workload.module
    with applied("fused_add_rms_norm", workload), mode():
        model.join = (lambda x, y: (x + y).clamp_(min=0)) if changed else torch.add
        calls = fused_calls("fused_add_rms_norm", lambda: model(x))
        actual = model(x)
    assert calls == (not changed and mode is not torch.enable_grad)
    assert actual.requires_grad == (mode is torch.enable_grad)
    torch.testing.assert_close(actual.cpu(), model(x).cpu())


def test_a_mask_of_each_head_and_grouped_keys_reach_the_kernel_in_a_shape_that_it_takes():
    torch.manual_seed(0)
    q, k, mask = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), -1e4 * torch.eye(5)[None, :4, None]
    model = Odd(lambda q, k, mask: nn.functional.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True))
    check("fused_attention", workload_of(model, *(one.to(DEVICE) for one in (q, k, mask))), 1)
