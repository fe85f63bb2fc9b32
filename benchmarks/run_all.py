"""Run the benchmarks in turn. Use an idle machine. They resume."""

import argparse
import subprocess
import sys
from pathlib import Path

BENCHMARKS = (
    "rms_norm",
    "guards",
    "convert_dump",
    "history_query",
    "profiler_overhead",
    "compare_speed",
    "verdicts",
    "explanation",
    "generation_gate",
    "generation",
)
LONG = ("mistakes", "pictures", "traffic", "tune_search")
FEWER_RUNS = {"verdicts": ["--sets", "5"], "explanation": ["--runs", "5"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="a virtual environment with msprof-analyze")
    parser.add_argument(
        "--long", action="store_true", help="all, with 20 runs for each rate: about four hours"
    )
    asked = parser.parse_args()
    missed = []
    for name in BENCHMARKS + LONG * asked.long:
        print(f"\n== {name}", flush=True)
        options = ["--peer", asked.peer] if name == "compare_speed" else []
        options += [] if asked.long else FEWER_RUNS.get(name, [])
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *options]).returncode:
            missed.append(name)
    print(f"\nMissed a target: {', '.join(missed)}" if missed else "\nEvery target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
