import numpy as np
import pytest

from fusebench.accuracy.evaluation import compare_scores, describe


def test_equal_scores_on_a_small_set_do_not_resolve_a_small_limit():
    scores = [1.0] * 33 + [0.0] * 7
    found = compare_scores(scores, scores, 0.01)
    assert (found.met, found.resolved, found.drop) == (True, False, 0)
    assert found.ci_low < -0.05 and found.ci_high > 0.05
    assert "40 examples cannot resolve a drop of 0.01" in describe(found)
    assert compare_scores(scores * 100, scores * 100, 0.01).resolved


@pytest.mark.parametrize(("lost", "met"), [(1, True), (2, False)])
def test_a_drop_of_just_the_limit_is_allowed(lost, met):
    assert compare_scores([1.0] * 100, [0.0] * lost + [1.0] * (100 - lost), 0.01).met is met


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("examples", [10, 40, 400])
def test_the_interval_holds_the_true_drop_95_times_in_100(binary, examples):
    rng, held = np.random.default_rng(0), 0
    for _ in range(400):
        if binary:
            drops = rng.choice([1, 0, -1], examples, p=[0.04, 0.95, 0.01])
            before = np.where(drops, drops > 0, rng.random(examples) < 0.8).astype(float)
        else:
            before, drops = rng.normal(size=examples), rng.normal(0.03, 0.1, examples)
        found = compare_scores(before, before - drops, 0.01)
        held += found.ci_low <= 0.03 <= found.ci_high
    assert held >= 0.93 * 400
