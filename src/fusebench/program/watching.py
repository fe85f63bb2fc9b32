"""The one run in which a program's models and their inputs are captured."""

import logging
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from fusebench import processes, secrets
from fusebench.capture.watching import records_in, summary_of, with_hooks
from fusebench.errors import FusebenchError, InputError
from fusebench.files import write_json
from fusebench.logs import log_tail
from fusebench.render.units import duration, plural
from fusebench.result import ProgramModel, WatchedProgram
from fusebench.worker.program.records import ApplySettings, ModelRecord, ProcessRecord, WatchSettings

logger = logging.getLogger(__name__)

MODEL_LIMIT_BYTES = 1 << 30
PRINTED = " The end of what it printed:"
_LEAST_SHARE = 0.02
_MOST_TUNED = 6
_CHECK_COPY = "import sys; from fusebench_hooks.worker.program.copies import check; check(sys.argv[1])"


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    timeout_s: float
    env: Mapping[str, str] = field(default_factory=dict, repr=False)

    def run(self, hooks: WatchSettings | ApplySettings, log: Path, env: Mapping[str, str] = {}) -> float:
        """Run it to its end in the working directory, and return the wall time."""
        start_s = time.perf_counter()
        with processes.spawn(self.command, log=log, env=with_hooks({**self.env, **env}, hooks)) as running:
            returncode = running.wait(self.timeout_s)
        if returncode is None:
            raise FusebenchError(f"The program had not ended after {self.timeout_s:g} s (limits.stage_s).")
        if returncode:
            said = f"{PRINTED}\n{tail}" if (tail := log_tail(log)) else ""
            raise FusebenchError(f"The program {processes.describe_exit(returncode)}.{said}")
        return running.spent.wall_s if running.spent else time.perf_counter() - start_s


@dataclass(frozen=True)
class Capture:
    process: ProcessRecord
    summary: WatchedProgram

    @property
    def worth_tuning(self) -> list[tuple[ProgramModel, ModelRecord]]:
        """Return the models to tune, the costliest first."""
        pairs = zip(self.summary.models, self.process["models"], strict=True)
        return sorted((pair for pair in pairs if not pair[0].not_tuned), key=lambda pair: -pair[0].total_s)


def capture(program: Program, folder: Path, keep_models: bool = True) -> Capture:
    """Run the program once and say what was found. `folder` is new, and only its owner can read it."""
    folder.mkdir(mode=0o700, parents=True)
    (folder / "lib").mkdir()
    (folder / "lib" / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    settings: WatchSettings = {
        "folder": str(folder),
        "keep_calls": True,
        "model_limit_bytes": MODEL_LIMIT_BYTES if keep_models else 0,
        "time_layers": False,
        "cloudpickle": str(folder / "lib"),
    }
    logger.info("Running %.200s", secrets.mask(shlex.join(program.command)).partition("\n")[0])
    wall_s = program.run(settings, folder / "program.log")
    process = _the_process(records_in(folder))
    summary = summary_of(process, wall_s - process["overhead_s"])
    reasons = _reasons_to_leave(process["models"])
    models = [
        model.model_copy(update={"not_tuned": reason})
        for model, reason in zip(summary.models, reasons, strict=True)
    ]
    found = Capture(process, summary.model_copy(update={"models": models}))
    _delete_the_rest(folder, [record for _, record in found.worth_tuning])
    if settings["cloudpickle"] not in process["import_path"]:
        shutil.rmtree(settings["cloudpickle"])
    _announce(found.summary)
    if not found.worth_tuning:
        causes = [f"{model.label}: {model.not_tuned}." for model in models]
        raise InputError(" ".join(["No model of this program can be tuned.", *causes]))
    return found


def has_true_copy(program: Program, process: ProcessRecord, model: ModelRecord) -> bool:
    """Tell whether the saved model loads in a new Python, and repeats the first call of the program's."""
    if not (model["first_call_file"] and model["first_output"]):
        return False
    order = Path(model["first_call_file"]).with_suffix(".json")
    write_json(order, {"model": model, "import_path": process["import_path"]})
    env = with_hooks({**program.env, **process["visible_devices"]}, None)
    command: processes.Command = [process["python"], "-c", _CHECK_COPY, order]
    return processes.run(command, timeout_s=program.timeout_s, env=env, log=order.with_suffix(".log")).ok


def _the_process(records: list[ProcessRecord]) -> ProcessRecord:
    if not records:
        raise InputError(
            "No Python in this command could be watched. It must be Python 3.10 or newer, be started without "
            "-I, -E or -S, and not leave through os._exit. To time any other program, use kind: command."
        )
    process = records[0]
    if not process["models"]:
        cause = "it called no torch module that has weights"
        cause = cause if any(record["has_torch"] for record in records) else "it does not import torch"
        raise InputError(f"This program has no model to tune: {cause}. To time it whole, use kind: command.")
    if process["ranks"] > 1:
        raise InputError(
            f"This program runs {process['ranks']} ranks. Run it with one, or write a config with ranks."
        )
    if others := sum(bool(record["models"]) for record in records[1:]):
        logger.warning("%d more of its processes call models. Only the busiest one's are tuned.", others)
    return process


def _reasons_to_leave(models: Sequence[ModelRecord]) -> list[str | None]:
    reasons, chosen = [model["obstacle"] for model in models], list[int]()
    least_s = _LEAST_SHARE * sum(model["total_s"] for model in models)
    for at in sorted(range(len(models)), key=lambda at: -models[at]["total_s"]):
        if reasons[at]:
            continue
        if any(at in models[other]["overlaps"] or other in models[at]["overlaps"] for other in chosen):
            reasons[at] = "it shares its layers with a model that takes longer"
        elif models[at]["total_s"] < least_s:
            reasons[at] = f"it takes under {_LEAST_SHARE:.0%} of the models' time"
        elif len(chosen) == _MOST_TUNED:
            reasons[at] = f"only the {_MOST_TUNED} costliest models are tuned"
        else:
            chosen.append(at)
    return reasons


def _delete_the_rest(folder: Path, kept: Sequence[ModelRecord]) -> None:
    wanted = {
        name
        for model in kept
        for name in (model["model_file"], model["calls_file"], model["first_call_file"])
    }
    for file in [*folder.glob("*.json"), *folder.glob("[0-9]*/**/*.pt")]:
        if str(file) not in wanted:
            file.unlink()


def _announce(program: WatchedProgram) -> None:
    for model in sorted(program.models, key=lambda model: -model.total_s):
        logger.info(
            "Found %s: %s of %s take %s, %.0f%% of the program.%s",
            model.label,
            plural(model.calls, "call"),
            model.entered_by,
            duration(model.total_s),
            model.share_pct,
            f" It is left alone: {model.not_tuned}." if model.not_tuned else "",
        )
        for note in model.notes:
            logger.warning("%s: %s", model.name, note)
    if program.most_gain_pct:
        logger.info(
            "Tuning can save at most %.0f%% of its %s. Importing takes %s, and loading %s.",
            program.most_gain_pct,
            *map(duration, (program.total_s, program.importing_s, program.loading_s)),
        )
