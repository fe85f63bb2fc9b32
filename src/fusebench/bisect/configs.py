"""A bisection's config, from a benchmark's config or from one of its runs."""

from collections.abc import Sequence
from pathlib import Path

from fusebench import runs
from fusebench.config.base import JobConfig
from fusebench.config.loading import load_config, override_of
from fusebench.config.presets import find_config
from fusebench.config.stored import find_run, rerun_config
from fusebench.errors import InputError
from fusebench.result import BenchmarkResult
from fusebench.sources.working_tree import top_folder


def config_named(name: str, overrides: Sequence[str]) -> JobConfig:
    """Load a preset, a file, or a run by its folder or whole id. The default source is its repository."""
    try:
        path = find_config(name)
    except InputError as no_config:
        try:
            run_dir = find_run(name)
        except InputError:
            raise no_config from None
        # A misspelt preset must not be taken for part of a run's id.
        if run_dir.name != Path(name).absolute().name:
            raise no_config from None
        return config_of_run(run_dir, overrides)
    unchecked = [
        override_of("variants", [{"name": "any"}]),
        *(override for override in overrides if override.startswith("source")),
    ]
    if load_config(path, unchecked, check_files=False, flow="benchmark").model_dump()["source"] is None:
        if (top := top_folder(path.parent, Path.cwd())) is None:
            raise InputError(
                f"{path} names no source and lies in no git repository. Add --set source.url=PATH."
            )
        overrides = [override_of("source.url", top), *overrides]
    return load_config(path, overrides, flow="bisect")


def config_of_run(run_dir: Path, overrides: Sequence[str]) -> JobConfig:
    result = runs.load_result(run_dir, BenchmarkResult)
    if result.flow not in ("benchmark", "bisect"):
        raise InputError(f"{run_dir}: bisect needs a benchmark's run, and this is one of {result.flow}.")
    source = [override_of("source.url", result.source["url"])] if result.source else []
    return rerun_config(run_dir, ["flow=bisect", "earlier_run=null", *source, *overrides])
