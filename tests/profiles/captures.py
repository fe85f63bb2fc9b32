"""Small profiles for tests, laid out as the real ones."""

import csv
import json
from functools import cache

from fusebench.profiles.analysis import analyze
from fusebench.profiles.comparison import compare_analyses
from fusebench.profiles.sides import ProfileSide, read_side

EPOCH_US = 1_736_408_883_000_000
LEVEL1 = "torch_npu/text-level1-2rank/rank0_ascend_pt"
LEVEL2 = "torch_npu/text-level2-2rank/rank0_ascend_pt"
OUTPUT = "ASCEND_PROFILER_OUTPUT"


def kernel_rows(*steps, gap_us=1):
    """A step is a list of (type, duration) or (type, duration, more columns)."""
    rows, now = [], 0
    for number, kernels in enumerate(steps, 1):
        for op_type, duration, *more in kernels:
            cube = "MatMul" in op_type
            rows.append(
                {
                    "Step Id": number,
                    "Name": f"aclnn{op_type}_{op_type}",
                    "Type": op_type,
                    "Accelerator Core": "AI_CORE" if cube else "AI_VECTOR_CORE",
                    "Start Time(us)": f"{EPOCH_US + int(now)}.{round(now % 1 * 1000):03d}\t",
                    "Duration(us)": duration,
                    **(more[0] if more else {}),
                }
            )
            now += duration + gap_us
    return rows


def write_csv(path, rows, encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=encoding) as file:
        titles = list(dict.fromkeys(title for row in rows for title in row))
        writer = csv.DictWriter(file, titles, restval="N/A", **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def npu_capture(folder, *steps, rank=None, gap_us=1, **info):
    write_csv(folder / OUTPUT / "kernel_details.csv", kernel_rows(*steps, gap_us=gap_us))
    (folder / "profiler_info.json").write_text(json.dumps({"rank_id": rank, **info}))
    return folder


def event(name, ts, dur, cat="cpu_op", tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args}


def launch(kernel, ts, start, dur):
    """A CUDA launch at `ts`, and its kernel."""
    return [
        event("cudaLaunchKernel", ts, 1, "cuda_runtime", correlation=ts),
        event(kernel, start, dur, "kernel", tid=7, correlation=ts, device=0),
    ]


def kineto(path, events, **head):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"schemaVersion": 1, **head, "traceEvents": events, "traceName": "t"}, indent=1)
    )
    return path


def compared(baseline, variant, baseline_steps=()):
    sides = ProfileSide("baseline", baseline, steps=baseline_steps), ProfileSide("variant", variant)
    return compare_analyses(*(read_side(side, None) for side in sides))


@cache
def real_captures(corpus, cases):
    """The devices of all of them."""
    paths = [*corpus.glob("kineto/*"), *corpus.glob("torch_npu/*"), *corpus.glob("msprof/[do]*")]
    paths += [*corpus.glob("msprof/addcmul*/*"), *cases.glob("profiles/*/*")]
    return [device for path in paths if "npu-smi" not in str(path) for device in analyze(path).devices]


def ops_of(analysis):
    return {op.name: (op.count, op.total_us) for op in analysis.devices[0].ops}
