"""The config that repeats a stored run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fusebench import runs
from fusebench.config.base import JobConfig
from fusebench.config.inputs import as_stored
from fusebench.config.jobs import JOBS
from fusebench.config.loading import config_from_data, parse_override
from fusebench.errors import InputError
from fusebench.files import plain, read_json
from fusebench.result import BenchmarkResult
from fusebench.secrets import MASK, storable_config


def find_run(run: str) -> Path:
    """Find a run's folder from its path, its id, or a part of its id that no other run has."""
    path = Path(run).expanduser()
    if path.name in (runs.RESULT, runs.CONFIG, runs.HTML) and path.is_file():
        path = path.parent
    if (path / runs.RESULT).is_file():
        return path.absolute()
    known = {folder.name: folder for folder in stored_runs() if run in folder.name}
    if run in known or (run and len(known) == 1):
        return known.get(run) or next(iter(known.values()))
    if run and known:
        raise InputError(f"'{run}' fits {len(known)} runs. The newest is {max(known)}; give a whole id.")
    raise InputError(f"'{run}' is neither a run's folder nor its id. `fusebench history` lists the runs.")


def stored_runs() -> list[Path]:
    """Return the folders of the runs that this home knows of, newest first."""
    folders = [*runs.home().glob("reports/*"), *runs.own_folders()]
    # Later ones win: the uploaded copy of a run is only a part of its folder.
    known = {folder.name: folder for folder in folders if runs.is_run(folder)}
    return [known[name] for name in sorted(known, reverse=True)]


def rerun_config(run_dir: Path, overrides: Sequence[str] = (), *, resume: bool = False) -> JobConfig:
    result, data = runs.load_result(run_dir, BenchmarkResult), read_json(run_dir / runs.CONFIG)
    if not isinstance(data, dict) or "flow" not in data:
        raise InputError(f"{run_dir}: it has no flow's config, so repeat the command that made it.")
    resumable = [flow for flow, job in JOBS.items() if "resume" in job.config.model_fields]
    if data["flow"] in resumable:
        data |= {"earlier_run": str(run_dir), "resume": resume}
    elif resume:
        raise InputError(
            f"--resume: only a {' or a '.join(resumable)} can be resumed, not a run of {data['flow']}."
        )
    # One that hands out work does this for each piece, once it knows which of them are unchanged.
    if "pool" not in data:
        data = as_stored(data, run_dir)
    # Another repository has other commits.
    if not {"source", "source.url"} & {parse_override(override)[0] for override in overrides}:
        data = pinned(data, result.source)
    config = config_from_data(data, overrides, origin=str(run_dir / runs.CONFIG))
    # Stars that were typed again are meant, as in a prompt.
    if (hidden := list(_hidden_keys(plain(config)))) and not any(MASK in text for text in overrides):
        raise InputError(
            f"{run_dir}: {', '.join(hidden)} was stored as a secret, with {MASK}. Give it with --set."
        )
    return config


def _hidden_keys(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _hidden_keys(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, str) and MASK in value and key != "description":
        yield key


def without_secrets(config: object, origin: str) -> dict[str, Any]:
    """Return the data of a config that is stored before it runs, and so must lose nothing by that."""
    data: dict[str, Any] = plain(config)
    if storable_config(config) != data:
        raise InputError(
            f"{origin}: it holds a secret, which would be stored and shown. "
            "Write ${NAME} in its place, and export NAME where the job runs."
        )
    return data


def pinned(config: Mapping[str, Any], used: Mapping[str, Any] | None) -> dict[str, Any]:
    """Replace each branch or tag in `config` by the commit that a run's `source` says it stood for."""
    data = dict(config)
    if not data.get("source") or not used or not used.get("commit"):
        return data
    data["source"] = data["source"] | {"ref": used["commit"]}
    commits = used.get("variants") or {}
    if "variants" in data:
        # A variant with no ref follows the baseline. Giving it one would stop it being a control.
        data["variants"] = [
            variant | {"ref": commits.get(variant["name"]) or variant["ref"]}
            if variant.get("ref")
            else variant
            for variant in data["variants"]
        ]
    return data
