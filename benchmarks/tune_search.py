"""Real searches where the truth is known: beside trying a whole space, and among changes that do nothing.

tests/tune/test_search.py takes the same rates over many runs, on simulated clocks. This takes about
15 minutes, and resumes.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

from trials import compared, remembered
from tuning import planted_step

import fusebench
from fusebench import runs
from fusebench.result import TuneResult

WORKLOAD = {"kind": "python", "factory": f"{planted_step.__file__}:build"}


def tuned(names: list[str]) -> dict[str, Any]:
    config = {
        "flow": "tune",
        "name": "planted",
        "device": "cpu",
        "workload": WORKLOAD,
        "variants": [{"name": name, "env": {name: "1"}} for name in names],
        "tune": {"only": []},
    }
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="searches among changes that do nothing")
    count = parser.parse_args().runs
    ours = remembered("tune-space", partial(tuned, list(planted_step.LEFT)))
    whole = remembered("tune-whole-space", whole_space)
    behind = (100 - whole["gains"]["+".join(ours["chosen"])]) / (100 - whole["best"]) - 1
    share = ours["whole_s"] / whole["whole_s"]
    print(f"It chose {' + '.join(ours['chosen'])}, {behind:.1%} behind the best (target: at most 3%)")
    print(
        f"{ours['whole_s']:.0f} s with its confirmation ({ours['search_s']:.0f} s without), against "
        f"{whole['whole_s']:.0f} s for the whole space: {share:.2f} (target: at most a third)"
    )
    nulls = [f"NULL_{at}" for at in range(20)]
    claims = sum(bool(remembered(f"tune-null-{at}", partial(tuned, nulls))["chosen"]) for at in range(count))
    print(f"Gains claimed among 20 changes that do nothing: {claims} in {count} runs (target: 1 in 20)")
    return int("WRONG" in ours["chosen"] or behind > 0.03 or share > 1 / 3 or claims > count / 20)


if __name__ == "__main__":
    sys.exit(main())
