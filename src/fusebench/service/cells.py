"""Running a suite's cells as subflows: one after another here, or side by side on workers."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from fusebench import jobs
from fusebench.config.loading import config_from_data
from fusebench.config.stored import without_secrets
from fusebench.errors import InputError
from fusebench.service.deploying.deployments import ANY_JOB
from fusebench.service.deploying.pools import pool_kind, pool_name
from fusebench.service.remote_runs import RemoteRuns, Update, remote_runs
from fusebench.service.tracking import folder_of
from fusebench.suite.matrix import CellRecord, Matrix, cell_result

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
"""For a cell whose process or worker is lost."""
_UNDER_WAY = ("waiting", "running")
_COMMIT = re.compile("[0-9a-f]{40}")


def check_cells(configs: Sequence[dict[str, Any]], pool: str | None, section: str = "") -> None:
    """Refuse, before any work, cells whose files are missing here or whose pool does not exist."""
    if pool is None:
        for config in configs:
            config_from_data(config, origin=f"cell {config['name']}")
        return
    for config in configs:
        without_secrets(config, f"cell {config['name']}")
    with get_client(sync_client=True) as client:
        for kind in sorted({pool_kind(config, pool) for config in configs}):
            try:
                client.read_deployment_by_name(f"{ANY_JOB}/{kind}")
            except ObjectNotFound:
                raise InputError(
                    f"{section}pool: the Prefect server has no pool {pool_name(kind)}. "
                    f"Check PREFECT_API_URL, and start a worker with `fusebench serve --pool {kind}`."
                ) from None


def run_cells_here(matrix: Matrix, benchmark: Flow[..., Any], out: str | None) -> None:
    for cell in matrix.unfinished():
        matrix.update(cell.name, status="running")
        try:
            run_dir = folder_of(benchmark, config_from_data(matrix.config(cell.name)), out)
            _settle(matrix, cell, status="finished", **cell_result(run_dir, jobs.outcome_of(run_dir).summary))
        except Exception as error:
            _settle(matrix, cell, status="failed", error=str(error) or type(error).__name__)


def run_cells_on_workers(matrix: Matrix, pool: str, wait_s: float) -> None:
    """Run each cell as one run on one worker, so that both of its sides share a device."""
    crashes: Counter[str] = Counter()
    with remote_runs() as remote:
        for cell in matrix.unfinished():
            if cell.flow_run_id and not remote.adopt(UUID(cell.flow_run_id)):
                matrix.update(cell.name, status="waiting", flow_run_id=None)
        try:
            _send_ready(matrix, remote, pool)
            for update in remote.updates(wait_s):
                cell = _cell_of(matrix, update)
                crashes[cell.name] += update.status == "crashed"
                if update.status in _UNDER_WAY:
                    matrix.update(cell.name, status=update.status)
                elif update.status == "crashed" and crashes[cell.name] < MAX_ATTEMPTS:
                    logger.warning("Cell %s is sent again. %s", cell.name, update.error)
                    matrix.update(cell.name, status="waiting", flow_run_id=None)
                else:
                    _settle(matrix, cell, status=update.status, error=update.error, **update.result or {})
                _send_ready(matrix, remote, pool)
        except BaseException:
            for update in remote.cancel("Its suite was stopped."):
                matrix.update(_cell_of(matrix, update).name, status=update.status, error=update.error)
            raise


def _cell_of(matrix: Matrix, update: Update) -> CellRecord:
    return next(cell for cell in matrix.cells.values() if cell.flow_run_id == str(update.flow_run_id))


def _send_ready(matrix: Matrix, remote: RemoteRuns, pool: str) -> None:
    for cell in matrix.unfinished():
        if cell.status == "waiting" and not cell.flow_run_id and not _awaits_commit(matrix, cell):
            config = matrix.config(cell.name)
            flow_run_id = remote.submit(config, pool_kind(config, pool), cell.name)
            matrix.update(cell.name, flow_run_id=str(flow_run_id))


def _awaits_commit(matrix: Matrix, cell: CellRecord) -> bool:
    """Hold a cell back while another is finding out what its branch stands for, since that may move."""
    config = matrix.config(cell.name)
    if not config.get("source"):
        return False
    refs = [config["source"].get("ref") or "", *(side["ref"] for side in config["variants"] if side["ref"])]
    sent = [
        other
        for other in matrix.cells.values()
        if other.flow_run_id and (other.model, other.source_hash) == (cell.model, cell.source_hash)
    ]
    # A folder without history never gets a commit.
    is_tried = any(other.variant_ref == cell.variant_ref and other.status == "finished" for other in sent)
    is_settled = is_tried or all(map(_COMMIT.fullmatch, refs))
    return not is_settled and any(other.status in _UNDER_WAY for other in sent)


def _settle(matrix: Matrix, cell: CellRecord, **outcome: Any) -> None:
    matrix.update(cell.name, **outcome)
    ended = sum(other.status not in _UNDER_WAY for other in matrix.cells.values())
    verdict = (outcome.get("comparison") or {}).get("verdict", outcome["status"])
    total = len(matrix.cells)
    logger.info("Cell %d of %d, %s: %s", ended, total, cell.name, verdict, extra={"progress": ended / total})
