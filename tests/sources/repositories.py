"""Git repositories and weights that tests make for themselves."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

PINNED = "08c656c373ab58991452aa1e3fc912428f32ae9f"
SANA_REPO = os.environ.get("FUSEBENCH_SANA_REPO")
needs_sana = pytest.mark.skipif(not SANA_REPO, reason="FUSEBENCH_SANA_REPO names no copy of NVlabs/Sana")


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode().strip()


def commit(folder, files):
    """Write `files` (name: text or bytes), commit everything and return the hash."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet", "--initial-branch=main")
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "change")
    return git(folder, "rev-parse", "HEAD")


def mini_sana(folder):
    shutil.copytree(Path(__file__).with_name("mini_sana"), folder)
    commit(folder, {})
    return folder


def sana_ref():
    """The pinned commit in a clone; an export of that commit has only its own."""
    known = subprocess.run(["git", "cat-file", "-e", PINNED], cwd=SANA_REPO, capture_output=True)
    return PINNED if known.returncode == 0 else "HEAD"


def tiny_gemma(folder, words):
    """A text encoder of width 32 that knows `words`. Like the real one, it pads on the left by default."""
    import tokenizers
    import torch
    import transformers

    vocabulary = ["<pad>", "<bos>", "<unk>", *sorted(set(words))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "unk_token": "<unk>", "padding_side": "left"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = transformers.Gemma2Config(vocab_size=len(vocabulary), **sizes, **heads)
    transformers.Gemma2ForCausalLM(config).save_pretrained(folder)
    return folder
