"""What a job found, as a value that a notebook shows as its report."""

from typing import Any

from fusebench.files import plain
from fusebench.render.html import to_fragment
from fusebench.reports.outcome import Outcome


class DisplayedSummary(dict[str, Any]):
    """It holds what `--json` prints."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(plain(outcome.summary))
        self._brief = outcome.brief

    def _repr_html_(self) -> str:
        return to_fragment(self._brief)
