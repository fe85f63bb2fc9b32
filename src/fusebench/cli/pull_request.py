"""The options of `run` for a pull request: what is compared, the limit, and the files that CI reads."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusebench.config.base import JobConfig
from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.jobs import job_of
from fusebench.config.loading import load_config, override_of, parse_override
from fusebench.config.presets import find_config
from fusebench.errors import InputError
from fusebench.reports import pull_request
from fusebench.sources.working_tree import proposed_change, top_folder

WORKING_TREE = "working-tree"
_ACCURACY_ONLY_KEYS = {"benchmark": "accuracy.only", "suite": "changes.accuracy.only"}


@dataclass(frozen=True)
class CiFiles:
    summary: Path | None = None
    junit: Path | None = None

    def write_error(
        self, name: str, error: str, result: Mapping[str, Any] | None = None, refused: Collection[str] = ()
    ) -> None:
        self.write(name, pull_request.rulings(name, result or {}, refused, error), result or {})

    def write(self, name: str, found: Sequence[pull_request.Ruling], result: Mapping[str, Any]) -> None:
        if self.summary:
            _write("--summary", self.summary, pull_request.comment(name, found, result))
        if self.junit:
            _write("--junit", self.junit, pull_request.junit(name, found))


NO_FILES = CiFiles()


def _write(option: str, path: Path, text: str) -> None:
    """Write in place, since it may be /dev/stdout or a file that the CI runner holds open."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{option} {path}: cannot be written ({error.strerror}).") from None


def gated_config(
    name: str,
    overrides: Sequence[str],
    max_slowdown_pct: float | None,
    against: str | None,
    accuracy_only: bool = False,
) -> JobConfig:
    """Load the config. The options become settings, so that `rerun` repeats them."""
    if against is not None:
        overrides = _of_working_tree(name, overrides, against)
    config = load_config(name, overrides)
    flow = job_of(config).name
    if accuracy_only:
        if max_slowdown_pct is not None:
            raise InputError("--accuracy-only times nothing, so it cannot go with --max-slowdown.")
        if flow not in _ACCURACY_ONLY_KEYS:
            raise InputError(f"--accuracy-only is for a benchmark or a suite, and this job's flow is {flow}.")
        return load_config(name, [*overrides, override_of(_ACCURACY_ONLY_KEYS[flow], True)])
    if max_slowdown_pct is None:
        return config
    if not 0 <= max_slowdown_pct < float("inf"):
        raise InputError(
            f"--max-slowdown {max_slowdown_pct:g}: expected a percentage of 0 or more, such as 3."
        )
    if flow not in pull_request.LIMIT_KEYS:
        raise InputError(f"--max-slowdown: a job of the flow {flow} has no variants to judge.")
    return load_config(name, [*overrides, override_of(pull_request.LIMIT_KEYS[flow], max_slowdown_pct)])


def _of_working_tree(name: str, overrides: Sequence[str], target: str) -> list[str]:
    changes = [override_of("variants", [{"name": WORKING_TREE}]), override_of("sweep", None), *overrides]
    config = load_config(name, changes, check_files=False, flow="benchmark")
    assert isinstance(config, BenchmarkConfig)
    top = config.source.url if config.source else top_folder(find_config(name).parent, Path.cwd())
    if top is None:
        raise InputError("--against: neither the config nor this folder lies in a git repository.")
    change = proposed_change(str(top), target)
    settings = {"source.ref": change.base}
    settings |= {f"variants.{at}.ref": change.commit for at in range(len(config.variants))}
    if not config.source:
        settings["source.url"] = str(change.repository)
    if "name" not in {parse_override(override)[0] for override in overrides}:
        # Its baselines are old commits, which would show as shifts in the nightly series of that name.
        settings["name"] = f"{config.name[:80]}-change"
    return [*changes, *(override_of(*setting) for setting in settings.items())]
