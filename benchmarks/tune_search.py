"""Real searches where the truth is known: beside a whole space, random search, and no gain at all.

tests/tune/test_search.py takes the same rates over many runs, on simulated clocks. This takes about
20 minutes, and resumes.
"""

import argparse
import random
import sys
import tempfile
import time
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

from trials import compared, remembered
from tuning import planted_step

import fusebench
from fusebench import runs
from fusebench.result import TuneResult
from fusebench.tune.search import next_candidates

WORKLOAD = {"kind": "python", "factory": f"{planted_step.__file__}:build"}
SHORT_BUDGET_S = 30


def config_of(names: list[str], **settings: Any) -> dict[str, Any]:
    return {
        "flow": "tune",
        "name": "planted",
        "device": "cpu",
        "workload": WORKLOAD,
        "variants": [{"name": name, "env": {name: "1"}} for name in names],
        "tune": {"only": [], **settings},
    }


def at_random(state: Any, count: int) -> list[Any]:
    """Each change is in a candidate with probability one half."""
    drawn = frozenset(choice for choice in state.choices if random.random() < 0.5)
    return [drawn or frozenset(state.choices[:1])] if state.left_s > 0 else []


def behind_the_best(propose: Any) -> float:
    """Search for a short while. Return how much more work is left by the leader than by the true best."""
    config = config_of([*planted_step.LEFT, *planted_step.MORE], budget_s=SHORT_BUDGET_S, confirm=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("fusebench.tune.progress.next_candidates", propose),
    ):
        trials = fusebench.run(config, out=folder)["trials"]
    timed = [trial for trial in trials if trial["improvement_pct"] is not None]
    leader = max(timed, key=lambda trial: trial["improvement_pct"], default={"env": {}})
    best = [
        name for name, left in (planted_step.LEFT | planted_step.MORE).items() if left < 1 and name != "WRONG"
    ]
    return planted_step.work_left(leader["env"]) / planted_step.work_left(best) - 1


def tuned(names: list[str]) -> dict[str, Any]:
    config = config_of(names)
    with tempfile.TemporaryDirectory() as folder:
        start, found = time.monotonic(), fusebench.run(config, out=folder)
        search = runs.load_result(Path(found["run_dir"]), TuneResult).search
    assert search
    chosen = found["best"] and sorted(found["best"]["env"])
    return {"chosen": chosen, "search_s": search.spent_s, "whole_s": time.monotonic() - start}


def whole_space() -> dict[str, Any]:
    """Every combination as a variant of one ordinary benchmark."""
    names = planted_step.LEFT
    space = [one for count in range(1, len(names) + 1) for one in combinations(names, count)]
    variants = [{"name": "+".join(one), "env": dict.fromkeys(one, "1")} for one in space]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        found = compared([], Path(folder), workload=WORKLOAD, variants=variants)
    best = max((one for one in found if one.accuracy == "passed"), key=lambda one: one.improvement_pct)
    gains = {"+".join(sorted(one.variant.split("+"))): one.improvement_pct for one in found}
    return {"gains": gains, "best": best.improvement_pct, "whole_s": time.monotonic() - start}


def near_the_whole_space(count: int) -> bool:
    ours = remembered("tune-space", partial(tuned, list(planted_step.LEFT)))
    whole = remembered("tune-whole-space", whole_space)
    behind = (100 - whole["gains"]["+".join(ours["chosen"])]) / (100 - whole["best"]) - 1
    share = ours["whole_s"] / whole["whole_s"]
    print(f"It chose {' + '.join(ours['chosen'])}, {behind:.1%} behind the best (target: at most 3%)")
    print(
        f"{ours['whole_s']:.0f} s with its confirmation ({ours['search_s']:.0f} s without), against "
        f"{whole['whole_s']:.0f} s for the whole space: {share:.2f} (target: at most a third)"
    )
    return "WRONG" not in ours["chosen"] and behind <= 0.03 and share <= 1 / 3


def ahead_of_random_search(count: int) -> bool:
    ours, theirs = (
        fmean(remembered(f"tune-{name}-{at}", partial(behind_the_best, propose)) for at in range(count))
        for name, propose in (("short", next_candidates), ("random", at_random))
    )
    print(f"After {SHORT_BUDGET_S} s it is {ours:.1%} behind the best, and random search {theirs:.1%}")
    return ours < theirs


def claims_no_false_gain(count: int) -> bool:
    nulls = [f"NULL_{at}" for at in range(20)]
    claims = sum(bool(remembered(f"tune-null-{at}", partial(tuned, nulls))["chosen"]) for at in range(count))
    print(f"Gains claimed among 20 changes that do nothing: {claims} in {count} runs (target: 1 in 20)")
    return claims <= count / 20


PARTS = {"whole": near_the_whole_space, "random": ahead_of_random_search, "null": claims_no_false_gain}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="searches for each rate")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    met = [PARTS[part](options.runs) for part in options.parts]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
