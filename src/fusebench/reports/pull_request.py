"""What a run tells a pull request: whether each variant may pass, as a comment and as JUnit XML."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

from fusebench import runs
from fusebench.autofuse.operators import WHOLE_MODEL
from fusebench.files import read_json
from fusebench.measure.verdict import slowdown_answer
from fusebench.render.document import Block, Column, Document, Section, Table, Text, printable
from fusebench.render.markdown import to_comment
from fusebench.reports.outcome import Outcome
from fusebench.result import ACCURACY_SKIPPED, BenchmarkResult, Row

LIMIT_KEYS = {
    "benchmark": "measure.max_slowdown_pct",
    "autofuse": "measure.max_slowdown_pct",
    "suite": "changes.measure.max_slowdown_pct",
}
"""The jobs that compare variants, and where each config holds the limit."""
MAX_SLOWDOWN = "max_slowdown"

# GitHub refuses a comment of more than 65,536 characters.
_MOST_ROWS = 30
_MOST_REMARKS = 10
_MOST_CHARS = 400
_MOST_OPERATORS = 3
_FIGURES = {"improvement_pct": "Gain %", "ci_low_pct": "95% low", "ci_high_pct": "95% high"}


@dataclass(frozen=True)
class Ruling:
    name: str
    state: Literal["passed", "unchecked", "failure", "error"]
    """`unchecked` is a variant whose accuracy is unknown, in a run that was not asked to refuse it."""
    reason: str
    row: Row

    @property
    def blocks(self) -> bool:
        return self.state in ("failure", "error")


def with_slowdown_limit(outcome: Outcome, run_dir: Path) -> Outcome:
    """Add the answer to --max-slowdown to `outcome`, if the run was asked that."""
    config = read_json(run_dir / runs.CONFIG) if (run_dir / runs.CONFIG).is_file() else None
    limit_pct = _limit_in(config) if isinstance(config, dict) else None
    if config is None or limit_pct is None:
        return outcome
    rows = outcome.summary["comparisons"]
    found = [_by_limit(row, limit_pct, _why_unchecked(row, rows, config)) for row in rows]
    finished = runs.load_result(run_dir).status == "finished"
    answer = {
        "limit_pct": limit_pct,
        "passed": finished and bool(found) and not any(ruling.blocks for ruling in found),
        "variants": [
            {"variant": ruling.name, "passed": not ruling.blocks, "reason": ruling.reason} for ruling in found
        ],
    }
    lines = [
        Text(ruling.reason, "bad", f"{ruling.name}: does not pass")
        if ruling.blocks
        else Text(ruling.reason, "good", f"{ruling.name}: passes")
        for ruling in found
    ]
    sections = [*outcome.brief.sections, Section(f"At most {limit_pct:g}% slower", lines)]
    brief = replace(outcome.brief, sections=sections)
    return replace(outcome, summary=outcome.summary | {MAX_SLOWDOWN: answer}, brief=brief)


def _limit_in(config: Mapping[str, Any]) -> float | None:
    if (key := LIMIT_KEYS.get(str(config.get("flow")))) is None:
        return None
    section, _, name = key.partition(".")
    limit_pct: float | None = (config.get(section) or {}).get(name)
    # A sweep holds its benchmark's whole config.
    if limit_pct is None and config.get("benchmark"):
        return _limit_in({**config["benchmark"], "flow": "benchmark"})
    return limit_pct


def _name(row: Row) -> str:
    return str(row.get("cell") or row["variant"])


def _is_unchecked(row: Row) -> bool:
    return row.get("accuracy") != "passed" and row.get("accuracy_reason") != ACCURACY_SKIPPED


def _why_unchecked(row: Row, rows: Sequence[Row], config: Mapping[str, Any]) -> str:
    """Return why a row may not pass for want of a check, and what to do. It is empty if the row may."""
    if not _is_unchecked(row) or config.get("skip_accuracy"):
        return ""
    if config["flow"] != "autofuse":
        why = row.get("accuracy_reason") or "Accuracy is not checked."
        return f"{why} To pass it on its speed alone, give the variant accuracy: skip."
    # The fused operators are all that differs in the whole model.
    operators = [other for other in rows if other["variant"] != WHOLE_MODEL]
    if row["variant"] == WHOLE_MODEL and operators and not any(map(_is_unchecked, operators)):
        return ""
    remedy = "Set capture.accuracy, or" if config.get("engine") == "ge" else "Set"
    return f"Accuracy is not checked. {remedy} skip_accuracy to pass it on its speed alone."


def _by_limit(row: Row, limit_pct: float, unchecked: str) -> Ruling:
    if row["verdict"] in ("failed", "wrong", "not_applied") or row.get("accuracy") == "failed":
        return Ruling(_name(row), "failure", row["reason"], row)
    low, high = row.get("ci_low_pct"), row.get("ci_high_pct")
    if low is None or high is None:
        return Ruling(_name(row), "failure", row["reason"], row)
    answer, interval = slowdown_answer(low, high, limit_pct), f"gain {low:+.2f}% to {high:+.2f}%"
    reason = {
        "within": f"A slowdown of more than {limit_pct:g}% is ruled out ({interval}).",
        "over": f"It is more than {limit_pct:g}% slower ({interval}).",
        "unsure": f"A slowdown of more than {limit_pct:g}% is not ruled out ({interval}), and the budget is "
        "spent. Raise measure.budget_s and measure.max_processes, or use a quieter machine.",
    }[answer]
    passed = answer == "within" and not unchecked
    return Ruling(_name(row), "passed" if passed else "failure", f"{unchecked} {reason}".strip(), row)


def rulings(
    name: str, summary: Mapping[str, Any], refused: Collection[str], error: str | None = None
) -> list[Ruling]:
    """Rule on each variant. `refused` are the verdicts that never pass, and may hold `not_checked`."""
    limit, rows = summary.get(MAX_SLOWDOWN), summary.get("comparisons", ())
    answers = limit["variants"] if limit else [None] * len(rows)
    found = [_ruling(row, answer, refused) for row, answer in zip(rows, answers, strict=True)]
    if error is not None:
        return [Ruling(name, "error", error, {}), *found]
    return found or [Ruling(name, "failure" if limit else "unchecked", "No variant was compared.", {})]


def _ruling(row: Row, answer: Row | None, refused: Collection[str]) -> Ruling:
    ruling = Ruling(_name(row), "passed", (answer or row)["reason"], row)
    if row["verdict"] == "failed":
        return replace(ruling, state="error")
    if answer and not answer["passed"]:
        return replace(ruling, state="failure")
    if row["verdict"] in refused:
        return replace(ruling, state="failure", reason=row["reason"])
    if not answer and _is_unchecked(row):
        # A run without timing has nothing else to say.
        is_refused = "not_checked" in refused or row["verdict"] == "not_timed"
        return replace(ruling, state="failure" if is_refused else "unchecked")
    return ruling


def comment(name: str, found: Sequence[Ruling], summary: Mapping[str, Any]) -> str:
    """Return the comment, which is short whatever the run's size. What does not pass comes first."""
    found = sorted(found, key=lambda ruling: (not ruling.blocks, ruling.state == "passed"))
    compared = [ruling for ruling in found if ruling.row]
    columns = [Column("Variant"), Column("Passes"), Column("Verdict")]
    columns += [*(Column(title, "+.2f") for title in _FIGURES.values()), Column("Accuracy")]
    rows = [
        [
            ruling.name,
            {"passed": "yes", "unchecked": "not checked"}.get(ruling.state, "no"),
            *(ruling.row.get(key) for key in ("verdict", *_FIGURES, "accuracy")),
        ]
        for ruling in compared[:_MOST_ROWS]
    ]
    more = f"And {len(compared) - _MOST_ROWS:,} more." * (len(compared) > _MOST_ROWS)
    blocks: list[Block] = [Table("", columns, rows, more)] if rows else []
    remarks = [
        Text(text[:_MOST_CHARS], heading=f"{ruling.name}:") for ruling in found for text in _remarks(ruling)
    ]
    blocks += remarks[:_MOST_REMARKS]
    limit = summary.get(MAX_SLOWDOWN)
    asked = f"At most {limit['limit_pct']:g}% slower. " if limit else ""
    answer = {"passed": "passes", "unchecked": "is not checked"}.get(found[0].state, "does not pass")
    title = f"fusebench: {name} {answer}"
    return to_comment(Document(title, [Section("", blocks)], asked + _origin(summary)))


def _remarks(ruling: Ruling) -> list[str]:
    moved = [op for op in ruling.row.get("operators") or () if op["resolved"]][:_MOST_OPERATORS]
    operators = ", ".join(f"{op['op_type']} {-op['saving_us']:+,.0f} us" for op in moved)
    remarks = [ruling.reason + f" Operators, for a step: {operators}." * bool(moved)]
    for text in (ruling.row.get("accuracy_reason"), *ruling.row.get("warnings", ())):
        if text and not any(text in earlier for earlier in remarks):
            remarks.append(text)
    return remarks


def _origin(summary: Mapping[str, Any]) -> str:
    if not summary.get("run_dir"):
        return ""
    result = runs.load_result(Path(summary["run_dir"]), BenchmarkResult)
    commit, device = (result.source or {}).get("commit"), result.fingerprint.get("device_name")
    where = f" on {device or result.device}" * bool(result.device)
    return f"Run {result.run_id}{where}{f', against {commit[:12]}' if commit else ''}."


def junit(name: str, found: Sequence[Ruling]) -> str:
    states, name = [ruling.state for ruling in found], printable(name)
    counts = {"tests": len(found), "failures": states.count("failure"), "errors": states.count("error")}
    totals = {key: str(count) for key, count in counts.items()}
    root = ElementTree.Element("testsuites", totals, name="fusebench")
    suite = ElementTree.SubElement(
        root, "testsuite", totals, name=name, skipped=str(states.count("unchecked"))
    )
    for ruling in found:
        case = ElementTree.SubElement(suite, "testcase", name=printable(ruling.name), classname=name)
        facts = {key: ruling.row.get(key) for key in ("verdict", *_FIGURES, "accuracy")}
        lines = [*_remarks(ruling), *(f"{key}: {value}" for key, value in facts.items() if value is not None)]
        if ruling.state != "passed":
            tag = "skipped" if ruling.state == "unchecked" else ruling.state
            ElementTree.SubElement(case, tag, message=printable(ruling.reason)).text = printable(
                ruling.reason
            )
        ElementTree.SubElement(case, "system-out").text = printable("\n".join(lines))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
