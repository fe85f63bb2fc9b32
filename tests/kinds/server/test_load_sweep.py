from fusebench.reports import load_sweep
from fusebench.suite.matrix import CellRecord


def cell(users, baseline_keeps, variant_keeps, verdict="faster"):
    def side(keeps):
        counts = dict.fromkeys(("sent", "failed", "failed_ci_low_pct", "failed_ci_high_pct", "short"), 0)
        figures = {"tokens_per_s": 10.0 * users, "ttft_p50_s": 0.1, "ttft_p90_s": 0.2, "ttft_p99_s": None}
        others = {"within_limits_pct": 100 * keeps, "cached_pct": None, "lag_p99_s": 0}
        return counts | others | {"keeps_limits": keeps, "figures": figures}

    requests = (
        {} if verdict == "failed" else {"baseline": side(baseline_keeps), "variant": side(variant_keeps)}
    )
    comparison = {"verdict": verdict, "requests": requests}
    return CellRecord(
        str(users), "m", None, None, "new", "", comparison=comparison, swept={"concurrency": users}
    )


def highest(*cells):
    return {row["curve"]: row["at"] and row["at"]["concurrency"] for row in load_sweep.highest_loads(cells)}


def test_the_highest_load_is_the_last_before_a_limit_is_missed():
    cells = [cell(16, True, False), cell(1, True, True), cell(4, False, True)]
    assert highest(*cells) == {"baseline": 1, "new": 4}
    first, _ = load_sweep.charts(cells)
    assert (first.traces[1]["x"], first.traces[1]["y"]) == ([10, 40, 160], [200] * 3)


def test_a_load_with_wrong_answers_or_a_crash_is_not_kept():
    cells = [cell(1, True, True, "wrong"), cell(4, True, True, "failed"), cell(16, True, True)]
    assert highest(*cells) == {"baseline": 1, "new": None}
