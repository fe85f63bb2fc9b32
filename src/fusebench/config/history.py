"""FUSEBENCH_HOME/history.yaml: where runs are indexed, what counts as a shift, who is told, what is kept."""

import re
from pathlib import Path
from typing import ClassVar, Literal, get_args

from pydantic import Field, model_validator

from fusebench import runs
from fusebench.config.base import Model, Text, problem
from fusebench.config.loading import MAX_CONFIG_BYTES
from fusebench.config.validation import validate_parsed
from fusebench.config.yaml import parse_yaml
from fusebench.errors import InputError
from fusebench.files import read_text
from fusebench.secrets import mask

AlertKind = Literal["regression", "crashed", "failed", "wrong", "not_applied", "bisected"]
WebhookFormat = Literal["json", "feishu", "dingtalk", "wecom"]


class Target(Model):
    url: Text | None = Field(None, repr=False)
    """A webhook's address, best given as ${VARIABLE} or ${block:name}."""
    format: WebhookFormat = "json"
    """What the webhook speaks."""
    secret: Text | None = Field(None, repr=False)
    """The signing secret of a Feishu or DingTalk bot, as ${VARIABLE} or ${block:name}."""
    block: Text | None = None
    """In place of `url`: a Prefect notification block, such as slack-webhook/perf."""
    on: list[AlertKind] = Field(default=list(get_args(AlertKind)))
    """The kinds of alert that it gets."""

    misspellings: ClassVar[dict[str, str]] = {"webhook": "url", "type": "format", "kind": "format"}

    @model_validator(mode="after")
    def _check(self) -> "Target":
        if bool(self.url) == bool(self.block):
            raise problem("give either 'url' or 'block'.")
        if self.block and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", self.block):
            raise problem("expected the block's type and name, such as slack-webhook/perf.", "block")
        if self.block and self.format != "json":
            raise problem("only a 'url' has a format.", "format")
        if self.url and not re.match(r"https?://|\$\{", self.url):
            raise problem("expected http://, https:// or ${VARIABLE}.", "url")
        if self.secret and self.format not in ("feishu", "dingtalk"):
            raise problem("only the formats feishu and dingtalk are signed.", "secret")
        return self


class Retention(Model):
    traces_days: float = Field(gt=0, le=36500)
    """Delete the traces of runs older than this. Results, samples, tables and reports stay."""
    keep_newest: int = Field(3, ge=0)
    """However old they are, keep the traces of this many newest runs of each name."""


class HistorySettings(Model):
    database: Text | None = Field(None, repr=False)
    """postgresql://user@host/name or sqlite:///path. By default, history.db in the home."""
    min_shift_pct: float = Field(2, ge=0.01, le=1000)
    """The smallest change that counts as a shift, however quiet the series."""
    notify: list[Target] = Field(default_factory=list)
    """Where alerts go."""
    retention: Retention | None = None
    """Also delete traces by their age."""
    pages_gb: float = Field(1, gt=0)
    """The most that the runs in the home keep of HTML pages. `fusebench report` draws a deleted one again."""
    traces_gb: float = Field(20, gt=0)
    """The most that the runs in the home keep of raw profiles. The oldest go first."""
    cache_gb: float = Field(200, gt=0)
    """Above this, downloads that have not been read for a week are deleted, the oldest first."""
    uploads_gb: float = Field(10, gt=0)
    """The most that a server keeps of the copies of reports that are uploaded to it. The oldest go first."""


def settings_path() -> Path:
    return runs.home() / "history.yaml"


def load_settings() -> HistorySettings:
    path = settings_path()
    if not path.exists():
        return HistorySettings()
    parsed = parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path))
    if parsed.data is None:
        return HistorySettings()
    try:
        return validate_parsed(HistorySettings, parsed, path.parent, check_files=False)
    except InputError as error:
        # A fault's message quotes the value, which may be a webhook's address.
        raise InputError(re.sub(r"(https?://[^/\s']*)/[^\s']*", r"\1/...", mask(str(error)))) from None
