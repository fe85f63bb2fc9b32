"""A lean loop in place of the one in `generate`. transformers still prepares the call and reads the prompt.

Each entry adds its part to one `Loop`, which travels as the argument `custom_generate`. What the loop does
not support goes to the original one.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.handle import Call, Handle
from ..runtime.unsupported import Unsupported
from .decoders import Decoder, Growing, Prefilled
from .speculation import Drafting, speculate
from .text import Text

_PRIVATE = ("_prefill", "_sample", "_extract_generation_mode_kwargs", "_get_deprecated_gen_repo")
_PREPARING = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample")
# It only derives positions from a mask for the decoder, and a call with one goes to the original loop.
_HARMLESS = "WhisperForConditionalGeneration.prepare_inputs_for_generation"
_KNOWN = {
    "cache",
    "use_cache",
    "logits_to_keep",
    "tokenizer",
    "encoder_outputs",
    "attention_mask",
    "position_ids",
}

Decoders = Callable[[Prefilled, tuple[int, ...]], AbstractContextManager[Decoder]]
"""Lends a decoder for one text. It will be given these numbers of tokens at a time."""


def attach(handle: Handle, model: nn.Module, **parts: Any) -> None:
    """Send the model's `generate` through a `Loop` that has these parts."""
    require_support(model)
    handle.wrap(model, partial(partial, _generate, model, handle.counts, parts), "generate")
    handle.without_gradients.add((model, "generate"))
    # For a loop of the caller's, transformers would drop the streamer and skip the checks of the mode.
    for method in _PRIVATE[-2:]:
        handle.wrap(model, partial(partial, _as_if_without_loop), method)


def require_support(model: Any) -> None:
    from transformers import GenerationMixin

    kind = type(model)
    if not all(hasattr(kind, name) for name in _PRIVATE) or "cache" not in _parameters(kind.forward):
        raise Unsupported(
            f"it needs transformers 5.27 or a release like it, and a {kind.__name__} with a cache"
        )
    for name in _PREPARING:
        method = getattr(kind, name)
        if method is not getattr(GenerationMixin, name) and method.__qualname__ != _HARMLESS:
            raise Unsupported(f"{kind.__name__} has its own {name}, which a lean loop would skip")


@cache
def _parameters(function: Call) -> set[str]:
    return set(inspect.signature(function).parameters)


def _generate(
    model: nn.Module,
    counts: Counter[str],
    parts: dict[str, Any],
    generate: Call,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    loop = kwargs.get("custom_generate") or Loop(model)
    if isinstance(loop, Loop):
        kwargs["custom_generate"] = replace(loop, counts=(*loop.counts, counts), **parts)
    with torch.no_grad():
        return generate(*args, **kwargs)


def _as_if_without_loop(method: Call, /, *args: Any, **kwargs: Any) -> Any:
    return method(*(None if isinstance(value, Loop) else value for value in args), **kwargs)


@dataclass(frozen=True)
class Loop:
    model: Any
    decoders: Decoders | None = None
    drafting: Drafting | None = None
    counts: tuple[Counter[str], ...] = field(default=())
    """Each is told why a call went to the original loop."""

    def __call__(self, model: Any, input_ids: Tensor, inputs_tensor: Tensor, **arguments: Any) -> Any:
        from transformers.generation.utils import GENERATION_MODES_MAPPING

        config = arguments["generation_config"]
        mode = config.get_generation_mode(arguments.get("assistant_model"))
        method = GENERATION_MODES_MAPPING[mode]
        obstacle = f"it uses {mode.value.replace('_', ' ')}" if method != "_sample" else None
        if not (obstacle := obstacle or self._obstacle(model, input_ids, **arguments)):
            return self._write(input_ids, inputs_tensor, **arguments)
        for counts in self.counts:
            counts[f"original loop: {obstacle}"] += 1
        original = getattr(type(model), method)
        if "inputs_tensor" in _parameters(original):
            arguments["inputs_tensor"] = inputs_tensor
        return original(model, input_ids, **arguments)

    def _obstacle(
        self,
        model: Any,
        ids: Tensor,
        /,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> str | None:
        config = generation_config
        unknown = [name for name, value in inputs.items() if name not in _KNOWN and value is not None]
        if unknown:
            return f"it passes {unknown[0]} to the model"
        if getattr(inputs.get("position_ids"), "ndim", 2) != 2:
            return "its positions have several axes"
        if config.output_attentions or config.output_hidden_states:
            return "it asks for attentions or hidden states"
        if not (inputs.get("use_cache") and _is_new_and_plain(inputs.get("cache"))):
            return "it has no cache, or the caller's, or one with a sliding window or of a special kind"
        if synced_gpus or model is not self.model or ids.device != model.device:
            return "the model or its input lies on several devices"
        if vars(model).keys() & set(_PREPARING) or config.is_assistant or config.prefill_chunk_size:
            return "it has changed how the model's calls are prepared"
        if (stopping_criteria.max_length or 0) < ids.shape[1] + 2:
            return "it asks for one token, or sets no limit"
        if not self.decoders and len(ids) > 1:
            return "drafts need a batch of one"
        return None

    def _write(
        self,
        ids: Tensor,
        source: Tensor,
        /,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        text = Text(ids, logits_processor, stopping_criteria, generation_config, streamer)
        text.add(self.model._prefill(ids, generation_config, inputs).logits[:, -1])
        cache = inputs["cache"]
        if not text.has_ended():
            prefilled = _prefilled(self.model, ids.shape[1], inputs)
            drafting = self.drafting if len(ids) == 1 else None
            widths = (1, 1 + drafting.tokens) if drafting else (1,)
            lent = self.decoders(prefilled, widths) if self.decoders else nullcontext(Growing(prefilled))
            with lent as decoder:
                if drafting:
                    speculate(text, decoder, drafting, source, generation_config._eos_token_tensor)
                else:
                    _decode(text, decoder)
                if generation_config.return_dict_in_generate:
                    cache = decoder.cache_of(text.length - 1)
        if streamer is not None:
            streamer.end()
        return _output(self.model, text, cache) if generation_config.return_dict_in_generate else text.ids


def _is_new_and_plain(cache: Any) -> bool:
    from transformers.cache_utils import DynamicCache, DynamicLayer

    own = getattr(cache, "self_attention_cache", cache)
    return (
        type(own) is DynamicCache
        and not (own.offloading or getattr(cache, "_is_user_defined", False))
        and all(type(layer) is DynamicLayer for layer in own.layers)
    )


def _prefilled(model: Any, length: int, inputs: dict[str, Any]) -> Prefilled:
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if model.config.is_encoder_decoder:
        return Prefilled(model, inputs["cache"], encoded=inputs["encoder_outputs"][0], encoder_mask=mask)
    padding = None if mask is None else mask == 0
    return Prefilled(
        model, inputs["cache"], padding, None if positions is None else positions[:, -1:] + 1 - length
    )


def _decode(text: Text, decoder: Decoder) -> None:
    """A device starts on the next token before the host learns whether the text has ended."""
    pending: list[Tensor] = []

    def step() -> None:
        pending.append(decoder.run(text.ids[:, -1:], text.length - 1)[:, 0])

    while True:
        if not pending:
            step()
        text.add(pending.pop())
        if text.has_ended(meanwhile=None if text.ids.is_cpu else step):
            return


def _output(model: Any, text: Text, cache: Any) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

    kind = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return kind(sequences=text.ids, scores=text.scores, logits=text.logits, cache=cache)
