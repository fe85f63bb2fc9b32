"""A model server as a workload: how it is started or reached, its load, and the limits on its latency."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from fusebench.config.base import InputPath, Model, Params, Text, checks_files, existing_path, problem
from fusebench.config.command import Arguments, CommandLine, StartFolder, check_startable, config_folder
from fusebench.config.kind import Kind
from fusebench.secrets import is_secret_name
from fusebench.worker.errors import BadInput

from .prompts import read_prompts

_USERS = 4
_WAVES, _LEAST_REQUESTS = 2, 8
_ARRIVALS_S = 5
_MOST_REQUESTS = 20_000
# Both sides must do the same work.
_LOAD = ("prompts", "new_tokens", "concurrency", "rate_per_s", "requests", "api", "slo")


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or parts.query or parts.fragment:
        raise problem("give the server's address, such as http://127.0.0.1:8000.")
    if "@" in parts.netloc:
        raise problem("an address is stored, so it cannot hold a password. Use api_key_env.")
    return url.rstrip("/").removesuffix("/v1")


def _secret_name(name: str) -> str:
    if not (name.isidentifier() and is_secret_name(name)):
        raise problem("give a variable's name that ends in API_KEY or TOKEN, so that its value is hidden.")
    return name


class Slo(Model):
    ttft_s: float | None = Field(None, gt=0)
    """The longest that a request may wait for its first token."""
    tpot_s: float | None = Field(None, gt=0)
    """The longest mean time for each of its later tokens."""
    e2e_s: float | None = Field(None, gt=0)
    """The longest that it may wait for its last token."""
    attainment: float = Field(0.9, gt=0, le=1)
    """A server keeps the limits if this share of the requests does."""

    @model_validator(mode="after")
    def _check_a_limit(self) -> "Slo":
        if not (self.ttft_s or self.tpot_s or self.e2e_s):
            raise problem("set at least one of ttft_s, tpot_s and e2e_s.")
        return self


class ServerParams(Model):
    misspellings: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("max_tokens", "output_len"), "new_tokens"),
        **dict.fromkeys(("users", "max_concurrency"), "concurrency"),
        **dict.fromkeys(("request_rate", "qps"), "rate_per_s"),
        **dict.fromkeys(("limits", "goodput"), "slo"),
        "num_prompts": "requests",
        "model": "served_model_name",
        "extra_body": "body",
    }

    command: CommandLine | None = None
    """Starts the server. {port} is a free port, and {output} a folder for its profiler's traces."""
    args: Arguments = Field(default_factory=list)
    """Added to the end of the command, so that a variant need not repeat it."""
    url: Annotated[Text, AfterValidator(_base_url)] | None = None
    """A server that is running already. It is used in place of `command`."""
    cwd: StartFolder | None = None
    """Where it starts. By default, in the source's checkout if there is one, else beside this file."""
    prompts: Text | list[Any]
    """A list, or a file: one prompt a line, or JSON Lines with `prompt` or `messages`."""
    new_tokens: int = Field(32, ge=1, le=100_000)
    """The length of each answer."""
    concurrency: int | None = Field(None, ge=1, le=1000)
    """Users, each of whom asks again as soon as the answer is whole. By default 4."""
    rate_per_s: float | None = Field(None, gt=0, le=2000)
    """In place of users: requests a second, at random times."""
    requests: int | None = Field(None, ge=1, le=_MOST_REQUESTS)
    """In one turn. By default two for each user, or those of 5 s, and at least 8."""
    slo: Slo | None = None
    """Limits on a request's latency. Goodput counts the requests that keep them, and then decides."""
    api: Literal["completions", "chat"] = "completions"
    """Whether /v1/completions or /v1/chat/completions is asked."""
    served_model_name: Text | None = None
    """The model that requests name. By default the server's, if it lists just one."""
    body: Params = Field(default_factory=dict)
    """Further fields of each request. Null leaves one of ours out."""
    api_key_env: Annotated[Text, AfterValidator(_secret_name)] | None = None
    """The name of the environment variable that holds the API key."""
    ready_path: Annotated[Text, Field(pattern=r"^/[!-~]*$")] = "/health"
    """The page that answers once the server is ready."""
    ready_s: float = Field(1500, gt=0)
    """The longest that it may take to get ready."""
    timeout_s: float = Field(60, gt=0)
    """It counts as hung once no open request has had a token for this long."""
    config_dir: InputPath | None = None
    """What {config} stands for. It is filled in with this file's folder."""

    @model_validator(mode="before")
    @classmethod
    def _remember_config_folder(cls, data: Any, info: ValidationInfo) -> Any:
        return {"config_dir": config_folder(info), **data} if isinstance(data, dict) else data

    @field_validator("prompts")
    @classmethod
    def _find_the_file(cls, prompts: str | list[Any], info: ValidationInfo) -> str | list[Any]:
        return existing_path(prompts, info) if isinstance(prompts, str) else prompts

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> "ServerParams":
        if not (self.command or self.url):
            raise problem("set 'command', to start a server, or 'url', for one that is running.")
        if not self.url and not any("{port}" in word for word in (*(self.command or ()), *self.args)):
            raise problem("it needs {port}, since each side listens on a free port of its own.", "command")
        if self.concurrency and self.rate_per_s:
            raise problem("give 'concurrency' or 'rate_per_s', not both.", "rate_per_s")
        if self.requests and self.requests < (self.concurrency or 0):
            raise problem(f"{self.concurrency} users need at least as many requests.", "requests")
        for key in self.body.keys() & {"prompt", "messages", "stream", "max_tokens", "n"}:
            raise problem("fusebench sets this field itself.", "body", key)
        if checks_files(info) or not isinstance(self.prompts, str):
            try:
                read_prompts(self.prompts, self.api == "chat")
            except BadInput as error:
                raise problem(str(error), "prompts") from None
        return self


class Server(Kind):
    params = ServerParams
    # A server is warmed up as it starts, which may take minutes. Pinning would hold only its client.
    defaults: ClassVar = {
        "measure": {
            "warmup_steps": 0,
            "min_turns": 2,
            "budget_s": 180,
            "max_processes": 8,
            "pin_cores": False,
        }
    }
    inline_params = True
    has_model = False
    limits = ("max_kl", "min_top1")
    least_calls = 2
    position = 9

    def check_variant(self, baseline: dict[str, Any], variant: dict[str, Any], *place: str | int) -> None:
        for key in _LOAD:
            if baseline.get(key) != variant.get(key):
                raise problem("both sides get the same load. To vary it, use 'sweep'.", *place, key)
        if variant.get("url") and any(baseline.get(key) != variant.get(key) for key in ("command", "args")):
            raise problem("a server at a URL is not started. To start one, set url: null.", *place)

    def check_startable(self, params: dict[str, Any], env: Mapping[str, str], *place: str | int) -> None:
        if not params.get("url"):
            check_startable(params["command"], params.get("cwd") or params.get("config_dir"), env, *place)

    def complete(self, params: dict[str, Any]) -> dict[str, Any]:
        params = super().complete(params)
        users, rate = params["concurrency"], params["rate_per_s"]
        usual = math.ceil(_ARRIVALS_S * rate) if rate else _WAVES * (users or _USERS)
        return params | {
            "concurrency": None if rate else users or min(_USERS, params["requests"] or _USERS),
            "requests": params["requests"] or max(_LEAST_REQUESTS, usual),
        }

    def deciding_metric(self, params: Mapping[str, Any]) -> str:
        # At a fixed rate, the throughput is that rate.
        return "goodput_per_s" if params["slo"] else "e2e_p50_s" if params["rate_per_s"] else "tokens_per_s"


KIND = Server()
