"""What the report says first, if the run did not reach its end."""

from pathlib import Path

from fusebench import runs
from fusebench.render.document import Document, Section, Text
from fusebench.reports.outcome import Outcome
from fusebench.result import Result

_HEADINGS = {
    "failed": "The run failed.",
    "interrupted": "The run was stopped.",
    "crashed": "The run crashed.",
}
_RUNNING = "It is still going, or it was killed. Only what it has finished is shown."


def notice(result: Result) -> list[Text]:
    """Say how a run ended, unless it finished."""
    if result.status == "finished":
        return []
    if result.status == "running":
        return [Text(_RUNNING, "bad", "The run has not ended.")]
    return [Text(result.error or "", "bad", _HEADINGS[result.status], preformatted=True)]


def outcome(run_dir: Path) -> Outcome:
    """Describe a run that ended before it had a result."""
    result = runs.load_result(run_dir)
    error = result.error or f"The run is {result.status}."
    brief = Document(result.name, [Section("", no_result(result))])
    return Outcome({"run_dir": str(run_dir), "complete": False, "error": error}, brief, ["failed"])


def no_result(result: Result) -> list[Text]:
    return notice(result) or [Text("Its folder lacks the file with its findings.", "bad", "No result")]
