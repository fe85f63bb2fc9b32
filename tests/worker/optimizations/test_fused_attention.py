import math

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fusebench.worker.errors import NotApplied
from fusebench.worker.optimizations.fused_attention import apply as attention
from tests.worker.optimizations import inline_models as models
from tests.worker.optimizations import writers
from tests.worker.optimizations.inline_models import (
    Odd,
    applied,
    check,
    find,
    forced,
    fused_calls,
    operators,
    workload_of,
)

NAME = "fused_attention"


def tensors(dtype=torch.float32, kept=(5, 3)):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 3, length, 8).to(dtype) for length in (4, 6, 6))
    return q, k, v, (torch.arange(6) >= torch.tensor(kept)[:, None])[:, None, None]


def additive(hidden, by=-10000.0):
    return torch.zeros(hidden.shape).masked_fill(hidden, by)


def filled(q, k, v, hidden):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).masked_fill(hidden, -1e4).softmax(dim=-1) @ v


def in_place(q, k, v, hidden):
    scores = torch.matmul(q, k.mT)
    scores *= 0.3
    scores += additive(hidden).to(scores.dtype)
    assert scores.shape == (2, 3, 4, 6)
    return nn.functional.dropout(nn.Softmax(-1)(scores.float()).type_as(v), 0.1, training=False) @ v


def summed(q, k, v, hidden):
    scores = 0.3 * torch.einsum("b h i d, b h j d -> b h i j", q, k)
    return torch.einsum("bhij,bhjd->bhid", torch.softmax(torch.linspace(0, 1, 6).to(q) + scores, 3), v)


def batched(q, k, v, hidden):
    q, k, v = (one.flatten(0, 1) for one in (q, k, v))
    return torch.bmm(torch.baddbmm(q.new_empty(6, 4, 6), q, k.mT, beta=0, alpha=0.3).softmax(-1), v)


def called(q, k, v, mask):
    return sdpa(q, k, v, attn_mask=mask, scale=0.3)


@pytest.mark.parametrize(
    ("model", "calls", "plan"),
    [
        (models.llama, 3, {"written_out": ["model.layers.*.self_attn"]}),
        (models.sana, 2, {"calling": ["transformer_blocks.*.attn2"]}),
        (models.vit, 2, None),
        pytest.param(models.t5, 6, None, marks=writers.needs_recent),
    ],
)
def test_library_models_keep_their_output(model, calls, plan):
    found = check(NAME, model(), calls)
    assert plan in (None, found["steps"][0])
    assert not found["refused"]


@pytest.mark.parametrize("code", [filled, in_place, summed, batched])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_each_spelling_becomes_one_kernel(code, dtype, tolerance):
    workload = workload_of(Odd(code), *tensors(dtype))
    check(NAME, workload, 1, tolerance)
    with applied(NAME, workload):
        assert not {"aten::bmm", "aten::baddbmm", "aten::softmax"} & operators(workload.probe)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_row_that_is_filled_whole_still_weighs_all_keys_alike(dtype):
    check(NAME, workload_of(Odd(filled), *tensors(dtype, kept=(5, 0))), 1, 4e-3)


@pytest.mark.parametrize("model", [models.llama, models.sana])
def test_under_autocast_the_types_stay(model):
    with torch.autocast("cpu", torch.bfloat16):
        workload = model()
        check(NAME, workload, 3 if model is models.llama else 2, 0.15)


def test_a_generation_with_a_cache_gives_the_same_tokens_and_weights():
    workload = models.llama()
    model, options = workload.module, {"max_new_tokens": 4, "return_dict_in_generate": True}
    expected = model.generate(**models.tokens(length=5), **options, output_attentions=True)
    with applied(NAME, workload):
        assert fused_calls(NAME, lambda: model.generate(**models.tokens(length=5), **options)) == 12
        actual = model.generate(**models.tokens(length=5), **options, output_attentions=True)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.attentions[2][1].clone(), expected.attentions[2][1])


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda q, k, v, _: (q @ k.mT).tanh().softmax(-1) @ v, "more than a scale and a mask"),
        (lambda q, k, v, _: (q @ k.mT).softmax(-2) @ v, "more than a scale and a mask"),
        (lambda q, k, v, m: (q @ k.mT).masked_fill(m, 0).softmax(-1) @ v, "more than a scale and a mask"),
        (lambda q, k, v, m: ((q @ k.mT + m.float()) * 2).softmax(-1) @ v, "more than a scale and a mask"),
        (lambda q, k, v, _: ((q @ k.mT).softmax(-1) * 2) @ v, "weights are also needed by `mul`"),
        (lambda q, k, v, _: ((p := (q @ k.mT).softmax(-1)) @ v) + p.max(), "also needed by `max`"),
        (lambda q, k, v, _: ((p := (q @ k.mT).softmax(-1)) @ v, p), "returns attention weights"),
        (lambda q, k, v, m: sdpa(q, k, v, ~m), "fused already"),
        (lambda q, k, v, m: sdpa(q, k, v, additive(m, -3)), "adds a bias"),
        (lambda q, k, v, _: (q @ k.mT).relu() @ v, "no layer calls"),
    ],
)
def test_what_is_not_plain_attention_is_refused_and_would_keep_its_result(code, reason):
    workload = workload_of(Odd(code), *tensors())
    expected = workload.probe()
    with pytest.raises(NotApplied, match=reason):
        find(NAME, workload)
    forced(attention.apply, workload.module, written_out=[""])
    torch.testing.assert_close(models.first(workload.probe()), models.first(expected))


def test_layers_that_are_left_alone_are_named():
    class Both(nn.ModuleList):
        def forward(self, *tensors):
            return self[0](*tensors) + self[1](*tensors)

    model = Both([Odd(filled), Odd(lambda q, k, v, _: sdpa(q, k, v))])
    plan = check(NAME, workload_of(model, *tensors()), 1)
    assert plan["targets"] == ["0"]
    assert plan["refused"][0].startswith("1 left alone: it calls scaled_dot_product_attention with a boolean")


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda q, mask: (q, mask[:1]), 1),
        (lambda q, mask: (q, mask * 0), 1),
        (lambda q, mask: (q, additive(torch.eye(6)[:3, None].bool(), -torch.inf)), 1),
        (lambda q, mask: (q, mask - 10000), 0),
        (lambda q, mask: (q, mask.abs()), 0),
        (lambda q, mask: (q, mask / 5000), 0),
        (lambda q, mask: (q * 1e5, mask), 0),
        (lambda q, mask: (q, None), 0),
    ],
)
def test_a_mask_is_made_boolean_only_in_the_calls_where_that_is_exact(change, calls):
    (q, k, v, hidden), model = tensors(), Odd(called)
    with applied(NAME, workload_of(model, q, k, v, additive(hidden))):
        q, mask = change(q, additive(hidden))
        torch.testing.assert_close(model(q, k, v, mask), called(q, k, v, mask), check_stride=True)
        assert fused_calls(NAME, lambda: model(q, k, v, mask)) == calls


def test_a_write_to_the_queries_before_the_softmax_does_not_reach_the_scores():
    def code(q, k, v, _):
        q = q.clone()
        scores = q @ k.mT
        q[0] = 0
        return scores.softmax(-1) @ v

    model = Odd(code)
    forced(attention.apply, model, written_out=[""])
    torch.testing.assert_close(model(*tensors()), code(*tensors()))


def test_weights_that_are_read_after_their_keys_changed_are_right_or_an_error():
    model = Odd(lambda q, k, v, _: ((p := (q @ k.mT).softmax(-1)) @ v, p))
    expected = model(*tensors())[1]
    forced(attention.apply, model, written_out=[""])
    with torch.inference_mode():
        weights = model(*(given := tensors()))[1]
        given[1].zero_()
        torch.testing.assert_close(weights.clone(), expected)
    weights = model(*(given := tensors()))[1]
    given[1].zero_()
    with pytest.raises(RuntimeError, match="since been overwritten"):
        weights.clone()


@pytest.mark.parametrize("code", [filled, called])
def test_gradients_stay(code):
    q, k, v, hidden = tensors()
    given = q.requires_grad_(), k, v, hidden if code is filled else additive(hidden)
    model = Odd(code)
    forced(attention.apply, model, written_out=[""])
    torch.testing.assert_close(*(torch.autograd.grad(one(*given).square().sum(), q) for one in (model, code)))
