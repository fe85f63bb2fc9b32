import shutil

import pytest
import torch

from fusebench.worker.backends import create_backend
from fusebench.worker.errors import NotApplied
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.plans import PlanStore
from fusebench.worker.optimizations.static_cache.buckets import SHORTEST
from fusebench.worker.workloads.base import Workload
from tests.worker.optimizations import writers
from tests.worker.optimizations.whole_model import arm_of, error_of, exported
from tests.worker.optimizations.writers import assert_same_text, prompts, quoting, writer, writing, written

pytestmark = writers.needs_recent


def quoted(model, inputs, count, fault_at=None, **options):
    force = quoting(inputs, fault_at)
    options = {"max_new_tokens": count, "logits_processor": [force], **options}
    return written(model, inputs, **options), force.lengths


def quoting_workload(model, inputs, count):
    def step():
        return quoted(model, inputs, count)[0].sequences

    return Workload(lambda: step, step, model)


def never_ending(kind="llama"):
    model = writer(kind)
    model.generation_config.eos_token_id = None
    return model


def counts_of(model):
    return model._recipe.stack.handles[0].counts


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("others", [[], ["static_cache"]])
def test_a_quotation_gets_the_plain_models_logits_in_fewer_calls(monkeypatch, kind, others):
    writers.without_inductor(monkeypatch)
    arm = arm_of(quoting_workload(never_ending(kind), prompts(20), 20), "prompt_lookup", *others)
    assert "of the guessed tokens were accepted" in arm.prove()[0]["remark"]
    # The text passes the end of a bucket within a draft.
    model, inputs = exported(arm, never_ending(kind)), prompts(SHORTEST - 6, seed=1)
    (ours, seen), (theirs, expected) = (quoted(each, inputs, 40, 17) for each in (model, never_ending(kind)))
    assert_same_text(ours, theirs)
    assert seen == expected and ours.cache.get_seq_length() == theirs.cache.get_seq_length()
    assert counts_of(model)["calls"] < 25 and counts_of(model)["drafted"] > counts_of(model)["accepted"]


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize(("attention", "lowered"), [("eager", False), ("eager", True), ("sdpa", True)])
def test_a_static_caches_masks_suit_either_attention_also_under_autocast(
    monkeypatch, kind, attention, lowered
):
    writers.without_inductor(monkeypatch)
    model, inputs = never_ending(kind), prompts(20)
    model.config._attn_implementation = attention
    with torch.autocast("cpu", enabled=lowered):
        arm = arm_of(quoting_workload(model, inputs, 20), "prompt_lookup", "static_cache")
        expected = torch.stack(quoted(model, inputs, 20)[0].logits)
        with arm.active():
            actual = torch.stack(quoted(model, inputs, 20)[0].logits)
    assert error_of(actual, expected) < (0.1 if lowered else 1e-4)


def test_an_end_of_text_within_a_draft_ends_it():
    arm = arm_of(quoting_workload(never_ending(), prompts(20), 20), "prompt_lookup")
    model, inputs = exported(arm, never_ending()), {"input_ids": torch.arange(2, 22)[None]}
    plain_logits = torch.stack(quoted(never_ending(), inputs, 20)[0].logits)
    end = next(token for token in range(7, 12) if token not in plain_logits.argmax(-1))
    output, _ = quoted(model, inputs, 20, eos_token_id=end)
    assert output.sequences[0, 20:].tolist() == list(range(2, end + 1)) and counts_of(model)["accepted"]


def test_a_text_that_loops_gets_no_drafts_after_its_first_rounds():
    arm = arm_of(quoting_workload(never_ending(), prompts(20), 20), "prompt_lookup")
    model = exported(arm, never_ending())
    quoted(model, {"input_ids": torch.tensor([[3, 4, 5] * 20])}, 60)
    assert 0 < counts_of(model)["accepted"] <= 7


def test_a_text_that_is_forced_past_its_end_gets_no_drafts():
    model = writer()
    model.generation_config.eos_token_id = 1
    model.lm_head.register_forward_hook(lambda _, args, logits: logits + 99 * torch.eye(logits.shape[-1])[1])
    with pytest.raises(NotApplied, match="none of 0 guessed tokens"):
        arm_of(quoting_workload(model, prompts(20), 20), "prompt_lookup")


def test_a_batch_is_refused_with_the_reason():
    with pytest.raises(NotApplied, match="drafts need a batch of one"):
        arm_of(writing(writer(), prompts(5, 5)), "prompt_lookup")


def test_a_recipe_carries_its_draft_model_and_samples_the_plain_models_text(tmp_path):
    draft = never_ending()
    with torch.no_grad():
        draft.lm_head.weight.add_(0.05 * torch.randn_like(draft.lm_head.weight))
    draft.save_pretrained(tmp_path / "draft")
    options = [{"name": "draft_model", "draft": str(tmp_path / "draft")}]
    workload = writing(never_ending(), prompts(5), max_new_tokens=12)
    arm = LoadedSide(workload, create_backend("cpu"), options, PlanStore(tmp_path / "plans", {}))
    shutil.rmtree(tmp_path / "draft")
    model = exported(arm, never_ending())
    for seed, sampling in enumerate([{}, {"do_sample": True, "temperature": 0.3}, {"do_sample": True}]):
        settings = {"seed": seed, "max_new_tokens": 20, "repetition_penalty": 1.2, **sampling}
        assert_same_text(*(written(each, prompts(7), **settings) for each in (model, never_ending())))
    assert counts_of(model)["drafted"] > counts_of(model)["accepted"] > 5


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    draft = writer()
    draft.resize_token_embeddings(30, mean_resizing=False)
    draft.save_pretrained(tmp_path)
    with pytest.raises(NotApplied, match="vocabulary of 30 tokens"):
        arm_of(writing(writer(), prompts(5)), {"draft_model": str(tmp_path)})
