"""A user's command, as it was typed after `--`."""

import os
from pathlib import Path


def words_or_line(command: list[str]) -> str | list[str]:
    """Return one quoted line as text, so that it is split as in a config file."""
    is_line = len(command) == 1 and " " in command[0] and not os.path.exists(command[0])  # noqa: PTH110 (never raises)
    return command[0] if is_line else command


def name_of(command: list[str]) -> str:
    words = command[0].split() if len(command) == 1 else command
    if words[1:2] == ["-m"] and words[2:]:
        return words[2][:100] or "command"
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[0] if words else "")
    return Path(script).stem[:100] or "command"
