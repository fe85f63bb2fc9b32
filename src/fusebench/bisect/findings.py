"""What a search's clues come to: its status, the reason in words, and the file that holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from fusebench import runs, secrets
from fusebench.bisect.probes import Probe
from fusebench.bisect.search import Clues, Suspects
from fusebench.errors import InputError
from fusebench.files import plain, read_json, write_json
from fusebench.result import BisectResult, Comparison, Row
from fusebench.sources.commits import CommitInfo

FILE = "bisect.json"
BisectStatus = Literal["found", "no_regression", "inconclusive"]

_RESUME = "`fusebench rerun {run_id} --resume` goes on from here."


@dataclass(frozen=True)
class ProbeRecord:
    probe: Probe
    spent_s: float
    comparison: Comparison | None = None
    """None where there was no trial."""
    cut_short: bool = False
    """The search's budget ended it before it had an answer."""


@dataclass
class Bisection:
    """All that is stored of a search. It is written again after each probe."""

    good: str
    bad: str
    typed: list[str]
    """The source and the two ends, as the config gave them."""
    find: Literal["slower", "wrong"]
    variant: str | None
    least_pct: float
    clues: Clues = field(default_factory=Clues)
    probes: list[ProbeRecord] = field(default_factory=list)
    commits: dict[str, CommitInfo] = field(default_factory=dict)
    """Of the culprits."""
    ended: bool = False
    conditions: Row = field(default_factory=dict)
    software: dict[str, str | None] = field(default_factory=dict)
    """With `conditions`, what must be unchanged for a resumed search to use these probes."""

    @property
    def status(self) -> BisectStatus:
        if self.clues.culprits:
            return "found"
        return "no_regression" if self.clues.regressed == "no" else "inconclusive"

    def comparison_of(self, probe: Probe) -> Comparison | None:
        return next((record.comparison for record in reversed(self.probes) if record.probe == probe), None)


def save(bisection: Bisection, run_dir: Path) -> None:
    write_json(run_dir / FILE, {"schema_version": runs.SCHEMA_VERSION, **secrets.mask_data(plain(bisection))})
    head = {key: getattr(bisection, key) for key in ("status", "good", "bad", "find", "variant")}
    culprits = [culprit.probe.question.commit for culprit in bisection.clues.culprits]
    with runs.edit_result(run_dir, BisectResult) as result:
        result.bisect = head | {"reason": reason(bisection, run_dir.name), "culprits": culprits}
        result.source = {"url": bisection.typed[0], "commit": bisection.bad, "variants": {}}


def load(run_dir: Path) -> Bisection | None:
    """Read a run's search. Return None for a run that ended before its search began."""
    if not (run_dir / FILE).is_file():
        return None
    try:
        return TypeAdapter(Bisection).validate_python(read_json(run_dir / FILE))
    except ValidationError:
        raise InputError(f"{run_dir / FILE}: damaged, or written by a newer fusebench.") from None


def short(commit: str) -> str:
    return commit[:10]


def slowdown_text(probe: Probe) -> str:
    if probe.improvement_pct is None:
        return "has another output" if probe.outcome == "wrong" else "was not timed"
    way = "more" if probe.improvement_pct < 0 else "less"
    text = f"takes {abs(probe.improvement_pct):.1f}% {way} time"
    if probe.ci_low_pct is None or probe.ci_high_pct is None:
        return f"{text} (no interval)"
    return f"{text} (95% interval of the gain {probe.ci_low_pct:+.1f}% to {probe.ci_high_pct:+.1f}%)"


def reason(bisection: Bisection, run_id: str) -> str:
    clues, sentences = bisection.clues, []
    if clues.ends and clues.regressed != "yes":
        sentences.append(_about_ends(bisection, clues.ends))
    for culprit in clues.culprits:
        commit = culprit.probe.question.commit
        info = bisection.commits.get(commit)
        subject = f' "{info.message.splitlines()[0][:80]}"' if info and info.message else ""
        sentences.append(f"Against its parent, {short(commit)}{subject} {slowdown_text(culprit.probe)}.")
    sentences += [suspects_text(suspect, bisection) for suspect in clues.suspects]
    if clues.ends and bisection.ended and not (sentences or clues.out_of_time):
        sentences.append(
            f"bad {slowdown_text(clues.ends)} against good, but is no worse than {short(clues.lines[0][0])}, "
            "where their branches part. The change came with good's own branch."
        )
    if clues.output_differs:
        sentences.append("The ends also differ in their output: --wrong finds the commit that changed it.")
    if clues.out_of_time or not bisection.ended:
        cause = "bisect.budget_s is spent" if clues.out_of_time else "The search has not ended"
        sentences.append(f"{cause}. {_RESUME.format(run_id=run_id)}")
    return " ".join(sentences)


def _about_ends(bisection: Bisection, ends: Probe) -> str:
    if bisection.clues.regressed == "broken" or ends.outcome == "no_reference":
        end = "good" if ends.outcome == "no_reference" else "bad"
        return f"{end} ({short(getattr(bisection, end))}) cannot be compared. {ends.reason}"
    if bisection.find == "wrong":
        return "bad gives the same output as good."
    against, least = f"Against good, bad {slowdown_text(ends)}", f"{bisection.least_pct:g}%"
    if bisection.clues.regressed == "no":
        return f"{against}, so no regression of {least} lies between them."
    return f"{against}, which neither shows nor rules out a regression of {least}. Raise measure.budget_s."


def _span(commits: Sequence[str]) -> str:
    if len(commits) == 1:
        return short(commits[0])
    return f"the {len(commits):,} commits from {short(commits[0])} to {short(commits[-1])}"


def suspects_text(suspects: Suspects, bisection: Bisection) -> str:
    span, probe = _span(suspects.commits), suspects.probe
    if suspects.cause == "broken" and probe:
        return (
            f"A culprit is among {span}: against {short(suspects.after)}, the last {slowdown_text(probe)}, "
            "and the others are broken."
        )
    if suspects.cause == "budget":
        return f"The search had come down to {span}."
    if suspects.cause == "spread":
        what = "change of the output" if bisection.find == "wrong" else "loss"
        share = "The rest of the" if bisection.clues.culprits or bisection.clues.suspects[1:] else "The"
        return f"{share} {what} is spread thinly over {span}, with none of them enough to be named."
    if probe and probe.outcome != "measured":
        return f"Nothing can be said of {span}. {probe.reason}"
    among = "among " * (len(suspects.commits) > 1)
    return f"The noise hides whether a culprit is {among}{span}. Raise measure.budget_s."
