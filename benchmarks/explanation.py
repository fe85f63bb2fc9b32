"""How often the explanation names an operator planted at about 5% of a real 30 ms step, and one in a control.

Half of the planted runs add an operator that the step does not have, and half add calls to the one that is
most of it. The controls are those of verdicts.py. It takes about 25 minutes, and resumes.
With --busy, another process keeps a core busy meanwhile.
"""

import argparse
import subprocess
import sys
import timeit
from contextlib import ExitStack

import torch
from timed_step import build
from trials import one_run, remembered

RUNS = 20


def calls_for_5_pct(planted: str) -> int:
    torch.set_num_threads(1)
    steps = build("cpu"), build("cpu", 1), build("cpu", 1, planted, 100)
    whole_s, block_s, with_100_s = (min(timeit.repeat(step, number=1, repeat=20)) for step in steps)
    return max(1, round(0.05 * whole_s / ((with_100_s - block_s) / 100)))


def is_named_rightly(at: int, busy: bool) -> bool:
    planted = ("sin", "addmm")[at % 2]
    calls = remembered(f"calls-of-{planted}", lambda: calls_for_5_pct(planted))
    found = one_run(f"{'busy-' * busy}planted-{at}", planted=planted, calls=calls)
    first, measured_us = found["operators"][0], found["explanation"]["measured_saving_us"]
    error = first["saving_us"] / measured_us - 1
    print(
        f"planted {planted:5}  gain {found['improvement_pct']:+.1f}% ({measured_us:+,.0f} us)  "
        f"first {first['op_type']}  off by {error:+.0%}  resolved {first['resolved']}",
        flush=True,
    )
    return bool(first["op_type"] == f"aten::{planted}" and first["resolved"] and abs(error) <= 0.2)


def names_any(at: int, busy: bool) -> bool:
    operators = one_run(f"{'busy-' * busy}control-{at}", repeats=20)["operators"]
    named = [operator["op_type"] for operator in operators if operator["resolved"]]
    print(f"control  names {', '.join(named) or 'nothing'}", flush=True)
    return bool(named)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=RUNS, help="planted runs, and as many controls")
    parser.add_argument("--busy", action="store_true")
    options = parser.parse_args()
    runs, busy = options.runs, options.busy
    with ExitStack() as stack:
        if busy:
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
            )
        right = sum(is_named_rightly(at, busy) for at in range(runs))
        false = sum(names_any(at, busy) for at in range(runs))
    print(f"Named first, within 20% of the measured change: {right} of {runs} (target: 18 of {RUNS})")
    print(f"Controls that name an operator: {false} of {runs} (target: at most 2 of {RUNS})")
    return 0 if right >= 18 / RUNS * runs and false <= 2 / RUNS * runs else 1


if __name__ == "__main__":
    sys.exit(main())
