"""Credentials come from the environment, and stay out of stored configs, logs and reports.

A secret is known by its exact value. Most are distinctive, and are hidden wherever they occur. One that is a
plain word, a number or very short also occurs by chance, so it is hidden only where it stands as a word in
free text: never inside a number, a path or a name, and never in a text that the config spells out.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from fusebench.errors import InputError
from fusebench.files import plain

MASK = "***"

_REFERENCE = re.compile(r"\$(\$?)\{((?:block:)?[A-Za-z_][\w-]*)\}")
_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:token|secret|(?:pg)?password|passwd|passphrase|credentials?|auth|auth[_-]string"
    r"|(?:db|(?:my)?sql|redis|smtp|ssh|proxy|user|admin)[_-]?(?:pass|pwd)"
    r"|(?:api|access|secret|private|encryption)[_-]?key|webhook(?:[_-]url)?)$",
    re.IGNORECASE,
)
# A model's tokens, counts of them, and switches such as --no-auth.
_ORDINARY_NAME = re.compile(
    r"(?:^|[_-])(?:bos|eos|pad|unk|sep|cls|mask|stop|start|end|image|video|per|next|first|last|class|special"
    r"|placeholder|trigger|concept|instance|initializer|max|min|num|new|n|input|output)[_-]token$|^--no[_-]"
)
# A switch, the next flag, a model's token, or a reference in our syntax or in Prefect's.
_NO_CREDENTIAL = re.compile(r"[01]?|true|false|yes|no|on|off|none|null|\*+|--.*|<.*>|\[.*\]|\{\{.*\}\}", re.I)
_WORD_OR_NUMBER = re.compile(r"[A-Za-z][a-z_]{0,13}|[A-Z]{1,8}|[\d.,-]+")
# Such as 8, 0,1,2, 1e-3, 512m, bf16, O2 or npu:0.
_SETTING = re.compile(
    r"-?\d{1,15}(?:[-.,:ex ]-?\d{1,15})*[A-Za-z]{0,3}|(?=.{1,7}$)([a-z]+|[A-Z]+)[-:_]?[\d.]+"
)
_MIN_DISTINCTIVE_LENGTH = 6

_USER_INFO = re.compile(r"(?<=://)([^\s/:@\"']{0,256})(?::([^\s/\"']{1,1024}))?@")
_QUERY = re.compile(r"([?&](?:[a-z_]{0,20}(?:token|password|secret)|key|sign|signature)=)[^\s&\"']+", re.I)
_TOKEN = re.compile(
    r"\b(?:(?:hf_(?:oauth_|org_)?|gh[pousr]_)[A-Za-z0-9]{30,}|(?:github_pat_|glpat-)[\w-]{20,})"
)
_KEY = re.compile(r"[\w+=.-]{16,}")
_MIN_PART = 12
# An escaped line end, a colour code or Chinese text may stand directly beside a word.
_WORD_START = r"(?a:(?<![\w/])(?<!\w[.-])(?<!\d[,:])|(?<=\\[nrt])|(?<=\[\dm)|(?<=[\[;]\d\dm))"
_WORD_END = r"(?a:(?![\w/%]|[.-]\w|[,:]\d))"

_known: set[str] = set()
_referred: set[str] = set()
"""The values of references whose names do not look secret."""
_typed: set[str] = set()
"""The texts of stored configs. What a config spells out, such as bfloat16, is no secret."""


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _ORDINARY_NAME.search(name.lower())


def remember(value: str) -> None:
    """Have `mask` hide this value for the rest of the process."""
    _known.add(value)


def resolve(text: str, place: str, load_block: Callable[[str], str] | None = None) -> str:
    """Replace each `${NAME}` from the environment. `$${NAME}` stands for the text `${NAME}`.

    Each value is masked from then on, whatever its name, unless it is an ordinary setting.
    With `load_block`, `${block:name}` is the value of that Prefect Secret block.
    """

    def value_of(found: re.Match[str]) -> str:
        escaped, name = found.groups()
        if escaped:
            return found[0][1:]
        if name.startswith("block:"):
            if load_block is None:
                raise InputError(f"{place}: {found[0]} cannot be read here. Use an environment variable.")
            value = load_block(name.removeprefix("block:"))
            remember(value)
            return value
        if name not in os.environ:
            raise InputError(
                f"{place}: refers to the environment variable {name}, which is not set where the job runs. "
                "Export it there."
            )
        if not _is_setting(os.environ[name]):
            _referred.add(os.environ[name])
        return os.environ[name]

    return _REFERENCE.sub(value_of, text)


def resolve_env(env: Mapping[str, str]) -> dict[str, str]:
    """Return a config's `env` as a process gets it. Never store the result."""
    resolved = {name: resolve(value, f"env.{name}") for name, value in env.items()}
    _known.update(value for name, value in resolved.items() if _is_credential(name, value))
    return resolved


def mask(text: str) -> str:
    """Hide the known secrets, the credentials of URLs and well-known kinds of token in free text."""
    return _Masker(_secrets()).free_text(text)


def mask_data(value: Any) -> Any:
    """Return plain data with every text masked, and with the values of secret keys hidden."""
    return _walk(plain(value), _Masker(_secrets()).field, for_rerun=False)


def storable_config(config: object) -> Any:
    """Return a config as it may be stored and still be run again.

    A secret typed into `env` becomes a reference to the variable of the same name, and a `url` loses its
    credentials, which leaves them to git's credential helper.
    """
    data = plain(config)
    _walk(data, str, for_rerun=True)  # A first pass learns the secrets, which may be repeated elsewhere.
    stored = _walk(data, _Masker(_secrets(referred=False)).distinctive, for_rerun=True)
    _walk(stored, _note_typed, for_rerun=False)
    return stored


def _note_typed(text: str) -> str:
    _typed.add(text)
    return text


def _secrets(referred: bool = True) -> set[str]:
    # By `get`, since a log is masked in a thread of its own while another may unset a variable.
    inherited = {name: os.environ.get(name, "") for name in filter(is_secret_name, os.environ)}
    found = _known | {value for name, value in inherited.items() if _is_credential(name, value)}
    found |= {value.partition(":")[2] for name, value in inherited.items() if name.endswith("AUTH_STRING")}
    if referred:
        found |= {value for value in _referred.copy() if not any(value in text for text in _typed.copy())}
    return found


class _Masker:
    def __init__(self, secrets: set[str]) -> None:
        forms = sorted({form for value in secrets for form in _forms(value)}, key=len, reverse=True)
        self._values = list(filter(_is_distinctive, forms))
        self._words = [form for form in forms if not _is_distinctive(form)]

    def distinctive(self, text: str) -> str:
        """Hide only what cannot be there by chance."""
        for value in self._values:
            text = text.replace(value, MASK)
        for key in filter(_KEY.fullmatch, self._values):
            if key[:_MIN_PART] in text:
                text = _hide_starts(text, key)
            if key[-_MIN_PART:] in text:
                text = _hide_starts(text[::-1], key[::-1])[::-1]
        if "://" in text:
            text = _QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(_hide_user_info, text))
        return _TOKEN.sub(MASK, text)

    def free_text(self, text: str) -> str:
        text = self.distinctive(text)
        for word in self._words:
            if word in text:
                text = re.sub(_WORD_START + re.escape(word) + _WORD_END, MASK, text)
        return text

    def field(self, text: str) -> str:
        """Mask one value of stored data. A name, a verdict or a count that programs read stays whole."""
        is_label = text in _typed or _WORD_OR_NUMBER.fullmatch(text)
        return self.distinctive(text) if is_label else self.free_text(text)


def _forms(value: str) -> set[str]:
    """Spell a value as programs print it: in a URL, in quotes, or a line at a time."""
    forms = {value, quote(os.fsencode(value), safe=""), repr(value)[1:-1], json.dumps(value)[1:-1]}
    lines = filter(_is_distinctive, map(str.strip, value.splitlines()))
    return {*forms, *lines, value.strip()} if value.strip() else set()


def _is_distinctive(value: str) -> bool:
    return len(value) >= _MIN_DISTINCTIVE_LENGTH and not _WORD_OR_NUMBER.fullmatch(value)


def _hide_starts(text: str, key: str) -> str:
    """Hide what is left of a key when a message is cut short, here or in another program."""
    first, *rest = text.split(key[:_MIN_PART])
    shared = (os.path.commonprefix([part, key[_MIN_PART:]]) for part in rest)  # noqa: RUF071 (no paths)
    return MASK.join([first, *map(str.removeprefix, rest, shared)])


def _is_credential(name: str, value: str) -> bool:
    """Tell a credential from what else a secret-looking name may hold, such as a switch or a file's path."""
    if not is_secret_name(name) or _NO_CREDENTIAL.fullmatch(value) or _REFERENCE.search(value):
        return False
    is_method = name.lower().endswith(("auth", "credentials")) and _WORD_OR_NUMBER.fullmatch(value)
    return not is_method and not (value.startswith("/") and os.path.exists(value))  # noqa: PTH110 (never raises)


def _is_setting(value: str) -> bool:
    """Recognise a word, a number, a list of devices, or paths on this machine."""
    top = re.match(r":?(/[^/:]+)", value)
    is_path = value in (".", "..") or (top and os.path.isdir(top[1]))  # noqa: PTH112 (never raises)
    return bool(_SETTING.fullmatch(value) or _WORD_OR_NUMBER.fullmatch(value) or is_path)


def _hide_user_info(found: re.Match[str]) -> str:
    user, password = found.groups()
    if _REFERENCE.fullmatch(password or user):
        return found[0]
    # A long name is a token: https://TOKEN@host and https://TOKEN:x-oauth-basic@host.
    user = MASK if len(user) >= 20 else user
    return f"{user}:{MASK}@" if password else f"{user}@"


def _drop_user_info(found: re.Match[str]) -> str:
    if _hide_user_info(found) == found[0]:
        return found[0]
    remember(unquote(found[2] or found[1]))
    return ""


def _walk(value: Any, hide: Callable[[str], str], for_rerun: bool, key: str = "", parent: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _walk(item, hide, for_rerun, name, key) for name, item in value.items()}
    if isinstance(value, list):
        # In a command, the flag before an item names it: --token VALUE.
        flags = [item if isinstance(item, str) and item.startswith("--") else "" for item in ["", *value]]
        return [_walk(item, hide, for_rerun, flag) for item, flag in zip(value, flags, strict=False)]
    # YAML reads a password of digits as a number.
    is_text = isinstance(value, str) or (isinstance(value, int) and "passw" in key.lower())
    if is_text and _is_credential(key, str(value)):
        remember(str(value))
        return f"${{{key}}}" if for_rerun and parent == "env" else MASK
    if not isinstance(value, str):
        return value
    flag, equals, rest = value.partition("=")
    if equals and flag.startswith("--") and _is_credential(flag, rest):
        remember(rest)
        return f"{flag}={MASK}"
    if for_rerun and key == "url":
        value = _USER_INFO.sub(_drop_user_info, value)
    hidden = hide(value)
    return f"${{{key}}}" if for_rerun and parent == "env" and hidden != value else hidden
