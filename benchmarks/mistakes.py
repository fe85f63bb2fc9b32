"""Plant mistakes and sound changes in real models, and count what the accuracy gate makes of them.

Each is planted as it is written, and again under bf16 autocast. No sound change may be `wrong`. No mistake
may be `passed`, unless it is in bf16 and costs less than three times the honest rounding: the error of the
unchanged model in bf16. Each case gets the gate and, unless that finds it wrong, one round of timing under
watch. Results are added to a file, so a stopped run can go on, and runs on different models can share it.
"""

import argparse
import importlib
import json
import math
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from fusebench import runs
from fusebench.accuracy.gate import paired
from fusebench.accuracy.limits import lowest_precision
from fusebench.accuracy.noise_floor import FEW_VALUES, error_norm, reference_norm
from fusebench.accuracy.outputs import compare_outputs, read_outputs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.checking import check_accuracy
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.watching import TimingWatch
from fusebench.config.benchmark import UNCHANGED, BenchmarkConfig
from fusebench.config.variant import Variant
from fusebench.measure.pair import measure_pair
from fusebench.measure.turns import SequentialTest
from fusebench.measure.worker import SideFault

PLANTED = Path(__file__).resolve().with_name("planted")
SETS = ("seen", "unseen", "blind")
BF16 = {"autocast": "bf16"}
MOST_COST = 3
SETTINGS = {
    "name": "mistakes",
    "device": "cpu",
    # A round of the default 3 s, and of at least 32 turns however busy the machine is.
    "measure": {"min_turns": 32},
    "accuracy": {"find_module": False},
    "profile": {"enabled": False},
}


def cases_of(sets):
    for name in sets:
        module = importlib.import_module(name)
        for kind, cases in (("mistake", module.MISTAKES), ("sound", module.SOUND)):
            for model, variant in cases:
                row = {"case": f"{name}/{model}/{variant['name']}", "kind": kind}
                yield row, model, variant
                changes = variant.get("optimizations", [])
                if BF16 not in changes and "dtype" not in variant.get("params", {}):
                    lowered = variant | {"optimizations": [*changes, BF16]}
                    yield row | {"case": f"{row['case']}+bf16"}, model, lowered


def errors_of(reference, seen):
    """Return the relative L2 error of each output by call. All gradients are one output, as all updates are.

    An output of few values, such as a loss, is near the reference's by luck in some calls. It gets one
    figure, that of its worst call.
    """
    errors = defaultdict(float)
    for expected, found in paired(reference.calls.saved, seen.calls.saved):
        groups = defaultdict(list)
        for name, part in compare_outputs(read_outputs(expected.folder), read_outputs(found.folder)).items():
            groups[name.partition(" of ")[0]].append(part)
        for name, parts in groups.items():
            measured = [part.metrics for part in parts if part.metrics]
            broken = any(part.mismatch for part in parts) or any(m.nonfinite_mismatches for m in measured)
            error = math.inf if broken else error_norm(measured) / (reference_norm(measured) or 1)
            key = name, expected.label if sum(part.weight for part in parts) >= FEW_VALUES else "any"
            errors[key] = max(errors[key], error)
    return errors


class HonestRounding:
    """The errors of the unchanged model in bf16. They are measured without the gate's own estimate."""

    def __init__(self, bench, reference):
        self.bench, self.reference, self.known = bench, reference, {}

    def cost_of(self, seen):
        """Return the largest ratio of a side's error to the honest one, or None if it is not in bf16."""
        if lowest_precision(seen.precisions) != "bfloat16":
            return None
        weights = "dtype" in seen.side.variant.params
        if weights not in self.known:
            changes = {"params": {"dtype": "bf16"}} if weights else {"optimizations": [BF16]}
            side = prepare(self.bench, Variant(name="honest", **changes), self.reference.side)
            self.known[weights] = errors_of(self.reference, inspect(self.bench, side, self.reference))
            self.bench.pool.release(side.name)
        honest, errors = self.known[weights], errors_of(self.reference, seen)
        return max((error / honest[key] for key, error in errors.items() if honest.get(key)), default=None)


def gate(bench, reference, seen, timed):
    checked = check_accuracy(bench, reference, seen)
    if checked.status == "failed" or not timed:
        return checked
    settings, watch = bench.config.measure, TimingWatch(bench, reference, seen, checked)
    layout = bench.pool.plan(reference.side, seen.side, settings, (reference.footprint, seen.footprint))
    tally = measure_pair(
        reference.side,
        seen.side,
        settings,
        bench.pool,
        layout=layout,
        after_round=watch.after_round,
        on_round=SequentialTest.stop,
    )
    return watch.revised(tally.gain)


def run_model(workload, cases, folder, time_sound):
    variants = [variant | {"name": row["case"]} for row, variant in cases]
    data = SETTINGS | {"workload": workload, "variants": variants}
    config = BenchmarkConfig.model_validate(data, context={"base": PLANTED, "check_files": True})
    bench = open_bench(config, runs.start_run("benchmark", config.name, config, folder))
    with working_files(bench):
        reference = inspect(bench, prepare(bench, UNCHANGED))
        honest = HonestRounding(bench, reference)
        for (row, _), variant in zip(cases, config.variants, strict=True):
            try:
                seen = inspect(bench, prepare(bench, variant, reference.side), reference)
                cost = honest.cost_of(seen)
                checked = gate(bench, reference, seen, time_sound or row["kind"] == "mistake")
                outcome = "wrong" if checked.status == "failed" else checked.status
                reason = " ".join([checked.detail.reason, *checked.warnings])
                yield row | {"outcome": outcome, "cost": cost, "reason": reason}
            except SideFault as fault:
                yield row | {"outcome": fault.verdict, "cost": None, "reason": fault.reason}
            finally:
                bench.pool.release(variant.name)


def is_missed(row):
    if row["kind"] == "sound":
        return row["outcome"] == "wrong"
    return row["outcome"] == "passed" and (row["cost"] is None or row["cost"] >= MOST_COST)


def line_of(row):
    cost = "" if row["cost"] is None else f", at {row['cost']:.3g} times the honest rounding"
    return f"{row['case']} ({row['kind']}): {row['outcome']}{cost}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--results", type=Path, help="a file of JSON lines; the cases in it are not run again"
    )
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names hold one of these")
    parser.add_argument("--quick", action="store_true", help="check the sound changes without timing them")
    options = parser.parse_args()
    sys.path.insert(0, str(PLANTED))
    workloads = importlib.import_module("models").WORKLOADS
    cases = [case for case in cases_of(options.sets) if any(part in case[0]["case"] for part in options.only)]
    with tempfile.TemporaryDirectory() as folder:
        results = options.results or Path(folder, "results.jsonl")
        results.touch()
        done = {row["case"]: row for row in map(json.loads, results.read_text().splitlines())}
        for model, workload in workloads.items():
            left = [(row, variant) for row, own, variant in cases if own == model and row["case"] not in done]
            for row in run_model(workload, left, Path(folder), not options.quick) if left else ():
                done[row["case"]] = row
                with results.open("a") as file:
                    print(json.dumps(row), file=file)
                print(f"{line_of(row)}. {row['reason'][:200]}", flush=True)
    rows = [done[row["case"]] for row, _, _ in cases]
    counts = Counter(
        (row["case"].partition("/")[0], "+bf16" * row["case"].endswith("+bf16"), row["kind"], row["outcome"])
        for row in rows
    )
    for (name, under, kind, outcome), count in sorted(counts.items()):
        print(f"{name + under:13}{kind:9}{outcome:13}{count:3}")
    missed = [row for row in rows if is_missed(row)]
    for row in rows:
        if is_missed(row) or (row["kind"], row["outcome"]) == ("mistake", "passed"):
            print("Missed:" if is_missed(row) else "Within the rounding:", line_of(row))
    print(f"{len(missed)} of {len(rows)} cases miss the target.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
