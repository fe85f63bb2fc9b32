"""A search's trial on another worker: a run of its own there, which tries one candidate."""

import logging
import time

from fusebench.config.tune import TuneConfig
from fusebench.files import plain
from fusebench.result import TrialRecord
from fusebench.service.cells import check_cells
from fusebench.service.remote_runs import remote_runs
from fusebench.tune.screening import TrialRequest
from fusebench.tune.sending import config_for, result_from
from fusebench.tune.state import TrialResult

logger = logging.getLogger(__name__)

# A worker asks for runs every few seconds, so one that has not taken it by now is busy or away.
_MOST_QUEUED_S = 60


def check_pool(config: TuneConfig) -> None:
    if config.tune.pool:
        check_cells([plain(config) | {"device": config.tune.pool}], config.tune.pool, "tune.")


def screen_on_worker(config: TuneConfig, request: TrialRequest) -> TrialResult | None:
    """Return None if no worker gave an answer, which says nothing about the candidate."""
    start = time.monotonic()
    with remote_runs() as remote:
        remote.submit(config_for(config, request), str(config.tune.pool), request.side.name)
        *_, ending = remote.updates(_MOST_QUEUED_S, request.until_s)
    answer = ending.result
    if not (answer and answer["comparison"]):
        logger.warning("No worker finished %s, so the search goes on with one fewer.", request.side.name)
        return None
    return result_from(request, TrialRecord(**answer["comparison"]), time.monotonic() - start)
