"""A git repository that the workload's code comes from, and changes to it."""

from pydantic import Field

from fusebench.config.base import InputPath, Model, Text


class Patch(Model):
    diff: InputPath | None = None
    """A unified diff."""


class Source(Model):
    url: Text
    """The repository's URL or local path."""
    ref: Text = "HEAD"
    """A commit hash, tag or branch."""
    patches: list[Patch] = Field(default_factory=list)
    """Changes that both sides get."""
