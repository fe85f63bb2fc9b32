"""Engine xla, before any timing: finds a model's groups, and proves that each fuses and keeps its output."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fusebench.accuracy.metrics import compare_tensors
from fusebench.autofuse.context import RunContext
from fusebench.autofuse.ge_accuracy import grade_outputs
from fusebench.autofuse.hlo import HloSummary, read_hlo
from fusebench.autofuse.operators import (
    DISABLED,
    ENABLED,
    SIDES,
    WHOLE_MODEL,
    Check,
    Finding,
    Node,
    Operator,
    chosen_names,
)
from fusebench.dumps.npy import load_npy
from fusebench.errors import InputError
from fusebench.files import read_json
from fusebench.measure.conditions import describe_conditions, threads_of, with_conditions
from fusebench.measure.side import Side
from fusebench.measure.worker import SideFault, Worker, start_worker
from fusebench.worker.session import Session
from fusebench.worker.start import PACKAGE
from fusebench.worker.xla_capture import MANIFEST, WHOLE

logger = logging.getLogger(__name__)

# A worker keeps all that it has loaded, so this bounds its memory.
GROUPS_A_WORKER = 32


@dataclass(frozen=True)
class Group:
    """A group, or the whole model, that is ready to be timed."""

    operator: Operator
    compiled: HloSummary
    check: Check


def side_of(context: RunContext, name: str, factory: str, **params: object) -> Side:
    config, on = context.config, context.device.name
    env = {"TF_CPP_MIN_LOG_LEVEL": "1", **context.env}
    # The user's own flags may cluster every graph, which would leave no side with XLA off.
    env["TF_XLA_FLAGS"] = f"{({**os.environ, **env}).get('TF_XLA_FLAGS', '')} --tf_xla_auto_jit=-1".strip()
    side = Side(
        name,
        "python",
        context.run_dir,
        params={"on": on, **params},
        settings={"factory": f"{PACKAGE}.worker.{factory}:build"},
        env=env,
        python=config.python or sys.executable,
    )
    if on != "cpu":
        return side
    threads = dict.fromkeys(
        ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), str(threads_of(side, config.measure))
    )
    return with_conditions(replace(side, env=threads | env), config.measure)


def replay_side(context: RunContext, name: str, side: str, hlo: Path | None = None) -> Side:
    folder = context.run_dir / "groups" / _folder_name(name)
    return side_of(context, f"{name} {side}", "xla_replay", folder=folder, jit=side == ENABLED, hlo=hlo)


def _folder_name(name: str) -> str:
    return WHOLE if name == WHOLE_MODEL else name


class WorkerPool:
    """Hands out one worker, and a fresh one after a fault or once it holds enough groups."""

    def __init__(self, context: RunContext, stack: ExitStack, log: str) -> None:
        self._context, self._stack, self._log = context, stack, context.logs / log
        self._worker: Worker | None = None
        self._uses = 0

    @contextmanager
    def lease(self) -> Iterator[Worker]:
        if self._worker is None or self._uses >= GROUPS_A_WORKER:
            self._stack.close()
            side, limits = side_of(self._context, "", "xla_replay"), self._context.config.limits
            self._worker, self._uses = self._stack.enter_context(start_worker(side, self._log, limits)), 0
        worker, self._worker = self._worker, None
        self._uses += 1
        yield worker
        self._worker = worker


def capture_groups(context: RunContext) -> tuple[list[Group], list[Finding]]:
    """Return the groups to time, and the findings about those that cannot be timed."""
    groups, dropped = [], []
    with ExitStack() as stack:
        workers = WorkerPool(context, stack, "capture.log")
        with workers.lease() as worker:
            operators, random_types = _capture(context, worker)
        logger.info("Compiling %d groups", len(operators), extra={"progress": 0.2})
        for operator in operators:
            try:
                with workers.lease() as worker:
                    proved = _prove(context, worker, operator, random_types)
            except SideFault as fault:
                proved = failure(operator, fault)
            if isinstance(proved, Group):
                groups.append(proved)
            else:
                dropped.append(proved)
    return groups, dropped


def failure(operator: Operator, fault: SideFault) -> Finding:
    state = "on" if fault.side.endswith(ENABLED) else "off"
    return Finding(operator, "failed", f"With XLA {state}: {fault.reason}")


def _capture(context: RunContext, worker: Worker) -> tuple[list[Operator], list[str]]:
    config, folder = context.config, context.run_dir / "groups"
    assert config.model is not None
    for path in config.model.inputs.values():
        load_npy(Path(path))
    source = config.model.saved_model or config.model.factory
    logger.info("Loading %s", source)
    side = side_of(context, "the model", "xla_capture", folder=folder, model=config.model)
    try:
        worker.load(side)
        worker.step(side.name)
    except SideFault as fault:
        raise InputError(f"{source}: {fault.reason.rstrip('.')}. The log is {fault.log}.") from None
    facts = worker.ask(Session.fingerprint, side.name)
    conditions = describe_conditions(side, config.measure) if context.device.kind == "cpu" else {}
    context.add_facts({key: value for key, value in facts.items() if key != "device_name"} | conditions)
    manifest = read_json(folder / MANIFEST)
    found = {group["name"]: [Node(**node) for node in group["nodes"]] for group in manifest["groups"]}
    if not found:
        raise InputError(
            f"{source}: nothing to fuse. No two pointwise or reducing operators follow each other."
        )
    operators = [Operator(name, found[name]) for name in chosen_names(list(found), config.operators)]
    return operators + [Operator(WHOLE_MODEL)] * config.whole_model, manifest["random_types"]


def _prove(
    context: RunContext, worker: Worker, operator: Operator, random_types: Sequence[str]
) -> Group | Finding:
    folders = {side: context.run_dir / side / _folder_name(operator.name) for side in SIDES}
    hlo = folders[ENABLED] / "optimized.hlo.txt"
    for name, folder in folders.items():
        folder.mkdir(parents=True)
        side = replay_side(context, operator.name, name, hlo if name == ENABLED else None)
        worker.load(side)
        worker.first_call(Session.save_output, side.name, str(folder))
    compiled = read_hlo(hlo.read_text(errors="replace"))
    if not compiled.fusions:
        reason = f"XLA joined no two operations; see {hlo.relative_to(context.run_dir)}."
        return Finding(operator, "not_applied", reason)
    if operator.name == WHOLE_MODEL and random_types:
        check = Check(
            reason=f"Outputs are not compared, since XLA draws other numbers for {random_types[0]}."
        )
        return Group(operator, compiled, check)
    off, on = (_outputs(folders[side]) for side in (DISABLED, ENABLED))
    captured = context.run_dir / "groups" / _folder_name(operator.name)
    real = {index: captured / f"output.{index}.npy" for index in off}
    if (faithful := _compare(context, real, off)).accuracy == "failed":
        return Finding(
            operator, "failed", f"Even with XLA off, its replay is not the model's. {faithful.reason}"
        )
    return Group(operator, compiled, _compare(context, off, on))


def _outputs(folder: Path) -> dict[int, Path]:
    entries = enumerate(read_json(folder / "index.json"))
    return {index: folder / entry["file"] for index, entry in entries if "file" in entry}


def _compare(context: RunContext, reference: dict[int, Path], actual: dict[int, Path]) -> Check:
    graded = []
    for index, path in reference.items():
        expected, found = np.load(path), np.load(actual[index])
        if expected.shape != found.shape:
            return Check("failed", f"Output {index} has the shape {found.shape}, not {expected.shape}.")
        graded.append((index, compare_tensors(expected, found)))
    return grade_outputs(graded, context.config.accuracy)
