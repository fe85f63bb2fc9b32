import math
import random
from dataclasses import replace

import pytest

from fusebench.config.gate import Criteria
from fusebench.kinds.server.judge import judged
from fusebench.kinds.server.stream import Record

TOKENS = 32


def answers(fork_rate=0.0, seed=0, lead=None, count=24):
    """Each answer leaves the true text at this rate. With `lead`, the best token is that far ahead."""
    luck, records = random.Random(seed), []
    for prompt in range(count):
        truth, tokens, logprobs, has_forked = random.Random(prompt), [], [], False
        for _ in range(TOKENS):
            best, second = (f" {number}" for number in truth.sample(range(100, 999), 2))
            if has_forked or luck.random() < fork_rate:
                best, second, has_forked = second, best, True
            tokens.append(best)
            if lead is not None:
                top = -math.log1p(math.exp(-lead))
                logprobs.append((best, {best: top, second: top - lead}))
        records.append(Record(prompt, 0, text="".join(tokens), tokens=TOKENS, logprobs=logprobs))
    return records


def gate(theirs, ours=None, again=None, **limits):
    ours = ours or answers()
    pairs, own = (list(zip(ours, other, strict=True)) for other in (theirs, again or ours))
    return judged(pairs, own, TOKENS, Criteria(**limits))


def test_text_that_parts_now_and_then_passes_and_a_damaged_model_does_not():
    assert {gate(answers(0.03, seed)).status for seed in range(20)} == {"passed"}
    assert {gate(answers(0.3, seed)).status for seed in range(20)} == {"failed"}


def test_the_limit_follows_how_far_the_baseline_differs_from_itself():
    assert gate(answers(0.2, 1)).status == "failed"
    assert gate(answers(0.2, 1), again=answers(0.15, 2)).status == "passed"
    assert gate(answers(0.9, 1), again=answers(0.9, 2)).status == "not_checked"


def test_log_probabilities_tell_a_near_tie_from_a_clear_choice():
    assert gate(answers(0.02, lead=0.05), answers(lead=0.05)).status == "passed"
    assert gate(answers(0.005, lead=3), answers(lead=3)).status == "failed"


def test_the_same_text_from_other_probabilities_is_wrong_unless_the_user_allows_it():
    assert "KL divergence" in gate(answers(lead=1), answers(lead=3)).detail.reason
    assert gate(answers(lead=1), answers(lead=3)).status == "failed"
    assert gate(answers(lead=1), answers(lead=3), max_kl=0.5).status == "passed"


def test_the_users_limits_hold_exactly_or_nothing_passes():
    assert gate(answers(0.01), min_top1=1).status == "failed"
    assert gate(answers(), max_kl=0.1).status == "not_checked"


@pytest.mark.parametrize(
    ("count", "change", "cause"),
    [
        (1, lambda one: replace(one, error="HTTP 429"), "Requests failed: 1 of 24"),
        (1, lambda one: replace(one, text=one.text[:8], tokens=2), "shorter"),
        (24, lambda one: replace(one, text=one.text[:100] + " 1" * 400), "loop"),
        (8, lambda one: replace(one, text=one.text[::-1]), "part at once"),
    ],
)
def test_errors_short_answers_and_garbage_count_against_a_side(count, change, cause):
    found = gate([*map(change, answers()[:count]), *answers()[count:]])
    assert found.status == "failed" and cause in found.detail.reason


def test_a_server_that_cuts_its_answers_and_gives_no_count_is_wrong():
    cut = gate([replace(record, text=record.text[:96]) for record in answers()])
    assert cut.status == "failed" and "stop before the baseline's" in cut.detail.reason
