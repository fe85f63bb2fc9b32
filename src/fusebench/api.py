"""The few names offered to Python programs."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusebench.config.analyze import AnalyzeConfig
from fusebench.config.base import JobConfig
from fusebench.config.compare import CompareConfig
from fusebench.config.jobs import job_of
from fusebench.config.loading import config_from_data, load_config, override_of
from fusebench.config.validation import validate
from fusebench.errors import InputError
from fusebench.files import plain, to_json
from fusebench.profiler.session import Profiler
from fusebench.render.document import printable
from fusebench.service.settings import configure_prefect, silence_prefect

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = [
    "Profiler",
    "compare_models",
    "comparison_tables",
    "profile_tables",
    "result_tables",
    "run",
    "tune_model",
]


def run(
    config: str | Path | Mapping[str, Any],
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Run a preset, a config file or a config given as a mapping; return what `run --json` prints.

    `overrides` maps dotted keys to values, as `--set` does. Bad input raises InputError, and a job that
    cannot finish FusebenchError. A verdict, even `failed`, raises nothing.
    """

    # Here, so that a script that only wants the Profiler loads no reports.
    from fusebench import jobs

    changes = [override_of(key, value) for key, value in (overrides or {}).items()]
    loaded = (
        config_from_data(config, changes) if isinstance(config, Mapping) else load_config(config, changes)
    )
    summary: dict[str, Any] = plain(jobs.outcome_of(run_flow(loaded, out)).summary)
    return summary


def compare_models(
    baseline: Callable[..., Any],
    variant: Callable[..., Any],
    inputs: list[Any],
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Check and time two modules or callables in fresh processes; return what `run --json` prints.

    `inputs` has one item for each call: a tuple of arguments, a dict of keywords, or one value. The
    objects are left unchanged. A notebook shows the result as the report. The rest is as for `run`.
    """
    from fusebench.kinds.objects.saving import comparison_config

    return _run_objects(partial(comparison_config, baseline, variant, inputs), overrides, out)


def tune_model(
    module: Callable[..., Any],
    inputs: list[Any],
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Search for a recipe that makes these calls of a module faster; return what `tune --json` prints.

    `module` may also be one of its methods, such as `model.generate`. The rest is as for `compare_models`.
    """
    from fusebench.kinds.objects.saving import tuning_config

    return _run_objects(partial(tuning_config, module, inputs), overrides, out)


def _run_objects(
    save: Callable[[Path], dict[str, Any]], overrides: Mapping[str, Any] | None, out: str | Path | None
) -> dict[str, Any]:
    from fusebench import jobs, runs
    from fusebench.render.progress import progress_shown
    from fusebench.reports.displayed import DisplayedSummary

    changes = [override_of(key, value) for key, value in (overrides or {}).items()]
    # The inputs may be private, so they last only as long as the run, even if this process is killed.
    folder = runs.unpacking_folder()
    try:
        config = config_from_data(save(folder), changes, origin="overrides")
        silence_prefect()
        with progress_shown():
            return DisplayedSummary(jobs.outcome_of(run_flow(config, out)))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        runs.release(folder)


def result_tables(run: str | Path | Mapping[str, Any]) -> dict[str, "DataFrame"]:
    """Return a run's `comparisons`, `metrics` and `operators` as DataFrames. Bad input raises InputError.

    `run` is what `fusebench.run` returned, or a run's folder or id.
    """
    from fusebench import jobs
    from fusebench.config.stored import find_run
    from fusebench.reports.exports import result_frames

    summary = run if isinstance(run, Mapping) else jobs.outcome_of(find_run(str(run))).summary
    if "comparisons" not in summary:
        raise InputError("result_tables: this run compares no variants. For a profile, use profile_tables.")
    return result_frames(summary["comparisons"])


def profile_tables(
    profile: str | Path, *, capture: str | None = None, steps: Sequence[int] = (), ranks: Sequence[int] = ()
) -> dict[str, "DataFrame"]:
    """Return what `fusebench analyze` finds, as DataFrames by name. Bad input raises InputError."""
    from fusebench.profiles.analysis import analyze
    from fusebench.profiles.frames import analysis_frames

    data = {"name": "analyze", "profile": profile, "capture": capture, "steps": steps, "ranks": ranks}
    config = validate(AnalyzeConfig, data, origin="profile_tables")
    return analysis_frames(
        analyze(Path(config.profile), capture=capture, steps=config.steps, ranks=config.ranks)
    )


def comparison_tables(
    baseline: str | Path,
    variant: str | Path,
    *,
    baseline_capture: str | None = None,
    variant_capture: str | None = None,
    baseline_steps: Sequence[int] = (),
    variant_steps: Sequence[int] = (),
    ranks: Sequence[int] = (),
) -> dict[str, "DataFrame"]:
    """Return what `fusebench compare` finds, as DataFrames by name. Bad input raises InputError."""
    from fusebench.profiles.comparison import compare_analyses
    from fusebench.profiles.frames import comparison_frames
    from fusebench.profiles.sides import read_side, sides_of

    data: dict[str, Any] = {"name": "compare", "baseline": baseline, "variant": variant, "ranks": ranks}
    data |= {"baseline_capture": baseline_capture, "baseline_steps": baseline_steps}
    data |= {"variant_capture": variant_capture, "variant_steps": variant_steps}
    sides = sides_of(validate(CompareConfig, data, origin="comparison_tables"))
    return comparison_frames(compare_analyses(*(read_side(side, None) for side in sides)))


def run_flow(config: JobConfig, out: str | Path | None) -> Path:
    out = str(Path(out).absolute()) if out else None
    if bad := re.search('"[^"]*[\ud800-\udfff][^"]*"', to_json([config, out])):
        raise InputError(f"{printable(bad[0])} is not UTF-8, so Prefect cannot record the run. Rename it.")
    configure_prefect()
    from fusebench.service.connection import connected, server_faults
    from fusebench.service.tracking import folder_of

    with server_faults(), connected():
        return folder_of(job_of(config).flow, config, out)
