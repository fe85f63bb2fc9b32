"""The search itself. It knows commits only as a graph, and speed only from the probes that it asks for.

Within a stretch of history, every probe is compared with the stretch's first commit, and asked whether it
has half of the whole loss. That is the easiest question to settle, and it leads to a commit where the loss
rises, however many there are. That commit is confirmed against its parent. Whatever it leaves unexplained
is looked for in the same way, before it and after it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Literal, Protocol

from fusebench.bisect.probes import Loss, OutOfTime, Probe, Question, as_loss, as_slowdown_pct
from fusebench.config.bisect_settings import BisectSettings

_Answer = Literal["yes", "no", "unsure", "broken"]
_Reading = Callable[[Loss, bool], _Answer]
"""What a loss says. The flag is set if it will not be measured again."""


class Ancestry(Protocol):
    def line(self, old: str, new: str) -> list[str]: ...

    def parents(self, commit: str) -> list[str]: ...

    def merge_base(self, first: str, other: str) -> str | None: ...


@dataclass(frozen=True)
class Culprit:
    probe: Probe
    """Its confirmation."""
    merged_by: str | None = None


@dataclass(frozen=True)
class Suspects:
    """Commits that could not be told apart."""

    after: str
    commits: list[str]
    cause: Literal["broken", "unclear", "budget", "spread"]
    probe: Probe | None = None
    """The last of them against `after`, if that was measured."""


@dataclass
class Clues:
    """Filled as the search goes, so that one that is stopped keeps what it has."""

    ends: Probe | None = None
    regressed: _Answer = "unsure"
    output_differs: bool = False
    culprits: list[Culprit] = field(default_factory=list)
    suspects: list[Suspects] = field(default_factory=list)
    lines: list[list[str]] = field(default_factory=list)
    """The main line of commits, then those within merges."""
    out_of_time: bool = False


def search(
    good: str,
    bad: str,
    ancestry: Ancestry,
    ask: Callable[[Question], Probe],
    settings: BisectSettings,
    least_pct: float,
    clues: Clues,
) -> None:
    """Search for the culprits, and fill `clues`. `least_pct` is the smallest slowdown that counts."""
    timed = settings.find == "slower"
    bisector = _Bisector(ancestry, ask, clues, timed, settings.attempts, as_loss(least_pct) if timed else 0.5)
    try:
        bisector.between(good, bad)
    except OutOfTime:
        clues.out_of_time = True


def _exceeds(bar: float, loss: Loss, last: bool) -> _Answer:
    if loss.low > 0 and loss.mid >= bar:
        return "yes"
    return "no" if loss.high <= bar else "unsure"


def _is_left(bar: float, loss: Loss, last: bool) -> _Answer:
    """Judge what a culprit leaves over. No effort goes into proving that a small rest is small."""
    answer = _exceeds(bar, loss, last)
    return "no" if answer == "unsure" and loss.mid < bar / 2 and loss.high < float("inf") else answer


def _has_half(whole: float, loss: Loss, last: bool) -> _Answer:
    some, not_all = loss.low > 0, loss.high < whole
    # With both, each side of the probe has a share, and either way leads to one.
    if loss.low > whole / 2 or loss.high < whole / 2 or (some and not_all):
        return "yes" if loss.mid >= whole / 2 else "no"
    return "unsure" if not last or some == not_all else "yes" if some else "no"


def _next_probe(line: Sequence[str], low: int, high: int, broken: Collection[str]) -> int | None:
    """Choose the middle of the longest untried run, since a broken commit's neighbours are often broken."""
    runs = [list(run) for bad, run in groupby(range(low + 1, high), lambda at: line[at] in broken) if not bad]
    longest = max(runs, key=len, default=None)
    return longest[(len(longest) - 1) // 2] if longest else None


@dataclass
class _Bisector:
    ancestry: Ancestry
    ask: Callable[[Question], Probe]
    clues: Clues
    timed: bool
    attempts: int
    bar: float
    """The least loss that is worth a name."""
    _ran: set[str] = field(default_factory=set)
    _broken: set[str] = field(default_factory=set)

    def between(self, good: str, bad: str) -> None:
        clues, least = self.clues, self.bar
        line = self.ancestry.line(self.ancestry.merge_base(good, bad) or good, bad)
        clues.lines.append(line)
        clues.regressed, whole = self._ends(good, bad, partial(_exceeds, least))
        clues.ends, clues.output_differs = whole, not whole.question.checks_output
        if clues.regressed != "yes":
            return
        # A regression just over the least must not be lost because its commit measures just under.
        self.bar = min(least, whole.loss.mid / 2)
        if line[0] != good:
            # good is on another branch, which may have become faster instead.
            answer, whole = self._ends(line[0], bad, partial(_exceeds, self.bar))
            if answer != "yes":
                clues.suspects += [Suspects(line[0], line[1:], "unclear")] * (answer != "no")
                return
        rest = whole.loss - self._explain(line, whole, None)
        if any(suspect.cause == "unclear" for suspect in clues.suspects) or (
            clues.culprits and not self.timed
        ):
            return
        if not (clues.culprits or clues.suspects):
            # Ends that differed by chance would look the same.
            answer, again = self._ends(line[0], bad, partial(_exceeds, self.bar))
            if answer == "no" and line[0] == good:
                clues.regressed, clues.ends = answer, again
            else:
                clues.suspects.append(Suspects(line[0], line[1:], "spread" if answer == "yes" else "unclear"))
        elif _exceeds(least, rest, True) == "yes":
            clues.suspects.append(Suspects(line[0], line[1:], "spread"))

    def _question(
        self, old: str, new: str, purpose: Literal["ends", "search", "confirm"], limit: float, check: bool
    ) -> Question:
        return Question(old, new, purpose, as_slowdown_pct(limit) if self.timed else None, check)

    def _put(self, question: Question, read: _Reading) -> tuple[_Answer, Probe]:
        """Ask a question, and measure an unclear probe afresh with twice the effort."""
        for attempt in range(self.attempts):
            probe = self.ask(replace(question, effort=2**attempt))
            if probe.outcome == "broken" or (probe.outcome == "wrong" and self.timed):
                return "broken", probe
            if probe.outcome == "no_reference":
                if question.reference not in self._ran:
                    return "broken", probe
                continue
            self._ran |= {question.reference, *[question.commit] * (probe.outcome == "measured")}
            if (answer := read(probe.loss, attempt == self.attempts - 1)) != "unsure":
                return answer, probe
        return "unsure", probe

    def _ends(self, old: str, new: str, read: _Reading) -> tuple[_Answer, Probe]:
        """Compare two ends. Only if their outputs agree does a commit with another count as broken."""
        question = self._question(old, new, "ends", self.bar, True)
        answer, probe = self._put(question, read)
        if probe.outcome == "wrong" and self.timed:
            return self._put(replace(question, checks_output=False), read)
        return answer, probe

    def _explain(self, line: Sequence[str], whole: Probe, merge: str | None) -> Loss:
        """Look for the loss `whole` on `line`, and return as much of it as is accounted for."""
        losses, low, high, ending = self._narrow(line, whole)
        if ending == "unclear":
            self.clues.suspects.append(Suspects(line[low], list(line[low + 1 : high + 1]), "unclear"))
            return Loss()
        found = None if ending == "thin" else self._confirm(line[low : high + 1], whole, merge)
        # A suspect that is cleared may mean a wrong turn, so then the probes so far rule nothing out.
        doubtful = found is None and ending != "thin"
        accounted = found or Loss()
        for part, loss in ((line[: low + 1], losses[low]), (line[high:], whole.loss - losses[high])):
            if self.timed:
                worth_it = doubtful or min(loss.high, (whole.loss - accounted).high) > self.bar
            else:
                # One changed output hides the next.
                worth_it = part[0] != line[0]
            if len(part) > 1 and worth_it:
                accounted += self._look_into(part, merge)
        return accounted

    def _narrow(
        self, line: Sequence[str], whole: Probe
    ) -> tuple[dict[int, Loss], int, int, Literal["found", "thin", "unclear"]]:
        """Return the losses by position, and the two positions between which half of the loss is passed."""
        low, high = 0, len(line) - 1
        losses, half, check = (
            {low: Loss(), high: whole.loss},
            whole.loss.mid / 2,
            whole.question.checks_output,
        )
        while (losses[high] - losses[low]).high >= self.bar:
            if (at := _next_probe(line, low, high, self._broken)) is None:
                return losses, low, high, "found"
            question = self._question(line[0], line[at], "search", half, check)
            answer, probe = self._in_time(line[low : high + 1], question, partial(_has_half, whole.loss.mid))
            if answer == "unsure":
                return losses, low, high, "unclear"
            if answer == "broken":
                self._broken.add(line[at])
            else:
                losses[at] = probe.loss
                low, high = (low, at) if answer == "yes" else (at, high)
        return losses, low, high, "thin"

    def _in_time(self, part: Sequence[str], question: Question, read: _Reading) -> tuple[_Answer, Probe]:
        try:
            return self._put(question, read)
        except OutOfTime:
            self.clues.suspects.append(Suspects(part[0], list(part[1:]), "budget"))
            raise

    def _confirm(self, part: Sequence[str], whole: Probe, merge: str | None) -> Loss | None:
        """Measure the loss of the last commit against the first. Any between them are broken."""
        question = self._question(part[0], part[-1], "confirm", self.bar, whole.question.checks_output)
        answer, probe = self._in_time(part, question, partial(_exceeds, self.bar))
        if answer != "yes":
            self.clues.suspects += [Suspects(part[0], list(part[1:]), "unclear", probe)] * (answer != "no")
            return None
        if len(part) > 2:
            self.clues.suspects.append(Suspects(part[0], list(part[1:]), "broken", probe))
        elif part[-1] not in (culprit.probe.question.commit for culprit in self.clues.culprits):
            self._name(Culprit(probe, merge))
        return probe.loss

    def _name(self, culprit: Culprit) -> None:
        """Record a culprit. A merge stays one unless commits that it brought in explain its loss."""
        culprits, question, inside = self.clues.culprits, culprit.probe.question, Loss()
        culprits.append(culprit)
        known = len(culprits)
        for tip in self.ancestry.parents(question.commit):
            base = None if tip == question.reference else self.ancestry.merge_base(question.reference, tip)
            if base and base != tip:
                self.clues.lines.append(self.ancestry.line(base, tip))
                inside += self._look_into(self.clues.lines[-1], question.commit)
        rest = culprit.probe.loss - inside
        if len(culprits) > known and not (rest.low > 0 and rest.mid >= max(self.bar, inside.mid / 2)):
            culprits.remove(culprit)

    def _look_into(self, part: Sequence[str], merge: str | None) -> Loss:
        answer, probe = self._ends(part[0], part[-1], partial(_is_left, self.bar))
        if answer == "yes":
            return self._explain(part, probe, merge)
        if answer != "no" and self.timed:
            self.clues.suspects.append(Suspects(part[0], list(part[1:]), "unclear", probe))
        return Loss()
