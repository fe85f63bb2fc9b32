from fusebench.accuracy.evaluation import compare_scores
from fusebench.reports import tune_quality
from fusebench.result import QualityScore, TrialRecord


def trial(name, gain_pct, **measured):
    fixed = {"optimizations": [], "env": {}, "reason": "", "looks": 1, "cost_s": 1, "margin_pct": 1}
    return TrialRecord(
        number=gain_pct, name=name, outcome="faster", improvement_pct=gain_pct, **fixed, **measured
    )


def listed(trials):
    return [(row[0], row[1]) for table in tune_quality.alternatives(trials) for row in table.rows]


def test_the_alternatives_are_the_trials_that_none_beats_in_both_speed_and_error():
    errors = {"bf16": (75, 6e-3), "autocast": (60, 5e-3), "fp32": (50, 1e-6), "rewrite": (10, 0.0)}
    trials = [trial(name, gain, relative_l2=error) for name, (gain, error) in errors.items()]
    assert listed(trials) == [("bf16", 4), ("fp32", 2)]
    assert listed(trials[:2]) == []


def test_a_lossy_trial_is_drawn_by_the_users_measure_and_never_as_exact():
    unmeasured = trial("int8", 80)
    assert tune_quality.chart([unmeasured]) is None
    scored = trial("int8", 80, evaluation=compare_scores([1, 1, 1, 1], [1, 1, 1, 0], 0.3))
    chart = tune_quality.chart([scored])
    assert (chart.title, chart.traces[0]["x"], chart.layout["shapes"][0]["x0"]) == (
        "Speed against quality",
        [0.25],
        0.3,
    )


def test_a_score_with_a_lower_limit_is_better_when_higher():
    def psnr(value):
        return [QualityScore(function="psnr", value=value, min=30, max=None, met=True)]

    trials = [
        trial(name, gain, quality=psnr(db))
        for name, gain, db in (("a", 75, 31), ("b", 60, 30), ("c", 50, 1e308))
    ]
    assert listed(trials) == [("a", 4), ("c", 2)]
    assert tune_quality.chart(trials).traces[0]["x"] == [31, 30, 31]
