"""A stage's fault: logged where it happens, and then the verdict of the variants that it stops."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusebench.config.benchmark import BASELINE
from fusebench.logs import log_tail
from fusebench.measure.worker import SideFault
from fusebench.result import Comparison

logger = logging.getLogger(__name__)


@contextmanager
def faults_of(stage: str) -> Iterator[None]:
    try:
        yield
    except SideFault as fault:
        fault.stage = stage
        # A change that does not apply is an answer, which its caller gives.
        level = logging.ERROR if fault.verdict == "failed" else logging.DEBUG
        logger.log(level, "The stage '%s' stopped. %s", stage, fault)
        raise


def faulted(variant: str, fault: SideFault, run_dir: Path) -> Comparison:
    own = fault.side == variant
    other = "The baseline" if fault.side == BASELINE else f"The reference, {fault.side},"
    reason = fault.reason if own else f"{other} failed: {fault.reason}"
    log = fault.log if fault.log and fault.log.is_file() and fault.verdict == "failed" else None
    return Comparison(
        variant=variant,
        verdict=fault.verdict if own else "failed",
        reason=reason.rstrip(".") + ".",
        failed_stage=fault.stage,
        log=str(log.relative_to(run_dir)) if log else None,
        log_tail=log_tail(log) if log else None,
    )
