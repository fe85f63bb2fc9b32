"""The catalogue on a device whose kernels really run behind the host. Without an NVIDIA GPU these skip."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from fusebench.worker.optimizations.static_cache.buckets import SHORTEST
from fusebench.worker.precision import around_operators
from fusebench.worker.rounding import Rounder
from tests.worker.optimizations import contract
from tests.worker.optimizations.whole_model import arm_of, error_of, exported, inference
from tests.worker.optimizations.writers import (
    assert_same_text,
    prompts,
    quoting,
    texts_after_reusing_memory,
    writer,
    writing,
    written,
)

GPU = "cuda:0"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module", params=contract.entries_for(GPU), ids=contract.label)
def case(request, tmp_path_factory):
    return contract.Case(request.param, GPU, tmp_path_factory.mktemp("built"))


@pytest.mark.parametrize("use", contract.USES)
def test_a_recipe_gives_the_plain_models_answer(case, use):
    contract.check_use(case, use)


def test_a_recipe_is_its_variant_leaves_the_checkpoint_plain_and_can_be_removed(case):
    contract.check_state_and_removal(case)


def deep_mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))).to(GPU).eval()


@pytest.mark.parametrize(
    "entry",
    ["graph_replay", "half_weights", "aot_inductor", {"torch_compile": {"mode": "reduce-overhead"}}],
    ids=str,
)
def test_calls_on_two_streams_each_get_their_own_answer(entry, tmp_path):
    inputs = [100 * torch.randn(2048, 2048, device=GPU) for _ in range(6)]
    model = exported(arm_of(inference(deep_mlp(), inputs[0]), entry, device=GPU, folder=tmp_path), deep_mlp())
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    with torch.no_grad():
        expected = [model(x) for x in inputs]
        torch.cuda.synchronize()
        for number, x in enumerate(inputs):
            with torch.cuda.stream(streams[number % 2]):
                outputs.append(model(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(outputs, expected, rtol=1e-3, atol=1e-3)


def test_attention_with_a_mask_of_odd_length_can_be_rounded():
    torch.manual_seed(0)
    x, mask = torch.randn(2, 4, 9, 32, device=GPU), torch.ones(2, 1, 9, 9, device=GPU).tril().bool()
    attend = partial(nn.functional.scaled_dot_product_attention, x, x, x, mask)
    with around_operators(Rounder({"bits": 8, "low_weights": False, "grid": 0})):
        rounded = attend()
    assert 1e-4 < error_of(rounded, attend()) < 1e-2


def tuned(kind, *entries, inputs=None, **settings):
    workload = writing(writer(kind).to(GPU), inputs or prompts(4, device=GPU), **settings)
    return exported(arm_of(workload, *entries, device=GPU), writer(kind).to(GPU))


@pytest.mark.filterwarnings("error:This (text|call)")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_replayed_steps_give_the_plain_models_text(kind):
    model, plain = tuned(kind, "static_cache"), writer(kind).to(GPU)
    for seed, lengths in enumerate([(SHORTEST - 2, 7), (3, 5), (4,)]):
        for sampling in (False, True):
            inputs = prompts(*lengths, seed=seed, device=GPU)
            settings = {"max_new_tokens": 12, "do_sample": sampling}
            assert_same_text(*(written(each, inputs, **settings) for each in (model, plain)))


def test_a_step_under_autocast_reads_no_cast_that_was_freed():
    texts = texts_after_reusing_memory(tuned("llama", "autocast", "static_cache"), GPU)
    assert_same_text(*texts, tolerance=0)


def test_further_tokens_do_not_make_the_host_wait():
    model, inputs = tuned("llama", "static_cache"), prompts(5, 3, device=GPU)

    def waits(count):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model.generate(**inputs, max_new_tokens=count, eos_token_id=None)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in seen)

    _, short, long = map(waits, (3, 3, 9))
    assert short == long


def test_a_draft_is_checked_by_a_replay():
    inputs = prompts(16, device=GPU)

    def settings():
        return {"max_new_tokens": 14, "logits_processor": [quoting(inputs)], "eos_token_id": None}

    model = tuned("llama", "prompt_lookup", "static_cache", inputs=inputs, **settings())
    assert_same_text(*(written(each, inputs, **settings()) for each in (model, writer().to(GPU))))
