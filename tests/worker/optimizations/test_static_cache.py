import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch._inductor
import transformers
from torch.nn.functional import linear

from fusebench.worker.backends import create_backend
from fusebench.worker.errors import NotApplied
from fusebench.worker.loaded_side import LoadedSide
from fusebench.worker.optimizations.int8_weights.kernel import scaled_product
from fusebench.worker.optimizations.plans import PlanStore
from fusebench.worker.optimizations.runtime.tracing import is_traced
from fusebench.worker.optimizations.static_cache import sums
from fusebench.worker.optimizations.static_cache.buckets import SHORTEST, SHORTEST_ENCODED
from fusebench.worker.optimizations.static_cache.products import AsLoops
from fusebench.worker.optimizations.static_cache.recording import Recorder, pieces_of
from tests.worker.optimizations import writers
from tests.worker.optimizations.whole_model import arm_of, calls, exported, inference
from tests.worker.optimizations.writers import Stream, assert_same_text, prompts, writer, writing, written

pytestmark = [writers.needs_recent, pytest.mark.filterwarnings("error:This (text|call)")]


@pytest.fixture
def built(monkeypatch):
    return writers.without_inductor(monkeypatch)


def tuned(kind="llama", inputs=None, *others):
    return exported(
        arm_of(writing(writer(kind), inputs or prompts(5)), "static_cache", *others), writer(kind)
    )


def steps_of(model):
    return sum(handle.counts["steps"] for handle in model._recipe.stack.handles)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_any_run_of_calls_gives_the_plain_models_tokens(built, kind):
    model, plain = tuned(kind, prompts(5, 3)), writer(kind)
    edge = SHORTEST_ENCODED if kind == "t5" else SHORTEST
    lengths, draw = [1, 2, 9, edge - 3, edge - 1, edge, edge + 1, 2 * edge - 2], random.Random(0)
    for seed, length in enumerate(2 * lengths):
        # With a quarter of all tokens ending a text, most end early.
        ends = draw.choice([[1], list(range(1, 7))])
        options = {"max_new_tokens": draw.randint(1, 8), "do_sample": seed % 3 == 0, "eos_token_id": ends}
        inputs = prompts(length, draw.randint(1, length), seed=seed)
        assert_same_text(written(model, inputs, seed, **options), written(plain, inputs, seed, **options))
    assert steps_of(model) > 10


def test_one_layers_code_serves_all_layers_and_all_lengths(built):
    model = writer(layers=6)
    arm = arm_of(writing(model, prompts(5)), "static_cache")
    assert calls(arm) == [5] and len(built) == 3
    with arm.active():
        model.generate(**prompts(3 * SHORTEST), max_new_tokens=3, min_new_tokens=3)
    assert len(built) == 3


@pytest.mark.parametrize("vectors", ["AVX2", "AVX512"])
@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("in_int8", [False, True])
def test_a_product_is_recorded_as_it_would_run_without_being_computed(monkeypatch, vectors, count, in_int8):
    monkeypatch.setattr(sums, "VECTORS", vectors)
    # Every byte stands in every place of a float, so some of the floats are NaN.
    values = torch.arange(257 * 12).remainder(257).sub(128).clamp(max=127).to(torch.int8).view(257, 12)
    rows, scales, weight = torch.randn(count, 12), torch.rand(257), values.float()

    def recorded(skips):
        recorder = Recorder([])
        with recorder, AsLoops({}, {id(weight)}, recorder.without_values if skips else nullcontext):
            output = scaled_product(rows, values, scales, None) if in_int8 else linear(rows, weight) * scales
        return output, *pieces_of(recorder, output, [])

    (output, real), (placeholder, piece) = recorded(False), recorded(True)
    assert piece.digest == real.digest and output.any() and not placeholder.any()
    torch.testing.assert_close(piece(*piece.example())[0], rows @ weight.T * scales, atol=1e-3, rtol=1e-5)


def test_whisper_transcribes_through_its_own_generate(built):
    inputs = {"input_features": torch.randn(2, 4, 20, generator=torch.Generator().manual_seed(0))}
    model, options = tuned("whisper", inputs), {"max_new_tokens": 9, "min_new_tokens": 9}
    assert_same_text(written(model, inputs, **options), written(writer("whisper"), inputs, **options))
    assert steps_of(model) == 8


def test_a_streamer_a_stopping_rule_and_the_returned_cache_are_as_before(built):
    def outcome(model):
        stream, lengths = Stream(), []

        def stop(ids, scores):
            lengths.append((ids.shape[1], len(scores)))
            return torch.tensor([ids.shape[1] == SHORTEST + 3])

        options = {"streamer": stream, "stopping_criteria": [stop], "output_scores": True}
        output = written(model, prompts(SHORTEST - 2), min_new_tokens=9, max_new_tokens=9, **options)
        # A later call must not write over the cache that was returned.
        written(model, prompts(SHORTEST + 1, seed=1), max_new_tokens=3)
        return stream.events, lengths, [(layer.keys, layer.values) for layer in output.cache.layers]

    ours, theirs = outcome(tuned()), outcome(writer())
    assert ours[:2] == theirs[:2] and len(ours[1]) == 5
    torch.testing.assert_close(ours[2], theirs[2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"num_beams": 2},
        lambda: {"output_hidden_states": True},
        lambda: {"use_cache": False},
        lambda: {"cache": transformers.DynamicCache()},
        lambda: {"prompt_lookup_num_tokens": 2},
        lambda: {"assistant_model": writer(layers=1)},
    ],
)
def test_what_the_lean_loop_lacks_goes_to_the_original(built, options):
    model, inputs = tuned(), prompts(6)
    assert_same_text(*(written(each, inputs, max_new_tokens=4, **options()) for each in (model, writer())))
    assert not steps_of(model)


def test_another_batch_size_runs_uncompiled_and_says_so(built):
    model, inputs, before = tuned(), prompts(6, 2, 4), len(built)
    with pytest.warns(UserWarning, match="compiled for batches of 1"):
        assert_same_text(*(written(each, inputs, max_new_tokens=4) for each in (model, writer())))
    assert len(built) == before


def test_a_hook_on_the_model_sees_every_call(built):
    model, seen = tuned(), []
    with model.register_forward_hook(lambda *_: seen.append(1)):
        model.generate(**prompts(4), min_new_tokens=5, max_new_tokens=5)
    assert len(seen) == 5


def test_two_threads_write_their_own_texts_at_once(built):
    model, turn = tuned(), threading.Barrier(2)

    def in_step(ids, scores):
        turn.wait(60)
        return scores

    def write(model, seed, *processors):
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "logits_processor": list(processors)}
        return written(model, prompts(5, seed=seed), **options)

    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(lambda seed: write(model, seed, in_step), range(2)))
    for seed, text in enumerate(texts):
        assert_same_text(text, write(writer(), seed))


def test_other_threads_cannot_tell_that_a_step_is_being_recorded(built):
    model, seen = writer(), set()

    class Asking(torch.nn.Module):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                seen.add((is_traced(), pool.submit(is_traced).result()))
            return x

    model.model.layers[1].mlp.act_fn = Asking()
    arm_of(writing(model, prompts(5)), "static_cache")
    assert seen == {(False, False), (True, False)}


def test_a_step_that_decides_in_python_is_refused_with_the_reason(built):
    class Deciding(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    model = writer()
    model.model.layers[1].mlp.act_fn = Deciding()
    with pytest.raises(NotApplied, match="reads a tensor's value in Python"):
        arm_of(writing(model, prompts(5)), "static_cache")
    with pytest.raises(NotApplied, match="own loop: it uses beam search"):
        arm_of(writing(writer(), prompts(5), num_beams=2), "static_cache")
    with pytest.raises(NotApplied, match="generate of no transformers model"):
        arm_of(inference(writer(), prompts(5)["input_ids"]), "static_cache")


@pytest.mark.slow
@pytest.mark.long
def test_a_recipe_holds_the_compiled_code_for_other_weights_and_lengths(tmp_path, monkeypatch):
    workload, options = writing(writer(layers=1), prompts(5)), [{"name": "static_cache"}]
    arm = LoadedSide(workload, create_backend("cpu"), options, PlanStore(tmp_path, {}))
    monkeypatch.delattr("torch._inductor.aoti_compile_and_package")
    model, inputs = exported(arm, writer(layers=1, seed=1)), prompts(SHORTEST - 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*static_cache")
        actual = written(model, inputs, min_new_tokens=6, max_new_tokens=6)
    assert_same_text(actual, written(writer(layers=1, seed=1), inputs, min_new_tokens=6, max_new_tokens=6))
    assert steps_of(model) == 5
