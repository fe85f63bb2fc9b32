"""A model server as a workload. The worker is its client, and one step is one turn of requests."""

import json
import os
import shutil
import ssl
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx

from ...worker.errors import BadInput, WorkloadError
from ...worker.invocation import Invocation, prepare
from ...worker.workloads.base import Request, Workload
from .load import Load, Turn
from .process import ServerProcess, host_memory
from .prompts import prompt_at, read_prompts, shown

_PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
_LOGPROBS = {"completions": {"logprobs": 5}, "chat": {"logprobs": True, "top_logprobs": 5}}
_USAGE = {"stream_options": {"include_usage": True}}
# What is asked beyond the least, in the order of trying. Some servers refuse a field that they do not know.
_EXTRAS = ({"ignore_eos": True, **_USAGE}, _USAGE, {"ignore_eos": True}, dict[str, Any]())
_BAD_REQUEST = (400, 422)
_SERVERS_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY")
_WARMING_USERS = 4
_LEAST_CHECKED = 8
_SHOWN_TEXTS = 3
_DYING_S = 0.5
_SETTLING_S = 0.5


def _api_key(params: Mapping[str, Any], command: list[str]) -> str | None:
    """A key that the user did not name goes only to a server that was started with it."""
    if name := params["api_key_env"]:
        if not os.environ.get(name):
            raise BadInput(f"api_key_env: the variable {name} is not set where the job runs.")
        return os.environ[name].strip()
    words = [part for word in command for part in word.split("=", 1)]
    keys = [key for flag, key in pairwise(words) if flag == "--api-key"]
    return next(filter(None, [*keys[::-1], *map(os.environ.get, _SERVERS_KEYS)]), None) if command else None


class _Client:
    def __init__(self, request: Request) -> None:
        self._params = params = request.params
        self._prompts = read_prompts(params["prompts"], params["api"] == "chat")
        self._output = Path(tempfile.mkdtemp(prefix="server-", dir=request.scratch)).absolute()
        self.launch = None if params["url"] else self._launch(request)
        self._key = _api_key(params, self.launch.command if self.launch else [])
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise BadInput("The API key holds a character that cannot be sent in a header.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        # Loading the certificates takes a while, and only https needs them.
        is_secure = (params["url"] or "").lower().startswith("https")
        tls = httpx.create_ssl_context() if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # No proxy: it would be timed too, and be given the key.
        self._http = httpx.Client(headers=headers, verify=tls, trust_env=False, timeout=params["timeout_s"])
        self._server = ServerProcess(self.launch) if self.launch else None
        self._url = self._server.url if self._server else params["url"]
        if self._server:
            self._server.wait_until_ready(self._http, params["ready_path"], params["ready_s"])
        self._load = Load(
            self._url + _PATHS[params["api"]],
            headers,
            params["new_tokens"],
            params["concurrency"] or _WARMING_USERS,
            params["rate_per_s"],
            params["timeout_s"],
            check_server=self._check_server,
            tls=tls,
        )
        self._fields: dict[str, Any] = {"max_tokens": params["new_tokens"], "temperature": 0, "stream": True}
        self._fields |= self._model()
        self._position, self._salt, self._checks = 0, "", 0
        self._turns: list[Turn] = []
        self.last_s = 0.0

    def _launch(self, request: Request) -> Invocation:
        return prepare(
            request.params,
            device=request.device,
            python=request.settings.get("python") or sys.executable,
            workspace=request.workspace,
            output=self._output,
            env=os.environ,
            ranks=request.settings.get("ranks"),
        )

    def _check_server(self, patience_s: float = 0) -> None:
        if self._server:
            self._server.check(patience_s)

    def _model(self) -> dict[str, str]:
        """Name the config's model, or else the only one that the server lists."""
        if name := self._params["served_model_name"]:
            return {"model": name}
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            (only,) = self._http.get(f"{self._url}/v1/models").json()["data"]
            return {"model": only["id"]}
        return {}

    def _send(self, load: Load, positions: Iterable[int], salt: str, more: Mapping[str, Any]) -> Turn:
        key = "messages" if self._params["api"] == "chat" else "prompt"
        fields = self._fields | dict(more) | self._params["body"]
        fields = {name: value for name, value in fields.items() if value is not None}
        turn = load.run([(at, fields | {key: prompt_at(self._prompts, at, salt)}) for at in positions])
        failed = [record for record in turn.records if record.error]
        if any(record.status in (None, 200) for record in failed):
            self._check_server(_DYING_S)
        for record in failed if self._key else ():
            record.error = str(record.error).replace(str(self._key), "***")
        return turn

    def _answered(self, turn: Turn) -> Turn:
        if all(record.error for record in turn.records):
            said = f" {self._server.last_words()}" if self._server else ""
            hint = " Set api_key_env." if turn.records[0].status in (401, 403) else ""
            raise WorkloadError(
                f"Every request to {self._load.url} failed: {turn.records[0].error}.{hint}{said}"
            )
        return turn

    def warm_up(self) -> list[str]:
        """Find which fields the server takes, fill each of its slots once, and return notes on it."""
        together = replace(self._load, rate_per_s=None)
        for extras in _EXTRAS:
            turn = self._send(together, [0], "first", extras)
            if turn.records[0].status not in _BAD_REQUEST:
                break
        self._fields |= extras
        # A server that fails some of its requests is judged by the check.
        wave = self._send(together, range(together.concurrency), "warm-up", {})
        records = self._answered(replace(wave, records=turn.records + wave.records)).records
        notes = [f"A step is one turn of {self._params['requests']} requests."]
        if not any(record.has_usage for record in records):
            notes.append("The server reports no usage, so tokens are counted by finish reason or by chunk.")
        return notes

    def probe(self) -> str:
        """Answer some prompts with log-probabilities. Every other call repeats them in other company."""
        count = max(_LEAST_CHECKED, self._params["requests"])
        number, is_repeat = divmod(self._checks, 2)
        self._checks += 1
        positions = range(number * count, (number + 1) * count)[:: -1 if is_repeat else 1]
        turn = self._send(self._load, positions, "check", _LOGPROBS[self._params["api"]])
        if all(record.error for record in turn.records):
            turn = self._send(self._load, positions, "check", {})
        return json.dumps(asdict(self._answered(turn)))

    def save_texts(self, output: object, folder: Path) -> list[str]:
        records = Turn.from_json(json.loads(str(output))).records[:_SHOWN_TEXTS]
        prompts = [shown(prompt_at(self._prompts, record.prompt, "check"))[-200:] for record in records]
        texts = {"prompts": prompts, "texts": [record.error or record.text for record in records]}
        (folder / "texts.json").write_text(json.dumps(texts))
        return ["texts.json"]

    def begin_round(self, position: int, salt: str) -> None:
        self._position, self._salt, self._turns = position, salt, []

    def step(self) -> None:
        self._turns.append(turn := self._next_turn())
        self.last_s = turn.seconds

    def _next_turn(self) -> Turn:
        first, self._position = self._position, self._position + self._params["requests"]
        return self._answered(self._send(self._load, range(first, self._position), self._salt, {}))

    def turns(self, last: int | None = None) -> list[dict[str, Any]]:
        """Return this round's turns. With `last`, those before so many were warm-up, and are forgotten."""
        self._turns = self._turns[-last:] if last else self._turns
        return list(map(asdict, self._turns))

    def profile(self, folder: str, limit_s: float) -> bool:
        """Record one turn through the endpoints of vLLM and SGLang. False if the server has none."""
        try:
            where = {"output_dir": str(self._output)}
            if not self._http.post(f"{self._url}/start_profile", json=where, timeout=limit_s).is_success:
                return False
            self._next_turn()
            self._http.post(f"{self._url}/stop_profile", timeout=limit_s).raise_for_status()
        except httpx.HTTPError as error:
            raise WorkloadError(f"The server's profiler failed: {error}") from None
        _wait_until_written(self._output)
        # vLLM also traces its HTTP process, which runs no operator.
        traces = [path for path in self._output.iterdir() if "async_llm" not in path.name]
        if not traces:
            raise WorkloadError("The server wrote no trace. Give it {output} as its profiler's folder.")
        Path(folder).mkdir(parents=True, exist_ok=True)
        for trace in traces:
            shutil.move(trace, folder)
        return True


def _wait_until_written(folder: Path) -> None:
    before = None
    while before != (now := {path: path.stat().st_size for path in folder.rglob("*")}):
        before = now
        time.sleep(_SETTLING_S)


def build(request: Request) -> Workload:
    client, prompts = _Client(request), request.params["prompts"]
    files = client.launch.files() if client.launch else []
    return Workload(
        new_stepper=lambda: client.step,
        probe=client.probe,
        save_media=client.save_texts,
        reported_s=lambda: client.last_s,
        can_profile=False,
        files=[*files, *([Path(prompts)] if isinstance(prompts, str) else [])],
        notes=client.warm_up(),
        controls={
            "begin_round": client.begin_round,
            "turns": client.turns,
            "profile": client.profile,
            "memory": host_memory,
        },
    )
