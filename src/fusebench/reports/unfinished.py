"""What the report of a run with several stages says first, if the run did not reach its end."""

from collections.abc import Mapping
from typing import Any

from fusebench.reports.document import Text

_HEADINGS = {
    "failed": "The run failed.",
    "interrupted": "The run was stopped.",
    "crashed": "The run crashed.",
}
_RUNNING = "It is still going, or it was killed. Only what it has finished is shown."


def notice(result: Mapping[str, Any]) -> list[Text]:
    """Empty for a run that finished."""
    if result["status"] == "finished":
        return []
    if result["status"] == "running":
        return [Text(_RUNNING, "bad", "The run has not ended.")]
    return [Text(result["error"] or "", "bad", _HEADINGS[result["status"]], preformatted=True)]
