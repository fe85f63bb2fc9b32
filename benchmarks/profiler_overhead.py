"""How much more fusebench.Profiler slows the profiled code, in operator mode, than bare torch.profiler does.

No profiler, bare and ours take turns in random order. Target: ours is at most 5% slower than bare.
"""

import contextlib
import gc
import os
import random
import statistics
import sys
import time

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch

import fusebench

TARGET = 1.05
ROUNDS = 30


def workloads():
    layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True, dropout=0.0)
    tokens, small = torch.randn(4, 128, 256), torch.randn(8, 8)

    def transformer():
        for _ in range(8):
            layer(tokens)

    def tiny_operators():
        for _ in range(10_000):
            (small + small).relu()

    return {"transformer layer": transformer, "tiny operators": tiny_operators}


def bare():
    activities = [torch.profiler.ProfilerActivity.CPU]
    activities += [torch.profiler.ProfilerActivity.CUDA] * torch.cuda.is_available()
    return torch.profiler.profile(activities=activities)


WAYS = {"none": contextlib.nullcontext, "bare": bare, "ours": lambda: fusebench.Profiler(mode="operator")}


def timed(way, work):
    """Seconds in the profiled code, and in the whole `with` statement."""
    gc.collect()
    before = time.perf_counter()
    with WAYS[way]() as profiler:
        start = time.perf_counter()
        work()
        inside = time.perf_counter() - start
    return inside, time.perf_counter() - before, profiler


def ratio(times, way, over, part):
    return statistics.median(
        one[part] / other[part] for one, other in zip(times[way], times[over], strict=True)
    )


def main():
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    order, missed = random.Random(0), False
    print(f"torch {torch.__version__}, one thread, medians of {ROUNDS} paired rounds")
    print(f"{'Workload':<20}{'plain ms':>10}{'bare/plain':>12}{'ours/bare':>11}{'with start and stop':>21}")
    for name, work in workloads().items():
        warmed = {way: timed(way, work)[2] for way in WAYS}
        # A profiler that recorded nothing would win for the wrong reason.
        assert "aten::" in warmed["ours"]._repr_html_()
        del warmed
        gc.freeze()
        times = {way: [] for way in WAYS}
        for _ in range(ROUNDS):
            for way in order.sample(list(WAYS), len(WAYS)):
                times[way].append(timed(way, work)[:2])
        plain_ms = 1000 * statistics.median(inside for inside, _ in times["none"])
        inside, whole = ratio(times, "ours", "bare", 0), ratio(times, "ours", "bare", 1)
        slowed = ratio(times, "bare", "none", 0)
        print(f"{name:<20}{plain_ms:>10.1f}{slowed:>12.3f}{inside:>11.3f}{whole:>21.3f}")
        missed |= inside > TARGET
    print(f"Target: ours/bare at most {TARGET}: {'MISSED' if missed else 'met'}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
