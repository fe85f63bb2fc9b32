from collections import Counter

import pytest
import torch

from fusebench.worker.optimizations.static_cache.buckets import SHORTEST
from tests.hollow import launched, off_the_fast_path
from tests.worker.optimizations import writers
from tests.worker.optimizations.on_card import DEVICE, card  # noqa: F401
from tests.worker.optimizations.whole_model import arm_of, error_of, exported
from tests.worker.optimizations.writers import (
    Stream,
    assert_same_text,
    prompts,
    quoting,
    texts_after_reusing_memory,
    writer,
    writing,
    written,
)

INT8 = {"int8_weights": {"weights_only": True}}
pytestmark = [writers.needs_recent, pytest.mark.filterwarnings("error:This (text|call)")]


def on_card(kind="llama", dtype=torch.float32, **sizes):
    return writer(kind, layers=1, **sizes).to(DEVICE, dtype)


def tuned(*entries, inputs=None, settings=None, **model):
    workload = writing(on_card(**model), inputs or prompts(4, device=DEVICE), **settings or {})
    return exported(arm_of(workload, *entries, device=DEVICE), on_card(**model))


def events(model, inputs, new_tokens, **settings):
    with launched() as names:
        model.generate(**inputs, max_new_tokens=new_tokens, **settings)
    return Counter(names)


def test_a_step_is_captured_once_and_the_host_reads_only_what_the_stopping_rule_needs():
    model, inputs = tuned("static_cache", dtype=torch.float16), prompts(5, 3, device=DEVICE)
    first, short, long = (events(model, inputs, count, eos_token_id=None) for count in (3, 3, 7))
    assert (first["capture"], short["capture"], long["capture"]) == (1, 0, 0)
    further = long - short
    assert further["replay"] == 4 and sum("IncreFlashAttention" in name for name in further.elements()) == 4
    assert not off_the_fast_path(further) and not further["synchronize"]
    ending = {"eos_token_id": 1, "suppress_tokens": [1]}
    further = events(model, inputs, 7, **ending) - events(model, inputs, 3, **ending)
    assert off_the_fast_path(further.elements()) == ["read"] * 4
    ours, theirs = (written(each, inputs, max_new_tokens=4) for each in (model, on_card(dtype=torch.float16)))
    assert_same_text(ours, theirs, tolerance=1e-2)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_replayed_steps_give_the_plain_models_text_and_stream(kind):
    model, plain = tuned("static_cache", kind=kind), on_card(kind)
    for seed, lengths in enumerate([(SHORTEST - 2, 7), (3, 5), (4,)]):
        streams, inputs = (Stream(), Stream()), prompts(*lengths, seed=seed, device=DEVICE)
        settings = {"max_new_tokens": 6, "min_new_tokens": 4 - seed, "eos_token_id": list(range(1, 16))}
        ours, theirs = (
            written(each, inputs, streamer=stream, **settings)
            for each, stream in zip((model, plain), streams, strict=True)
        )
        assert_same_text(ours, theirs)
        assert streams[0].events == streams[1].events
        assert ours.cache.get_seq_length() == theirs.cache.get_seq_length()


def test_a_step_under_autocast_casts_its_weights_within_the_graph():
    model = tuned({"autocast": "fp16"}, "static_cache")
    assert_same_text(*texts_after_reusing_memory(model, DEVICE), tolerance=0)
    inputs = prompts(4, device=DEVICE)
    further = events(model, inputs, 3, eos_token_id=None) - events(model, inputs, 2, eos_token_id=None)
    casts = sum(count for name, count in further.items() if "Cast" in name or "Copy" in name)
    assert further["replay"] == 1 and casts >= 2 * 8, further


def test_a_draft_is_checked_by_a_replay():
    inputs = prompts(16, device=DEVICE)

    def settings():
        return {"max_new_tokens": 14, "logits_processor": [quoting(inputs)], "eos_token_id": None}

    model = tuned("prompt_lookup", "static_cache", inputs=inputs, settings=settings())
    assert_same_text(written(model, inputs, **settings()), written(on_card(), inputs, **settings()))
    with launched() as names:
        written(model, inputs, **settings())
    assert 0 < names.count("replay") < 8


@pytest.mark.parametrize(
    ("entry", "most", "dtype"), [(INT8, 0.04, torch.float32), ("int4_weights", 0.35, torch.float16)]
)
def test_quantised_weights_are_read_by_the_vendors_kernel_within_the_graph(entry, most, dtype):
    sizes, inputs = (
        {"kind": "gpt2", "width": 128, "vocabulary": 128, "dtype": dtype},
        prompts(4, device=DEVICE),
    )
    model = tuned(entry, "static_cache", **sizes)
    ours, theirs = (
        torch.stack(written(each, inputs, max_new_tokens=3, logits_processor=[quoting(inputs)]).logits).cpu()
        for each in (model, on_card(**sizes))
    )
    assert 1e-3 < error_of(ours, theirs) < most
    further = events(model, inputs, 3, eos_token_id=None) - events(model, inputs, 2, eos_token_id=None)
    assert further["replay"] == 1 and sum("WeightQuant" in name for name in further.elements()) == 5
