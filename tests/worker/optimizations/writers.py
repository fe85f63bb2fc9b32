"""Tiny models that write text, and what the tests of the entries for generation share."""

import tempfile
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from packaging.version import Version

from fusebench.worker.workloads.base import Workload

VOCABULARY, END = 24, 1
IS_RECENT = Version(transformers.__version__) >= Version("5.27")
needs_recent = pytest.mark.skipif(not IS_RECENT, reason="it needs transformers 5.27")
_DRAFTS = tempfile.TemporaryDirectory()


def writer(kind="llama", layers=3, width=32, seed=0, vocabulary=VOCABULARY):
    torch.manual_seed(seed)
    ids = {"vocab_size": vocabulary, "pad_token_id": 0, "eos_token_id": END, "bos_token_id": 2}
    if kind == "gpt2":
        config = transformers.GPT2Config(**ids, n_embd=width, n_layer=layers, n_head=2, n_positions=256)
        model = transformers.GPT2LMHeadModel(config)
    elif kind == "t5":
        sizes = {"d_model": width, "d_kv": 8, "d_ff": 32, "num_layers": layers, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(**ids, **sizes, decoder_start_token_id=0)
        )
    elif kind == "whisper":
        sizes = {"attention_heads": 2, "ffn_dim": 32, "layers": layers}
        config = transformers.WhisperConfig(
            **ids,
            **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
            d_model=width,
            num_mel_bins=4,
            max_source_positions=10,
            decoder_start_token_id=2,
            begin_suppress_tokens=None,
        )
        model = transformers.WhisperForConditionalGeneration(config)
    else:
        sizes = {"num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**ids, **sizes, hidden_size=width, intermediate_size=2 * width)
        )
    # With the usual small weights, the text would not depend on the earlier tokens.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(std=1.5 * width**-0.5)
    return model.eval()


def prompts(*lengths, seed=0, device="cpu"):
    """Returns the arguments of `generate` for rows of these lengths, padded on the left."""
    shape = len(lengths), max(lengths)
    ids = torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(shape[1]) >= shape[1] - torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def writing(model, inputs, **settings):
    def step():
        return model.generate(**inputs, **{"max_new_tokens": 6, "min_new_tokens": 6} | settings)

    return Workload(lambda: step, step, model)


def written(model, inputs, seed=0, **settings):
    torch.manual_seed(seed)
    return model.generate(**inputs, return_dict_in_generate=True, output_logits=True, **settings)


def assert_same_text(actual, expected, tolerance=2e-4):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    ours, theirs = (torch.stack(output.logits).cpu() for output in (actual, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * float(theirs.abs().max()))


def texts_after_reusing_memory(model, device):
    """Returns one text twice: as it is first written, and after the freed memory has been overwritten."""
    inputs = prompts(4, device=device)
    first = written(model, inputs, max_new_tokens=4, eos_token_id=None)
    spoilers = [torch.full([size], torch.nan, device=device) for size in (128, 512, 1024) * 64]
    again = written(model, inputs, max_new_tokens=4, eos_token_id=None)
    del spoilers
    return again, first


def quoting(prompt, fault_at=None):
    """Returns a logits processor that makes the text repeat the prompt, but for one token."""
    text = prompt["input_ids"][0].tolist()
    lengths = []

    def force(ids, scores):
        lengths.append(ids.shape[1])
        place = ids.shape[1] - lengths[0]
        token = 2 + text[place] % (VOCABULARY - 2) if place == fault_at else text[place]
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor([token], device=ids.device), 0)

    force.lengths = lengths
    return force


def quoter():
    """Returns the contract's language model. Its layers are large enough to be quantised."""
    with torch.random.fork_rng([]):
        model = writer(layers=1, width=128, vocabulary=128)
    model.generation_config.eos_token_id = None
    return model


def logits_of_zeros(model, length):
    """Makes the model continue a row of zeros with more, which is easy to guess, and averages its logits."""
    ids = torch.zeros(1, length, dtype=torch.long, device=model.device)
    output = model.generate(
        torch.cat([ids + 5, ids], 1),
        max_new_tokens=4,
        logits_processor=[lambda ids, scores: -torch.arange(128.0, device=ids.device)[None]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).mean(0)


@cache
def options_for(name):
    """Returns what an entry needs to apply to `quoter`."""
    if name != "draft_model":
        # The error of int4 in all layers would hide a stale weight.
        return {"prompt_lookup": {"tokens": 2}, "int4_weights": {"layers": ["writer.lm_head"]}}.get(name, {})
    draft = quoter()
    torch.nn.init.zeros_(draft.lm_head.weight)
    draft.save_pretrained(_DRAFTS.name)
    return {"tokens": 2, "draft": _DRAFTS.name}


class Stream:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


def without_inductor(patch):
    """The pieces of a decoding step run uncompiled. Returns the list of those that were to be compiled."""
    built, packages = [], {}
    export, package, load = (
        torch.export.export,
        torch._inductor.aoti_compile_and_package,
        torch._C._aoti.AOTIModelPackageLoader,
    )

    def is_piece(module):
        return type(module).__name__ == "Piece"

    def keep(program, package_path, **settings):
        if not is_piece(program):
            return package(program, package_path=package_path, **settings)
        built.append(program)
        packages[package_path] = SimpleNamespace(run=lambda tensors: program(*tensors))
        return package_path

    patch.setattr("torch.export.export", lambda m, *a, **k: m if is_piece(m) else export(m, *a, **k))
    patch.setattr("torch._inductor.aoti_compile_and_package", keep)
    patch.setattr(
        torch._C._aoti, "AOTIModelPackageLoader", lambda path, *a: packages.pop(path, None) or load(path, *a)
    )
    patch.setattr("fusebench.worker.optimizations.static_cache.compiling._LOADED", {})
    return built
