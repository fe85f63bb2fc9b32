"""Whether a stored measurement still stands: what it depended on, and what of that has changed."""

import hashlib
import hmac
import os
import re
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusebench import __version__, runs, secrets
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.files import plain
from fusebench.processes import TELEMETRY_OFF
from fusebench.worker.fingerprint import stamp
from fusebench.worker.provenance import texts_in

# They tell one login, terminal, CI job or flow run from the next. Any other variable may alter a result.
_OF_THE_SESSION = re.compile(
    r"_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|STY|WINDOW(ID)?|LS_COLORS|PS\d|INVOCATION_ID|JOURNAL_STREAM"
    r"|SYSTEMD_EXEC_PID|PYTEST_CURRENT_TEST|BUILD_(ID|NUMBER|TAG|URL)|.*(TERM|TMUX|_SESSION)(_.*)?"
    r"|(PREFECT|FUSEBENCH|SSH|DBUS|VSCODE|GITHUB|RUNNER|ACTIONS|CI|GITLAB|JPY)_.*"
    # torch sets it in a program that has imported its compiler.
    r"|TORCHINDUCTOR_CACHE_DIR"
)
_IN_THE_ENVIRONMENT = " in the environment"
_KEY_BYTES = 32


def conditions_of(config: BenchmarkConfig, *, inherited: bool = True) -> dict[str, Any]:
    """Return what a run of `config` takes from this machine, each by its name in a message.

    Without `inherited`, only the files count, as when another machine's worker has made the run.
    """
    build = config.source.build if config.source else None
    named = [re.sub(r"(?<=\.py):\w+$", "", text) for text in texts_in(plain([build, config.accuracy]))]
    files = {path: stamp(Path(path)) for path in named if path.startswith("/") and os.path.isfile(path)}  # noqa: PTH113
    conditions = {"fusebench": __version__, "source.build": build, **files}
    if not inherited:
        return conditions
    # A token is renewed without any effect on a result. MAX_TOKEN=8 is no token.
    env = {
        name: value
        for name, value in os.environ.items()
        if not (_OF_THE_SESSION.fullmatch(name) or name in TELEMETRY_OFF)
        and (value.isdecimal() or not secrets.is_secret_name(name))
    }
    # What the config refers to counts whatever its name.
    settings = texts_in([config.workload.env, [variant.env for variant in config.variants]])
    referred = {name for text in settings for name in re.findall(r"\$\{(\w+)\}", text)}
    env |= {name: os.environ[name] for name in referred & os.environ.keys()}
    key = _private_key()
    digests = {
        name + _IN_THE_ENVIRONMENT: hmac.new(key, os.fsencode(f"{name}={value}"), hashlib.sha256).hexdigest()[
            :16
        ]
        for name, value in sorted(env.items())
    }
    return conditions | {"the machine": socket.gethostname()} | digests


def is_of_environment(condition: str) -> bool:
    return condition.endswith(_IN_THE_ENVIRONMENT)


def _private_key() -> bytes:
    """Return this home's random key. Without it, nobody can test a guess against a stored digest."""
    path = runs.home() / "resume.key"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only its owner can read a temporary file. If two runs race here, one is merely not resumed.
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        with os.fdopen(descriptor, "wb") as file:
            file.write(os.urandom(_KEY_BYTES))
        Path(draft).replace(path)
    return path.read_bytes()


def changes(then: Mapping[str, Any], now: Mapping[str, Any], stamps: Mapping[str, str | None]) -> list[str]:
    """Name each condition that differs, and each file that no longer has its stamp."""
    names = [name for name in {**now, **then} if then.get(name) != now.get(name)]
    for path, known in stamps.items():
        found = stamp(Path(path))
        was_temporary = found is None and path.startswith(tempfile.gettempdir() + "/")
        names += [path] * (found != known and not was_temporary)
    return [f"{name} has changed" for name in names]
