"""Tuning an unchanged program. Its folder holds the capture, a tuning for each model, and the recipes."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from fusebench import runs, secrets
from fusebench.config.loading import override_of
from fusebench.config.tune import TuneConfig
from fusebench.devices import lock
from fusebench.devices.discovery import resolve_device
from fusebench.errors import FusebenchError
from fusebench.program import configs, timing
from fusebench.program.watching import Capture, Program, capture, has_true_copy
from fusebench.result import ProgramModel, TuneResult, WatchedProgram
from fusebench.tune.recipe import FOLDER
from fusebench.worker.program.records import ModelRecord

logger = logging.getLogger(__name__)

RunTuning = Callable[[TuneConfig, Path], Path]
"""Runs a tuning in a new folder below the given one, and returns that."""


def tune_program(
    command: Sequence[str], name: str, overrides: Sequence[str], out: Path | None, run_tuning: RunTuning
) -> Path:
    """Return the run's folder. The program is watched before Prefect starts, so the first answer is quick."""
    settings = configs.settings_only(name, overrides)
    program = Program(command, settings.limits.stage_s, secrets.resolve_env(settings.workload.env))
    # It has no `flow`, so `rerun` asks for the command again.
    run_dir = runs.start_run("tune", settings.name, {"command": command}, out)
    try:
        found = capture(program, run_dir / runs.CAPTURE)
    except BaseException:
        shutil.rmtree(run_dir, ignore_errors=True)
        runs.release(run_dir)
        raise
    try:
        logger.info("Run folder: %s", run_dir)
        watched = _store(run_dir, found.summary.model_copy(update={"command": list(command)}))
        for model, record in found.worth_tuning:
            from_file = has_true_copy(program, found.process, record)
            tuned = _tune_model(found, model, record, from_file, settings, overrides, run_dir, run_tuning)
            models = [tuned if other.name == model.name else other for other in watched.models]
            watched = _store(run_dir, watched.model_copy(update={"models": models}))
        if any(model.recipe for model in watched.models):
            _archive(run_dir, watched)
            _store(run_dir, _compare(program, found, watched, settings, run_dir))
    except BaseException as error:
        reason = str(error) or type(error).__name__
        runs.finish_run(run_dir, "failed" if isinstance(error, Exception) else "interrupted", reason)
        raise
    runs.finish_run(run_dir)
    return run_dir


def _store(run_dir: Path, program: WatchedProgram) -> WatchedProgram:
    with runs.edit_result(run_dir, TuneResult) as result:
        result.program, result.device = program, program.models[0].device
    return program


def _tune_model(
    found: Capture,
    model: ProgramModel,
    record: ModelRecord,
    from_file: bool,
    settings: TuneConfig,
    overrides: Sequence[str],
    run_dir: Path,
    run_tuning: RunTuning,
) -> ProgramModel:
    chosen = [other for other, _ in found.worth_tuning]
    name = settings.name if len(chosen) == 1 else f"{settings.name[:50]}-{model.name}"
    # Half of the budget is shared equally, since even a small model must be loaded.
    share = (1 / len(chosen) + model.total_s / sum(other.total_s for other in chosen)) / 2
    own = [
        *overrides,
        override_of("name", name),
        override_of("tune.budget_s", share * settings.tune.budget_s),
    ]
    logger.info("Tuning %s on %d of its calls", model.label, record["timed_calls"])
    if not from_file:
        logger.info("It has no true copy, so each worker runs the program up to its first call")
    config = configs.tune_config(configs.config_data(name, found.process, record, from_file), own)
    # Its working files hold the model's outputs, which may repeat the inputs.
    (run_dir / "models").mkdir(mode=0o700, exist_ok=True)
    try:
        with runs.started_runs() as started:
            tuning = run_tuning(config, run_dir / "models")
    except FusebenchError as error:
        if not started:
            raise
        # The other models are still tuned.
        return model.model_copy(update={"run": str(started[0].relative_to(run_dir)), "fault": str(error)})
    recipe = None
    if made := runs.load_result(tuning, TuneResult).recipe:
        recipe = FOLDER if len(chosen) == 1 else f"{model.name}_{FOLDER}"
        shutil.copytree(tuning / made, run_dir / recipe)
    return model.model_copy(update={"run": str(tuning.relative_to(run_dir)), "recipe": recipe})


def _archive(run_dir: Path, program: WatchedProgram) -> None:
    with tempfile.TemporaryDirectory(dir=run_dir) as folder:
        for recipe in filter(None, (model.recipe for model in program.models)):
            shutil.copytree(run_dir / recipe, Path(folder, recipe))
        shutil.make_archive(str(run_dir / FOLDER), "zip", folder)


def _compare(
    program: Program, found: Capture, watched: WatchedProgram, settings: TuneConfig, run_dir: Path
) -> WatchedProgram:
    options, env = settings.device_options, {**program.env, **found.process["visible_devices"]}
    names = sorted({model.device for model in watched.models if model.recipe})
    devices = [resolve_device(name, options, env=env, needs_torch=False) for name in names]
    with lock.hold_all(devices, options.wait_s, run_dir.name):
        return timing.compare(program, watched, settings.measure, run_dir)
