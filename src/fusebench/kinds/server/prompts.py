"""The user's prompts, as an endless sequence in which none comes twice."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...worker.errors import BadInput
from ...worker.text import encoding_of

Prompt = str | list[dict[str, Any]]
"""A text, or the messages of a chat."""

MAX_FILE_BYTES = 64 << 20
# Prompts that begin alike for this many characters still share their prefix once they are numbered.
_SHARED_PREFIX = 48


def read_prompts(given: str | Sequence[Any], chat: bool) -> list[Prompt]:
    """Take a list, or read a file: a JSON list, JSON Lines, or else one prompt a line."""
    if isinstance(given, str):
        items = _items_of(Path(given))
    else:
        items = [(f"prompt {number}", item) for number, item in enumerate(given, 1)]
    if not items:
        raise BadInput("there is no prompt in it.")
    return [_prompt(item, place, chat) for place, item in items]


def _items_of(path: Path) -> list[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise BadInput(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB, the limit for prompts.")
        text = data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not text in a known encoding. Save it as UTF-8.") from None
    if path.suffix.lower() == ".json":
        if not isinstance(items := _json(text, str(path)), list):
            raise BadInput(f"{path} must hold a list of prompts.")
        return [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
    lines = [(f"{path}, line {at}", line) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    return [(place, _json(line, place)) for place, line in lines] if is_json else lines


def _json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{place}: not valid JSON ({error}).") from None


def _prompt(item: Any, place: str, chat: bool) -> Prompt:
    found = item.get("prompt", item.get("messages")) if isinstance(item, dict) else item
    if isinstance(found, str) and found.strip():
        return [{"role": "user", "content": found}] if chat else found
    if not (isinstance(found, list) and found and all(map(_is_message, found))):
        raise BadInput(f"{place}: give a text, or 'prompt', or 'messages' whose contents are text.")
    if not chat:
        raise BadInput(f"{place} is a list of messages. Set api: chat.")
    return found


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)


def prompt_at(prompts: Sequence[Prompt], position: int, salt: str) -> Prompt:
    """Return a prompt of the sequence. A number in front keeps a repeated one out of the prefix cache.

    Without `salt`, the first pass through the list has the prompts as they are.
    """
    repetition, at = divmod(position, len(prompts))
    prompt = prompts[at]
    if not (repetition or salt):
        return prompt
    text = prompt if isinstance(prompt, str) else prompt[0]["content"]
    number = zlib.crc32(ascii((salt, text[:_SHARED_PREFIX])).encode()) + 618_033 * repetition
    text = f"{number % 1_000_000:06d}. {text}"
    return text if isinstance(prompt, str) else [{**prompt[0], "content": text}, *prompt[1:]]


def shown(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])
