"""A language model that writes text. One step is one whole generation, through transformers' own loop.

Greedy text forks at the first near-tie. So every side is fed the tokens that the baseline chose, and does the
same work; what it would have chosen shows in its logits.
"""

import hashlib
import json
import math
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...worker.errors import BadInput, WorkloadError
from ...worker.phases import Stopwatch
from ...worker.workloads.base import Inputs, Request, Workload
from ...worker.workloads.pretrained import Pretrained
from ...worker.workloads.rows import OTHER_TEXT, Rows

TEXTS = "texts.json"
_MOST_LOGITS = 1 << 24
_MOST_FURTHER_BATCHES = 3


class _Batch(NamedTuple):
    prompts: list[list[int]]
    """Those that differ."""
    repeats: int
    ids: torch.Tensor
    mask: torch.Tensor
    fed: torch.Tensor
    """The baseline's tokens."""


def build(request: Request) -> Workload:
    source, params = Pretrained(request), request.params
    if not (hasattr(source.kind, "can_generate") and source.kind.can_generate()):
        raise BadInput(f"workload.model: a {source.kind.__name__} does not generate text. Use kind hub.")
    tokenizer = source.tokenizer()
    rows = Rows.of(request, params["batch"] or len(params["prompts"]))
    timed, *further = _prompts(source, tokenizer, params, rows.distinct)
    writer = _Writer(source.load(), tokenizer, request)
    repeats = rows.batch // rows.distinct
    batches = [writer.batch(prompts, repeats) for prompts in (timed, *further[:-1])] + [
        writer.batch(further[-1], 1)
    ]
    inputs = Inputs(batches, other_shapes=1)
    note = (
        f"A step is one generation by {type(writer.model).__name__}: {params['new_tokens']} new tokens after "
        f"{max(map(len, timed))} of prompt, in a batch of {rows.batch}."
    )
    return Workload(
        # A new one each time, since it keeps no state and so can start again.
        new_stepper=lambda: partial(writer.step, batches[0]),
        probe=lambda: writer.probe(inputs.now),
        module=writer.model,
        brief=lambda: writer.probe(inputs.now._replace(fed=inputs.now.fed[:, :3])),
        final=partial(writer.texts, batches[0]),
        save_media=_save_texts,
        metrics=writer.metrics,
        items={"tokens": rows.batch * params["new_tokens"]},
        inputs=inputs,
        notes=[note, *source.notes],
    )


def _prompts(source: Pretrained, tokenizer: Any, params: dict[str, Any], rows: int) -> list[list[list[int]]]:
    """Returns the batch that is timed, some others, and a last one of another shape with a padded row."""
    own = [_encoded(tokenizer, text, params) for text in params["prompts"]]
    limit, new = source.most_tokens(tokenizer), params["new_tokens"]
    room = limit if source.config.is_encoder_decoder else limit - new
    for number, ids in enumerate(own, 1):
        if not ids:
            raise BadInput(f"workload.params.prompts: prompt {number} gives no tokens.")
        if len(ids) > room or new >= limit:
            raise BadInput(
                f"workload.params: prompt {number} has {len(ids):,} tokens and new_tokens is {new:,}, "
                f"but the model's length is {limit:,} tokens. Shorten one of them."
            )
    starts = range(0, len(own), rows)[: 1 + _MOST_FURTHER_BATCHES]
    batches = [[own[(start + row) % len(own)] for row in range(rows)] for start in starts]
    other = tokenizer(OTHER_TEXT)["input_ids"]
    alike = [_cut(other[row % len(other) :] + other, len(ids)) for row, ids in enumerate(batches[0])]
    longer = int(min(room, len(other)))
    return [*batches, alike, [other[:longer], _cut(own[0], max(1, longer // 2))]]


def _encoded(tokenizer: Any, text: str, params: dict[str, Any]) -> list[int]:
    if params["chat"]:
        if not tokenizer.chat_template:
            raise BadInput("workload.params.chat: this model's tokenizer has no chat template.")
        turn = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    ids: list[int] = tokenizer(text, add_special_tokens=not params["chat"], verbose=False)["input_ids"]
    return _cut(ids, params["prompt_tokens"]) if ids and params["prompt_tokens"] else ids


def _cut(ids: list[int], length: int) -> list[int]:
    return (ids * math.ceil(length / len(ids)))[:length]


class _Writer:
    def __init__(self, model: Any, tokenizer: Any, request: Request) -> None:
        self.model, self._tokenizer, self._request = model, tokenizer, request
        self._new_tokens: int = request.params["new_tokens"]
        self._watch = Stopwatch(request.device)
        self._pad = next(
            token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None
        )
        # An optimisation may turn the cache off in either place.
        self._settings = (model.config, model.generation_config)
        for settings in self._settings:
            settings.use_cache = request.params["use_cache"]

    def batch(self, prompts: list[list[int]], repeats: int) -> _Batch:
        longest, right = max(map(len, prompts)), self.model.config.is_encoder_decoder

        def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
            gaps = ([filler] * (longest - len(row)) for row in rows)
            whole = [row + gap if right else gap + row for row, gap in zip(rows, gaps, strict=True)]
            return torch.tensor(whole * repeats, device=self._request.device)

        ids, mask = padded(prompts, self._pad), padded([[1] * len(row) for row in prompts], 0)
        batch = _Batch(prompts, repeats, ids, mask, ids[:, :0])
        return batch._replace(fed=torch.tensor(self._baselines_tokens(batch) * repeats, device=ids.device))

    def _baselines_tokens(self, batch: _Batch) -> list[list[int]]:
        """Returns the tokens that the baseline chose. Its process is a run's first, and stores them."""
        key = hashlib.sha256(json.dumps([batch.prompts, self._new_tokens]).encode()).hexdigest()[:24]
        file = self._request.scratch / f"tokens-{key}.json"
        if not file.exists():
            draft = file.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(self._own_tokens(batch)))
            with suppress(FileExistsError):
                os.link(draft, file)
        tokens: list[list[int]] = json.loads(file.read_bytes())
        return tokens

    def _own_tokens(self, batch: _Batch) -> list[list[int]]:
        written = self._generate(batch, self._new_tokens, [], min_new_tokens=self._new_tokens)
        tokens: list[list[int]] = written[: len(batch.prompts), -self._new_tokens :].tolist()
        return tokens

    @torch.no_grad()
    def _generate(self, batch: _Batch, count: int, processors: list[Any], **options: Any) -> torch.Tensor:
        from transformers import LogitsProcessorList

        written: torch.Tensor = self.model.generate(
            input_ids=batch.ids,
            attention_mask=batch.mask,
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            pad_token_id=self._pad,
            use_cache=all(settings.use_cache for settings in self._settings),
            # On a GPU, transformers would compile the decoding by itself if the cache is static.
            disable_compile=True,
            return_dict_in_generate=False,
            logits_processor=LogitsProcessorList(processors),
            **options,
        )
        return written

    def _fed(self, batch: _Batch, every: int) -> tuple[list[torch.Tensor], list[int]]:
        """Generates once on the baseline's tokens, and returns the logits of some places, with the last."""
        logits: list[torch.Tensor] = []
        count = batch.fed.shape[1]
        places, done = list(range(count))[::-every][::-1], 0

        def feed(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal done
            if not done:
                self._watch.switch("decode")
            if len(logits) < len(places) and done == places[len(logits)]:
                logits.append(scores[: len(batch.prompts)].clone())
            done += 1
            return torch.full_like(scores, -math.inf).scatter_(1, batch.fed[:, done - 1 : done], 0.0)

        with self._watch.step("prefill"):
            self._generate(batch, count, [feed])
        if done != count:
            raise WorkloadError(f"the model generated {done} tokens, and not {count}")
        return logits, places

    def step(self, batch: _Batch) -> object:
        logits, _ = self._fed(batch, every=self._new_tokens)
        return {"logits": logits[0]}

    def probe(self, batch: _Batch) -> object:
        size = len(batch.prompts) * self._new_tokens * self.model.config.get_text_config().vocab_size
        logits, places = self._fed(batch, every=math.ceil(size / _MOST_LOGITS))
        fed = batch.fed[: len(batch.prompts), places]
        return {"logits": torch.stack(logits, 1), "fed": fed, "places": torch.tensor(places)}

    def texts(self, batch: _Batch) -> object:
        """Returns what this side writes by itself."""
        decode = partial(self._tokenizer.batch_decode, skip_special_tokens=True)
        return {"prompts": decode(batch.prompts), "texts": decode(self._own_tokens(batch))}

    def metrics(self) -> dict[str, float]:
        spent_s = self._watch.spent_s()
        return {"ttft_s": spent_s["prefill"], "tpot_s": spent_s["decode"] / (self._new_tokens - 1)}


def _save_texts(output: object, folder: Path) -> list[str]:
    (folder / TEXTS).write_text(json.dumps(output))
    return [TEXTS]
