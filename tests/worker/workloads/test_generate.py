import math

import pytest
import torch
import transformers

from fusebench.accuracy.outputs import read_outputs
from fusebench.config.gate import Criteria
from fusebench.kinds.generate.scores import token_scores
from fusebench.worker import outputs
from fusebench.worker.errors import BadInput
from tests.worker.workloads import tiny_models


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: tiny_models.saved(folder, name) for name in ("llama", "t5", "bert")}


@pytest.fixture
def side(models, tmp_path):
    def make(model="llama", **params):
        params = {"prompts": ["Once upon a time", "No"], "new_tokens": 6} | params
        return tiny_models.built("generate", models[model], tmp_path, **params)

    return make


def scores(folder, ours, theirs, precision="float32", **limits):
    for name, output in (("ours", ours), ("theirs", theirs)):
        outputs.save(output, folder / name)
    pair = ("call 1", read_outputs(folder / "ours"), read_outputs(folder / "theirs"))
    return {one.name: one for one in token_scores([pair], Criteria(**limits), precision)}


def missed(found):
    return [name for name, one in found.items() if one.margin < 0]


def test_the_logits_are_those_of_one_pass_over_each_prompt_and_the_baselines_tokens(side):
    workload = side()
    found = workload.probe()
    for row, prompt in enumerate(["Once upon a time", "No"]):
        ids = torch.tensor([[*map(ord, prompt), *found["fed"][row, :-1].tolist()]])
        expected = workload.module(ids).logits[0, -6:]
        torch.testing.assert_close(found["logits"][row], expected, atol=1e-5, rtol=1e-4)
    assert workload.items == {"tokens": 12}


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_a_later_side_is_fed_the_first_ones_tokens_and_shows_its_own_text(side, model, tmp_path):
    baseline, variant = side(model), side(model)
    with torch.no_grad():
        for parameter in list(variant.module.get_decoder().parameters())[1:]:
            parameter.copy_(torch.randn_like(parameter))
    ours, theirs = baseline.probe(), variant.probe()
    assert torch.equal(ours["fed"], theirs["fed"])
    assert "KL divergence" in missed(scores(tmp_path, ours, theirs))
    assert baseline.final()["texts"] != variant.final()["texts"]


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_bf16_passes_and_a_zeroed_layer_does_not_even_in_bf16(side, model, tmp_path):
    ours, variant = side(model).probe(), side(model, dtype="bf16")
    assert not missed(scores(tmp_path, ours, variant.probe(), "bfloat16"))
    decoder = variant.module.get_decoder()
    for parameter in (decoder.block if model == "t5" else decoder.layers)[0].parameters():
        parameter.data.zero_()
    assert missed(scores(tmp_path / "zeroed", ours, variant.probe(), "bfloat16"))


def test_the_limit_on_the_divergence_follows_the_rounding(tmp_path):
    torch.manual_seed(0)
    logits, noise = 3 * torch.randn(2, 64, 50), torch.randn(2, 64, 50)

    def pair(size):
        for at in (0, size):
            output = {"logits": logits + at * noise, "fed": logits.argmax(-1), "places": torch.arange(64)}
            outputs.save(output, tmp_path / str(at))
        return [("call 1", read_outputs(tmp_path / "0"), read_outputs(tmp_path / str(size)))]

    means = [token_scores(pair(size), Criteria(), "bfloat16", pair(0.02))[0] for size in (0.03, 0.06)]
    assert [score.margin >= 0 for score in means] == [True, False]


@pytest.mark.parametrize("where", ["params", "config", "generation_config"])
def test_without_the_cache_every_call_gets_the_whole_text(side, where):
    workload, lengths = side(use_cache=where != "params"), []
    if where != "params":
        getattr(workload.module, where).use_cache = False
    workload.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[1])
    )
    workload.new_stepper()()
    assert lengths == [16, 17, 18, 19, 20, 21]


def test_the_first_call_counts_for_the_first_token_and_the_others_share_the_rest(side, monkeypatch):
    workload, now = side(), [0.0]
    monkeypatch.setattr("fusebench.worker.phases.time.perf_counter", lambda: now[0])
    workload.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: now.__setitem__(0, now[0] + x[0].shape[1])
    )
    workload.new_stepper()()
    assert workload.metrics() == {"ttft_s": 16, "tpot_s": 1}


def test_a_larger_batch_repeats_the_rows_that_both_sides_have(side, tmp_path):
    small, large = side(batch=2, rows=2), side(batch=6, rows=2)
    assert large.items == {"tokens": 36}
    assert not missed(scores(tmp_path, small.probe(), large.probe()))


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"prompts": ["a", "b" * 125]}, "prompt 2 has 125 tokens and new_tokens is 6, but .* 128 tokens"),
        ({"prompts": [""]}, "prompt 1 gives no tokens"),
        ({"chat": True}, "no chat template"),
        ({"model": "bert"}, "BertForSequenceClassification does not generate"),
    ],
)
def test_bad_input_is_refused_before_the_weights_are_read(side, params, cause, monkeypatch):
    monkeypatch.delattr("fusebench.worker.workloads.pretrained.Pretrained.load")
    with pytest.raises(BadInput, match=cause):
        side(**params)


def two_choices(*shares):
    logits = torch.tensor([[[math.log(one), math.log(1 - one), -math.inf] for one in shares]])
    return {"logits": logits, "fed": torch.zeros(1, len(shares)).long(), "places": torch.arange(len(shares))}


def test_the_figures_are_those_worked_out_by_hand(tmp_path):
    found = scores(tmp_path, two_choices(0.8, 0.5), two_choices(0.4, 0.5))
    kl = 0.8 * math.log(2) + 0.2 * math.log(1 / 3)
    assert found["KL divergence"].value == pytest.approx(kl / 2)
    assert found["KL divergence of one token"].where == "at new token 1 of prompt 1 in call 1"
    assert found["top-1 agreement"].value == 0.5
    assert (found["perplexity"].baseline, found["perplexity"].value) == pytest.approx((0.4**-0.5, 0.2**-0.5))


def test_a_fork_at_a_near_tie_passes_unless_the_user_asks_for_agreement(tmp_path):
    sides = two_choices(0.9, 0.5001), two_choices(0.9, 0.4999)
    assert not missed(scores(tmp_path, *sides))
    assert missed(scores(tmp_path, *sides, min_top1=0.9)) == ["top-1 agreement"]


def test_one_damaged_token_does_not_vanish_among_many(tmp_path):
    found = scores(tmp_path, two_choices(*[0.9] * 500), two_choices(*[0.9] * 499, 0.85))
    assert missed(found) == ["KL divergence of one token"]


def test_transformers_does_not_compile_a_static_cache_unasked(side, monkeypatch):
    workload = side()
    settings = workload.module.generation_config
    settings.cache_implementation, settings.compile_config = "static", transformers.CompileConfig()
    # It does so on a GPU. This is its own switch for testing that on any device.
    settings.compile_config._compile_all_devices = True
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("the baseline was compiled"))
    assert workload.probe()["logits"].shape[:2] == (2, 6)
