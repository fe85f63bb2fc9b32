"""Judges a server's answers: a few with log-probabilities before the timing, and then all that were timed."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from scipy.special import betaincinv

from fusebench import secrets
from fusebench.accuracy.gate import Gate
from fusebench.accuracy.outputs import SavedCall, read_outputs
from fusebench.accuracy.scores import Score
from fusebench.config.gate import Criteria
from fusebench.files import write_text
from fusebench.measure.side import Side
from fusebench.measure.worker import Worker
from fusebench.result import AccuracyDetail, RequestSummary

from . import answers
from .answers import Pairs
from .figures import GOODPUT, figures_of, is_good, percentile
from .launcher import turns_of
from .load import Turn
from .stream import Record

_KL, _AGREEMENT = "KL divergence", "top-1 agreement"
# As kind generate allows bfloat16, in which most servers compute.
_MOST_KL = 0.03
_OF_OWN_KL = 8
# Six standard deviations of the noise in a log-probability that gives the allowed divergence.
_SIGMAS = 6
# Shares of the tokens at which two answers part.
_USUAL_FORKS, _MOST_FORKS, _SAMPLING_FORKS = 0.05, 0.5, 0.25
_OF_OWN_FORKS = 3
_FORKS_PER_ROOT_KL = 1.5
_LAG_S, _LAG_SHARE = 0.005, 0.05
_NOTABLE_SHARE = 0.25
_ROLES = ("baseline", "variant")


def _records(call: SavedCall) -> list[Record]:
    (output,) = read_outputs(call.folder).values()
    return Turn.from_json(json.loads(output.text or "")).records


def check(reference: Sequence[SavedCall], actual: Sequence[SavedCall], side: Side, limits: Criteria) -> Gate:
    """Every second call repeats the prompts of the one before, which shows the baseline's own noise."""
    ours, theirs = (list(map(_records, calls)) for calls in (reference, actual))
    own = [pair for both in zip(ours[::2], ours[1::2], strict=False) for pair in answers.paired(*both)]
    # A repeated prompt is no further evidence.
    pairs = [pair for both in zip(ours[::2], theirs[::2], strict=False) for pair in answers.paired(*both)]
    return judged(pairs, own, side.params["new_tokens"], limits)


def judged(pairs: Pairs, own: Pairs, new_tokens: int, limits: Criteria) -> Gate:
    if flaw := _failures(pairs) or _flaws(pairs, new_tokens):
        return Gate("failed", AccuracyDetail(reason=flaw))
    own_forks, own_tokens = answers.forks(own)
    own_rate = own_forks / own_tokens if own_tokens else None
    if not answers.answered(pairs):
        return Gate("not_checked", AccuracyDetail(reason="No prompt was answered by both sides."))
    if (own_rate or 0) > _SAMPLING_FORKS:
        reason = "Accuracy is not checked: the baseline's answers differ from its own, as if it sampled."
        return Gate("not_checked", AccuracyDetail(reason=reason), warnings=[reason])
    scores = list(_probability_scores(pairs, own, limits))
    if limits.max_kl is not None and not scores:
        reason = "Accuracy is not checked: max_kl needs log-probabilities of both servers. Use min_top1."
        return Gate("not_checked", AccuracyDetail(reason=reason), warnings=[reason])
    scores += _text_scores(pairs, own_rate, scores[0].value if scores else 0, limits)
    missed = [score for score in scores if score.margin < 0]
    told = missed[:1] or [score for score in scores if score.name in (_KL, _AGREEMENT)]
    reason = " ".join(score.sentence(f"The {score.name} is") for score in told)
    detail = AccuracyDetail(reason=reason, quality=[score.stored for score in scores])
    return Gate("failed" if missed else "passed", detail)


def _failures(pairs: Pairs) -> str | None:
    if counts := answers.excess(pairs, lambda record: record.error, strict=True):
        return (
            f"Requests failed: {counts}. The first: {next(pair[1].error for pair in pairs if pair[1].error)}."
        )
    return None


def _flaws(pairs: Pairs, new_tokens: int) -> str | None:
    pairs = answers.answered(pairs)
    # After a fork, a model that may end its text can do so sooner with no fault.
    is_cut = any(ours.text.startswith(theirs.text) and theirs.tokens < ours.tokens for ours, theirs in pairs)
    if counts := answers.excess(pairs, lambda record: record.tokens < new_tokens, strict=is_cut):
        return f"Answers are shorter than the {new_tokens} tokens that were asked for: {counts}."
    shorter = sum(theirs.tokens < ours.tokens for ours, theirs in pairs)
    if shorter > answers.most_by_chance(sum(ours.tokens != theirs.tokens for ours, theirs in pairs), 0.5):
        return f"Answers are shorter than the baseline's: {shorter} of {len(pairs)}."
    # A server that gives no count of tokens can be judged only by its text.
    if (cut := sum(_stops_early(*pair) for pair in pairs)) and not any(
        _stops_early(*pair[::-1]) for pair in pairs
    ):
        return f"Answers stop before the baseline's do: {cut} of {len(pairs)}."
    if counts := answers.excess(pairs, lambda record: record.tokens > new_tokens, strict=True):
        return f"Answers are longer than the {new_tokens} tokens that were asked for: {counts}."
    if counts := answers.excess(pairs, answers.is_garbage):
        return f"Answers are blank, broken or go round in a loop: {counts}."
    return None


def _stops_early(whole: Record, part: Record) -> bool:
    return not part.has_usage and whole.text.startswith(part.text) and len(part.text) < 0.9 * len(whole.text)


def _probability_scores(pairs: Pairs, own: Pairs, limits: Criteria) -> Iterator[Score]:
    if not (figures := list(answers.token_figures(pairs))):
        return
    own_kl = fmean([kl for kl, _ in answers.token_figures(own)] or [0])
    most_kl = limits.max_kl or max(_MOST_KL, _OF_OWN_KL * own_kl)
    where = f"over {len(figures):,} tokens"
    yield Score(_KL, fmean(kl for kl, _ in figures), max=most_kl, where=where, baseline=own_kl)
    most_lead = _SIGMAS * math.sqrt(2 * most_kl)
    yield Score("lead in log-probability where answers part", max(lead for _, lead in figures), max=most_lead)


def _text_scores(pairs: Pairs, own_rate: float | None, kl: float, limits: Criteria) -> list[Score]:
    """The allowed rate of forks follows the baseline's own, and the divergence if that is known."""
    pairs = answers.answered(pairs)
    forks, tokens = answers.forks(pairs)
    if not tokens:
        return []
    rate = max(_USUAL_FORKS, _OF_OWN_FORKS * (own_rate or 0), _FORKS_PER_ROOT_KL * math.sqrt(kl))
    rate = min(_MOST_FORKS, rate) if limits.min_top1 is None else 1 - limits.min_top1
    least = 1 - answers.most_by_chance(tokens, rate) / tokens if limits.min_top1 is None else limits.min_top1
    own = None if own_rate is None else 1 - own_rate
    # A few answers that are wrong from their start would be lost among the others' tokens.
    at_once, most = (
        sum(answers.fork_of(*pair) == 0 for pair in pairs),
        answers.most_by_chance(len(pairs), rate),
    )
    return [
        Score(_AGREEMENT, 1 - forks / tokens, min=least, where=f"over {tokens:,} tokens", baseline=own),
        Score("number of answers that part at once", at_once, max=most, where=f"of {len(pairs):,}"),
    ]


class Watch:
    """Collects the timed requests of both sides, stores them in `file`, and checks their answers."""

    def __init__(self, sides: tuple[Side, Side], passed: AccuracyDetail | None, limits: Criteria, file: Path):
        """Without `passed`, the answer of the first check, only failed requests count against the variant."""
        self._sides, self._passed, self._limits, self._file = sides, passed, limits, file
        self._params = sides[0].params
        self._rounds: dict[str, list[list[Turn]]] = {side.name: [] for side in sides}
        write_text(file, "")

    def add_round(self, worker: Worker, side: Side) -> None:
        rounds = self._rounds[side.name]
        rounds.append(turns_of(worker, side))
        with self._file.open("a", encoding="utf-8") as file:
            for number, turn in enumerate(rounds[-1], 1):
                for record in turn.records:
                    row = {"side": side.name, "round": len(rounds), "turn": number, **asdict(record)}
                    del row["logprobs"]
                    masked = {key: secrets.mask(row[key]) for key in ("error", "text") if row[key]}
                    file.write(json.dumps(row | masked) + "\n")

    def _records_of(self, side: Side) -> list[Record]:
        return [record for turns in self._rounds[side.name] for turn in turns for record in turn.records]

    def fault(self) -> str | None:
        pairs = answers.paired(*map(self._records_of, self._sides))
        flaw = _failures(pairs) or (self._passed and self._wrong_answers(pairs, self._passed))
        return f"During the timing: {flaw}" if flaw else None

    def _wrong_answers(self, pairs: Pairs, passed: AccuracyDetail) -> str | None:
        known = {score.function: score for score in passed.quality}
        own, kl = known[_AGREEMENT].baseline, known[_KL].value if _KL in known else 0
        scores = _text_scores(pairs, None if own is None else 1 - own, kl or 0, self._limits)
        missed = (score.sentence(f"The {score.name} is") for score in scores if score.margin < 0)
        return _flaws(pairs, self._params["new_tokens"]) or next(missed, None)

    def summaries(self) -> dict[str, RequestSummary]:
        return dict(zip(_ROLES, map(self._summary, self._sides), strict=True))

    def _summary(self, side: Side) -> RequestSummary:
        rounds, records, slo = self._rounds[side.name], self._records_of(side), self._params["slo"]
        turns = [turn for turns in rounds for turn in turns]
        answered = [record for record in records if not record.error]
        sent, failed = len(records), len(records) - len(answered)
        good = sum(is_good(record, slo) for record in records) / sent
        cached = [
            (one.cached_tokens, one.prompt_tokens or 0) for one in answered if one.cached_tokens is not None
        ]
        prompt_tokens = sum(tokens for _, tokens in cached)
        return RequestSummary(
            sent=sent,
            failed=failed,
            # Clopper and Pearson's interval.
            failed_ci_low_pct=100 * float(betaincinv(failed, sent - failed + 1, 0.025)) if failed else 0,
            failed_ci_high_pct=100 * float(betaincinv(failed + 1, sent - failed, 0.975)) if answered else 100,
            short=sum(record.tokens < self._params["new_tokens"] for record in answered),
            within_limits_pct=100 * good if slo else None,
            keeps_limits=good >= slo["attainment"] if slo else None,
            cached_pct=100 * sum(hits for hits, _ in cached) / prompt_tokens if prompt_tokens else None,
            lag_p99_s=percentile(lags_s := [lag for turn in turns for lag in turn.lags_s], 99) or max(lags_s),
            figures=figures_of(turns, slo),
            zero_in_a_round=[] if all(figures_of(turns, slo)[GOODPUT] for turns in rounds) else [GOODPUT],
        )

    def warnings(self) -> list[str]:
        found = zip(self._sides, self.summaries().items(), strict=True)
        return [text for side, (role, summary) in found for text in self._doubts(side, role, summary)]

    def _doubts(self, side: Side, role: str, summary: RequestSummary) -> Iterator[str]:
        records = self._records_of(side)
        if side.params["url"]:
            yield (
                f"The {role} is a server at a URL. It was not restarted or paused, and its other users, its "
                "caches, its device and the network were not controlled, so the interval may be too narrow."
            )
        if error := next((record.error for record in records if record.error), None):
            yield f"{summary.failed} of the {role}'s {summary.sent} requests failed. The first: {error}."
        if summary.short:
            yield f"{summary.short} of the {role}'s {summary.sent} answers ended before new_tokens."
        if sum(answers.is_garbage(one) for one in records if not one.error) > _NOTABLE_SHARE * summary.sent:
            yield f"Many of the {role}'s answers are blank or loop, which flatters speculative decoding."
        if summary.keeps_limits is False:
            yield f"The {role} misses the limits: {summary.within_limits_pct:.0f}% of its requests keep them."
        if summary.zero_in_a_round:
            yield f"In a round the {role} had no goodput. Half a request stands in for it in the gain."
        if summary.lag_p99_s > max(_LAG_S, _LAG_SHARE * (summary.figures["ttft_p50_s"] or 0)):
            yield (
                f"The client was up to {1e3 * summary.lag_p99_s:,.0f} ms late (p99) for the {role}, and that "
                "is in the latencies. Leave it a free core, or lower the load."
            )
