"""Runs the user's TensorFlow script on the NPU: to dump its graph and tensors, or to time its steps."""

import logging
import math
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fusebench import processes
from fusebench.autofuse.context import RunContext
from fusebench.autofuse.flags import DFX_FLAGS, fusion_environment, with_flag
from fusebench.autofuse.ge_accuracy import check_outputs
from fusebench.autofuse.ge_plan import Material, find_material
from fusebench.autofuse.ge_subgraph import STAGE_DUMPS
from fusebench.autofuse.operators import DISABLED, ENABLED, WHOLE_MODEL, Finding, Operator, side_order
from fusebench.autofuse.results import judge_passes, store_findings, store_samples, with_check
from fusebench.config.autofuse import CaptureConfig
from fusebench.errors import FusebenchError, InputError
from fusebench.worker import fusebench_dump

logger = logging.getLogger(__name__)

_RECOVERY_SINCE = (9, 1)
_MAX_DUMP_SETS = 100
_RECOVERED = "subgraph_recover"
_HOW_TO_DUMP = (
    "In the script, import fusebench_dump and use fusebench_dump.session_config() on TensorFlow 1.15, or "
    "fusebench_dump.configure_npu_device() on 2.6.5. It must reach the iteration in capture.dump_step."
)


def check_cann(version: str | None) -> None:
    numbers = re.match(r"(\d+)\.(\d+|RC)", version or "")
    if not numbers:
        logger.warning("CANN's version is not known. Subgraph recovery needs 9.1 or later.")
    elif (int(numbers[1]), int(numbers[2].replace("RC", "0"))) < _RECOVERY_SINCE:
        raise InputError(
            f"CANN {version} cannot write the subgraphs that a replay needs: that takes 9.1. Upgrade, "
            "or name a newer toolkit in device_options.set_env."
        )


def check_disk(folder: Path, least_gb: float) -> None:
    free_gb = shutil.disk_usage(folder).free / 1e9
    if free_gb < least_gb:
        raise InputError(
            f"{folder}: only {free_gb:.1f} GB are free, and a dump holds every tensor of an iteration. Free "
            f"some space, choose another disk with out (--out), or lower capture.min_free_gb ({least_gb:g})."
        )


def check_dump_step(dump_step: str) -> None:
    """Refuse a `dump_step` for which TensorFlow 1's adapter would abort the script."""
    sets = [[int(number) for number in part.split("-")] for part in dump_step.split("|")]
    if len(sets) > _MAX_DUMP_SETS or any(len(bounds) == 2 and bounds[0] >= bounds[1] for bounds in sets):
        raise InputError(
            f"capture.dump_step: GE takes up to {_MAX_DUMP_SETS} parts, and a range must end after its start."
        )


def capture(context: RunContext, side: str) -> Material:
    """Run the script once with dumping on, into `capture/<side>`."""
    options = _options(context)
    check_cann(context.device.fingerprint.get("cann"))
    check_dump_step(options.dump_step)
    check_disk(context.run_dir, options.min_free_gb)
    folder = context.run_dir / "capture" / side
    graphs, dumps = folder / "graphs", folder / "dump"
    for made in (graphs, dumps):
        made.mkdir(parents=True)
    env = dict(context.env) | {
        fusebench_dump.DUMP_PATH: str(dumps),
        fusebench_dump.DUMP_STEP: options.dump_step,
        "DUMP_GE_GRAPH": "2",
        "DUMP_GRAPH_LEVEL": "3",
        "DUMP_GRAPH_FORMAT": "ge_proto",
        "DUMP_GRAPH_PATH": str(graphs),
    }
    # These override DUMP_GRAPH_PATH.
    env |= {
        name: str(graphs)
        for name in ("NPU_COLLECT_PATH", "ASCEND_DUMP_PATH")
        if name in {**os.environ, **env}
    }
    if side == ENABLED:
        # With data dump on, GE writes the Build graph whichever stages are named.
        env = with_flag(env, DFX_FLAGS, "--subgraph_recover", "true") | STAGE_DUMPS
    logger.info("Capturing %s with %s", Path(options.script).name, side.replace("_", " "))
    _run_script(context, side, env, folder, f"capture-{side}.log")
    if not any(path.is_file() for path in dumps.rglob("*")):
        raise InputError(f"{options.script}: it ran, but dumped nothing. {_HOW_TO_DUMP}")
    return find_material(graphs, folder / _RECOVERED, dumps)


def check_accuracy(context: RunContext, fused: Material, findings: Sequence[Finding]) -> list[Finding]:
    """Capture again with fusion off, and add to each finding whether its outputs agree."""
    names = [finding.operator.name for finding in findings]
    try:
        checks = check_outputs(context, capture(context, DISABLED), fused, names)
    except FusebenchError as error:
        raise FusebenchError(
            f"Accuracy was not checked; the times are in {context.run_dir}. {error}"
        ) from None
    return store_findings(
        context.run_dir, [with_check(finding, checks[finding.operator.name]) for finding in findings]
    )


def time_whole_model(context: RunContext) -> Finding:
    """Judge the steps that the script times itself, in fresh processes with dumping off."""
    config, whole = context.config, Operator(WHOLE_MODEL)
    times_us: dict[str, list[list[float]]] = {DISABLED: [], ENABLED: []}
    try:
        for number in range(config.replay.passes):
            logger.info("Timing the whole model: pass %d of %d", number + 1, config.replay.passes)
            steps = {side: _time_steps(context, side, number) for side in side_order(number)}
            for side, values in steps.items():
                times_us[side].append(values[: min(map(len, steps.values()))])
    except FusebenchError as error:
        return Finding(whole, "failed", str(error))
    store_samples(context.run_dir, {WHOLE_MODEL: times_us})
    return judge_passes(whole, times_us, config.measure.min_effect_pct)


def _time_steps(context: RunContext, side: str, number: int) -> list[float]:
    folder = context.run_dir / "whole_model" / f"{side}-{number + 1}"
    folder.mkdir(parents=True)
    record = folder / "steps.txt"
    record.touch()
    env = {**context.env, fusebench_dump.STEP_TIMES: str(record)}
    _run_script(context, side, env, folder, f"whole_model-{side}.log")
    steps_us = [1e6 * float(line) for line in record.read_text().split()]
    # The first step compiles.
    unsteady = 1 + context.config.measure.warmup_steps
    if len(steps_us) <= unsteady or not all(0 < step < math.inf for step in steps_us):
        raise FusebenchError(
            f"The script timed {len(steps_us)} steps, and the first {unsteady} are warm-up. "
            "Put each iteration inside `with fusebench_dump.step():`, and run more of them."
        )
    return steps_us[unsteady:]


def _options(context: RunContext) -> CaptureConfig:
    assert context.config.capture is not None
    return context.config.capture


def _run_script(context: RunContext, side: str, env: Mapping[str, str], folder: Path, log_name: str) -> None:
    options, log = _options(context), context.logs / log_name
    # Alone in a folder, so that our other modules stay off the script's path.
    helper = context.run_dir / "capture" / "helper"
    helper.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(fusebench_dump.__file__, helper / "fusebench_dump.py")
    paths = [str(helper), {**os.environ, **env}.get("PYTHONPATH", "")]
    env = fusion_environment(env, context.device.index, fused=side == ENABLED)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [context.config.python or sys.executable, options.script, *options.args]
    workdir = Path(options.workdir) if options.workdir else folder
    with _collecting_subgraphs(workdir, folder):
        finished = processes.run(command, timeout_s=options.timeout_s, env=env, cwd=workdir, log=log)
    if not finished.ok:
        limit = " (capture.timeout_s)" if finished.returncode is None else ""
        raise FusebenchError(
            f"{options.script} {finished.ending}{limit}. The end of {log}:\n{finished.output}"
        )


@contextmanager
def _collecting_subgraphs(workdir: Path, folder: Path) -> Iterator[None]:
    """Move this run's subgraphs to `folder`. GE would write them over those of an earlier run."""
    if workdir == folder:
        yield
        return
    recovered = workdir / _RECOVERED
    earlier = workdir / f"{_RECOVERED}.set-aside-{os.urandom(4).hex()}"
    if os.path.lexists(recovered):
        recovered.rename(earlier)
    try:
        yield
    finally:
        if recovered.exists():
            shutil.move(recovered, folder / _RECOVERED)
        if os.path.lexists(earlier):
            earlier.rename(recovered)
