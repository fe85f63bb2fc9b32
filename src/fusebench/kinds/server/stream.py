"""What an OpenAI stream said and when, read from its bytes once the load is over."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Arrivals = Sequence[tuple[float, bytes]]
"""The pieces of a response's body, each with the time at which it came."""
TokenChoice = tuple[str, dict[str, float]]
"""A token, and the log-probabilities of the likeliest tokens in its place."""

_MOST_ERROR_CHARACTERS = 300


@dataclass
class Record:
    """One request. Its times are from the start of its turn."""

    prompt: int
    """Its place in the sequence of prompts."""
    due_s: float
    sent_s: float = 0.0
    end_s: float = 0.0
    chunks_s: list[float] = field(default_factory=list)
    """Of each chunk that held tokens."""
    status: int | None = None
    error: str | None = None
    text: str = ""
    tokens: int = 0
    has_usage: bool = False
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    logprobs: list[TokenChoice] = field(default_factory=list)

    @property
    def ttft_s(self) -> float:
        return self.chunks_s[0] - self.due_s

    @property
    def tpot_s(self) -> float | None:
        return (self.chunks_s[-1] - self.chunks_s[0]) / (self.tokens - 1) if self.tokens > 1 else None

    @property
    def e2e_s(self) -> float:
        return self.chunks_s[-1] - self.due_s


def read_stream(record: Record, arrivals: Arrivals, new_tokens: int) -> None:
    """Fill in the record. Anything but a whole stream with a token in it is an error."""
    if record.status != 200:
        record.error = record.error or f"HTTP {record.status}: {_start_of(arrivals)}"
        return
    try:
        is_done = _read_events(record, arrivals)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        record.error = record.error or f"the stream is not in OpenAI's form ({type(error).__name__}: {error})"
        return
    if not record.has_usage:
        # A chunk may hold several tokens, so counting chunks is the last resort.
        record.tokens = new_tokens if record.finish_reason == "length" else len(record.chunks_s)
    if record.error:
        return
    if record.finish_reason in ("abort", "error", "content_filter"):
        record.error = f"the answer ended with '{record.finish_reason}'"
    elif not (record.chunks_s and record.tokens):
        record.error = f"the stream had no token: {_start_of(arrivals)}"
    elif not (is_done or record.finish_reason):
        record.error = "the stream was cut off"


def _start_of(arrivals: Arrivals) -> str:
    words = b"".join(data for _, data in arrivals).decode(errors="replace").split()
    # A word that is cut may be the start of a secret, which would not be recognised.
    text = " ".join(words)
    return text if len(text) <= _MOST_ERROR_CHARACTERS else text[:_MOST_ERROR_CHARACTERS].rpartition(" ")[0]


def _events(arrivals: Arrivals) -> Iterator[tuple[float, bytes]]:
    """Yield each line of data, at the time when it was whole."""
    rest = b""
    for at_s, data in [*arrivals, *((at_s, b"\n") for at_s, _ in arrivals[-1:])]:
        *lines, rest = (rest + data).split(b"\n")
        yield from ((at_s, line[5:].strip()) for line in lines if line.startswith(b"data:"))


def _read_events(record: Record, arrivals: Arrivals) -> bool:
    """Return whether the stream came to its closing mark."""
    for at_s, data in _events(arrivals):
        if data == b"[DONE]":
            return True
        event = json.loads(data.decode(errors="replace") or "{}")
        if event.get("error") or event.get("object") == "error":
            record.error = f"the stream reported an error: {_start_of([(at_s, data)])}"
            break
        for choice in (event.get("choices") or [])[:1]:
            text, choices = _text_of(choice), _token_choices(choice.get("logprobs") or {})
            # A chunk with only a role, a finish reason or the usage comes before or after the tokens.
            if text or choices or choice.get("token_ids"):
                record.chunks_s.append(at_s)
            record.text += text
            record.logprobs += choices
            record.finish_reason = choice.get("finish_reason") or record.finish_reason
        if (usage := event.get("usage") or {}).get("completion_tokens") is not None:
            record.tokens, record.has_usage = int(usage["completion_tokens"]), True
            record.prompt_tokens = usage.get("prompt_tokens")
            record.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return False


def _text_of(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    calls = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    parts = [
        choice.get("text"),
        delta.get("reasoning") or delta.get("reasoning_content"),
        delta.get("content"),
        *(function.get(key) for function in calls for key in ("name", "arguments")),
    ]
    return "".join(filter(None, parts))


def _token_choices(logprobs: dict[str, Any]) -> list[TokenChoice]:
    """Read the chat API's form, which llama.cpp uses for completions too, or the completions API's."""
    if "content" in logprobs:
        rows = [(row["token"], row.get("top_logprobs") or ()) for row in logprobs["content"] or ()]
        tops = [(token, [(one["token"], one["logprob"]) for one in top]) for token, top in rows]
    else:
        rows = list(zip(logprobs.get("tokens") or (), logprobs.get("top_logprobs") or (), strict=False))
        tops = [(token, list((top or {}).items())) for token, top in rows]
    # Parts of characters all print alike, and the likeliest comes first.
    return [(token, {name: float(log) for name, log in top[::-1] if log is not None}) for token, top in tops]
