"""`tune` beside an earlier release's, from empty caches, on the demo, an image model and generation.

The earlier release only searches, since its confirmation would take most of the time. Its best candidate
keeps the gain that its search saw, which luck flatters. This takes about 25 minutes, and resumes.
"""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from trials import RESULTS, remembered

from fusebench import processes
from fusebench.files import write_json

BUDGET_S = 150
IMAGE_MODEL = {"name": "resnet-50", "workload": {"kind": "hub", "model": "microsoft/resnet-50"}}
JOBS = {"sana-video": "sana-video", "resnet-50": str(RESULTS / "resnet-50.yaml"), "generate": "generate"}


def tuned(python: str, job: str, confirm: bool) -> dict[str, Any]:
    settings = ["device=cpu", "measure.threads=1", f"tune.budget_s={BUDGET_S}", f"tune.confirm={confirm}"]
    command = [python, "-m", "fusebench", "tune", job, "--out", str(RESULTS / "runs")]
    command += [word for setting in settings for word in ("--set", setting)]
    with tempfile.TemporaryDirectory() as folder:
        env = {name: f"{folder}/{name}" for name in ("FUSEBENCH_HOME", "TORCHINDUCTOR_CACHE_DIR")}
        before, start = set(RESULTS.glob("runs/*")), time.monotonic()
        done = processes.run(command, timeout_s=20 * BUDGET_S, env=env, cwd=RESULTS)
        whole_s = time.monotonic() - start
    assert done.ok, done.output
    (run_dir,) = set(RESULTS.glob("runs/*")) - before
    result = json.loads((run_dir / "result.json").read_bytes())
    ended = [trial for trial in result["trials"] if trial["outcome"] not in ("unfinished", "not_applied")]
    leader = max(ended, key=lambda trial: trial["improvement_pct"] or 0)
    return {"candidates": len(ended), "leader": leader, "best": result.get("best"), "whole_s": whole_s}


def meets_targets(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    best, leader, more = ours["best"], theirs["leader"], ours["candidates"] / theirs["candidates"]
    print(f"{name}: {ours['candidates']} candidates against {theirs['candidates']}, {more:.1f}x (target: 3x)")
    print(f"  the whole run: {ours['whole_s']:.0f} s (target: at most {2 * BUDGET_S})")
    print(f"  its best in the search: {leader['improvement_pct']:+.1f}% with {leader['name']}")
    if not best:
        print("  ours: no recipe")
        return False
    interval = f"{best['ci_low_pct']:+.1f}% to {best['ci_high_pct']:+.1f}%"
    print(f"  ours, confirmed: {best['improvement_pct']:+.1f}% ({interval}) with {best['name']}")
    print(f"  its start: {best['startup_s']:.1f} s with empty caches, {best['restart_s']:.1f} s on a restart")
    return more >= 3 and ours["whole_s"] <= 2 * BUDGET_S and best["ci_high_pct"] >= leader["improvement_pct"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", required=True, help="a Python that has the earlier release installed")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    options, met = parser.parse_args(), []
    write_json(Path(JOBS["resnet-50"]), IMAGE_MODEL)
    for name in options.jobs:
        theirs = remembered(f"release-{name}-earlier", partial(tuned, options.release, JOBS[name], False))
        ours = remembered(f"release-{name}", partial(tuned, sys.executable, JOBS[name], True))
        met.append(meets_targets(name, ours, theirs))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
