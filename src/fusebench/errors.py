"""The errors that reach a user as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class FusebenchError(Exception):
    """The job could not finish."""

    exit_code = 1


class InputError(FusebenchError):
    """Bad input or config. The message names the file, the place and the fix."""

    exit_code = 2


def suggest(typed: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling, or all of them when none is near."""
    choices = {_bare(choice): choice for choice in valid}
    bare = _bare(typed)
    near = difflib.get_close_matches(bare, choices, n=1, cutoff=0.7)
    near = near or [choice for choice in choices if len(bare) > 2 and choice.startswith(bare)]
    if near:
        return f"Did you mean '{choices[near[0]]}'?"
    return f"Valid here: {', '.join(choices.values())}." if choices else "Nothing is valid here."


def _bare(word: str) -> str:
    return word.lower().replace("_", "").replace("-", "")
