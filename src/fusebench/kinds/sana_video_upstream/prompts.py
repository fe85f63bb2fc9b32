"""Prompts as upstream's inference script words and encodes them."""

import ast
import fcntl
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...worker.errors import WorkloadError
from .imports import Upstream, require
from .model import locate, mixed_precision, release_memory, seeded

_SCRIPT = "inference_video_scripts/inference_sana_video.py"


@dataclass(frozen=True)
class Prompts:
    instruction: str
    """Goes before each text, and is cut from the embedding again."""
    texts: list[str]
    negative: str
    tokens: int


@dataclass(frozen=True)
class Embeddings:
    """The negative prompt comes first, then one row a sample."""

    values: torch.Tensor
    masks: torch.Tensor


def word_prompts(upstream: Upstream, config: Any, params: dict[str, Any]) -> Prompts:
    lines = params["prompts"] or locate(upstream, params["prompts_file"]).read_text("utf-8-sig").split("\n")
    lines = [line for line in lines if line.strip()][: params["samples"]]
    if not lines:
        raise WorkloadError(f"{params['prompts_file']} holds no prompt.")
    if any("<split>" in line for line in lines):
        raise WorkloadError("A prompt has <split>, which is for long videos. Those are not supported.")
    score = params["motion_score"]
    motion = f" motion score: {score}." if score > 0 else " low motion"
    # This drops options such as `--ar 9:16`. Upstream has one size for video, so they change nothing.
    texts = [upstream.model_tools.prepare_prompt_ar(line, {"1": (1, 1)}, show=False)[0] for line in lines]
    negative = params["negative_prompt"]
    return Prompts(
        instruction="\n".join(config.text_encoder.chi_prompt or ()),
        texts=[text.strip() + motion for text in texts],
        negative=_default_negative(upstream) if negative is None else _spelled_out(negative),
        tokens=config.text_encoder.model_max_length,
    )


def _default_negative(upstream: Upstream) -> str:
    """Read and not imported: the script needs every package of the training setup."""
    script = upstream.root / _SCRIPT
    for node in ast.walk(ast.parse(script.read_bytes() if script.is_file() else "")):
        match node:
            case ast.AnnAssign(target=ast.Name(id="negative_prompt"), value=ast.Constant(value=str(text))):
                return text
    raise WorkloadError(f"{_SCRIPT} has no default negative prompt at this commit. Set negative_prompt.")


def _spelled_out(negative: str) -> str:
    """Spells out a prompt setting.

    Upstream takes the word None for no prompt, and a mapping for its pairs in a row.
    """
    if negative.startswith("{") and negative.endswith("}"):
        try:
            return " ".join(f"{key}: {value}" for key, value in ast.literal_eval(negative).items())
        except (AttributeError, SyntaxError, ValueError):
            raise WorkloadError(
                "negative_prompt is in braces, but is not a mapping of quoted texts."
            ) from None
    return "" if negative == "None" else negative


def seeded_embeddings(prompts: Prompts, width: int, seed: int) -> Embeddings:
    """Draw embeddings with masks of different lengths, so that a variant which ignores them is caught."""
    texts = [prompts.negative, *prompts.texts]
    values = torch.stack([seeded(seed, text, (prompts.tokens, width)) for text in texts])
    lengths = torch.tensor([prompts.tokens // 2] + [3 * prompts.tokens // 4] * len(prompts.texts))
    return Embeddings(values, (torch.arange(prompts.tokens) < lengths[:, None]).long())


def encoded_once(
    prompts: Prompts, encoder: str, device: str, dtype: torch.dtype, scratch: Path
) -> Embeddings:
    """Returns the prompts' embeddings. A run's first worker encodes them, and the others read its result."""
    key = hashlib.sha256(json.dumps([asdict(prompts), encoder, str(dtype)]).encode()).hexdigest()[:16]
    path = scratch / f"prompts-{key}.npz"
    scratch.mkdir(parents=True, exist_ok=True)
    with (scratch / "prompts.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            encoded = _encode(prompts, encoder, device, dtype)
            release_memory(device)
            partial = path.with_suffix(".partial.npz")
            np.savez(partial, values=encoded.values.numpy(), masks=encoded.masks.numpy())
            partial.replace(path)
    with np.load(path) as stored:
        return Embeddings(torch.from_numpy(stored["values"]), torch.from_numpy(stored["masks"]))


@torch.no_grad()
def _encode(prompts: Prompts, folder: str, device: str, dtype: torch.dtype) -> Embeddings:
    tokenizer, encoder = _load_encoder(folder)
    encoder.to(device)

    def encode(text: str, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer(
            [text], max_length=length, padding="max_length", truncation=True, return_tensors="pt"
        )
        values = encoder(batch.input_ids.to(device), batch.attention_mask.to(device))[0]
        # The first token, then the end: the prompt without the instruction before it.
        kept = [0, *range(length - prompts.tokens + 1, length)]
        return values[0].float().cpu()[kept], batch.attention_mask[0][kept]

    # The instruction's own count includes the first token, and a last one that merges with the prompt.
    skipped = len(tokenizer.encode(prompts.instruction)) - 2 if prompts.instruction else 0
    # Upstream encodes the negative prompt before it turns autocast on.
    rows = [encode(prompts.negative, prompts.tokens)]
    with mixed_precision(device, dtype):
        rows += [encode(prompts.instruction + text, prompts.tokens + skipped) for text in prompts.texts]
    values, masks = zip(*rows, strict=True)
    return Embeddings(torch.stack(values), torch.stack(masks))


def _load_encoder(folder: str) -> tuple[Any, Any]:
    transformers = require("transformers")
    release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    precision = {"dtype" if release >= (4, 56) else "torch_dtype": torch.bfloat16}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True)
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, local_files_only=True, output_loading_info=True, **precision
        )
    except (OSError, ValueError) as error:
        raise WorkloadError(f"{folder} cannot be loaded as a text encoder: {error}") from None
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("lm_head")):
        raise WorkloadError(
            f"{folder} lacks {len(missing)} of the text encoder's tensors, such as {missing[0]}."
        )
    # Without its files, transformers makes a tokenizer of special tokens alone, and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise WorkloadError(f"{folder} has no tokenizer files.")
    tokenizer.padding_side = "right"
    return tokenizer, model.get_decoder()
