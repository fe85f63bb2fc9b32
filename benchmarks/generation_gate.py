"""kind generate on real weights: its gate, its two latencies beside a plain loop's, and the cache turned off.

It needs the hub extra, and takes about eight minutes.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from fusebench import runs
from fusebench.benchmark.bench import open_bench, working_files
from fusebench.benchmark.checking import check_accuracy
from fusebench.benchmark.inspection import inspect
from fusebench.benchmark.sides import prepare
from fusebench.benchmark.trial import trial
from fusebench.config.benchmark import UNCHANGED
from fusebench.config.loading import config_from_data
from fusebench.worker.session import Session

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small")
PROMPT = "Write a short story about a lighthouse keeper who finds a message in a bottle."
NEW_TOKENS = 16
TURNS = 12


@torch.no_grad()
def zero_a_layer(model):
    """The middle block of the decoder adds nothing."""
    lists = (one for one in model.get_decoder().modules() if isinstance(one, torch.nn.ModuleList))
    blocks = max(lists, key=len)
    for parameter in blocks[len(blocks) // 2].parameters():
        parameter.zero_()


@contextmanager
def opened(model, variants):
    workload = {"kind": "generate", "model": model, "params": {"prompts": [PROMPT], "new_tokens": NEW_TOKENS}}
    settings = {"measure": {"threads": 1, "max_processes": 4}, "profile": {"enabled": False}}
    config = config_from_data({"name": "generation", "workload": workload, "variants": variants, **settings})
    with tempfile.TemporaryDirectory() as out:
        bench = open_bench(config, runs.start_run("benchmark", config.name, config, out))
        with working_files(bench):
            baseline = prepare(bench, UNCHANGED)
            sides = [prepare(bench, one, baseline) for one in config.variants]
            yield bench, inspect(bench, baseline), sides


def gate(model):
    zeroed = [f"{__file__}:zero_a_layer"]
    variants = [
        {"name": "bf16", "params": {"dtype": "bf16"}},
        {"name": "zeroed", "optimizations": zeroed},
        {"name": "zeroed in bf16", "params": {"dtype": "bf16"}, "optimizations": zeroed},
    ]
    found = []
    with opened(model, variants) as (bench, reference, sides):
        for side in sides:
            checked = check_accuracy(bench, reference, inspect(bench, side, reference))
            scores = (
                f"{one.function} {one.value:.3g} (limit {one.max or one.min:.3g})"
                for one in checked.detail.quality
            )
            print(f"{model} {side.name}: {checked.status}. {', '.join(scores)}", flush=True)
            found.append(checked.status)
    return found == ["passed", "failed", "failed"]


@torch.no_grad()
def plain_loop(model, ids):
    """The time to the first token, and per later token."""
    times, cache = [time.perf_counter()], None
    for _ in range(NEW_TOKENS):
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        times.append(time.perf_counter())
    return {"ttft_s": times[1] - times[0], "tpot_s": (times[-1] - times[1]) / (NEW_TOKENS - 1)}


def latencies(name):
    torch.set_num_threads(1)
    with opened(name, [{"name": "no-cache", "params": {"use_cache": False}}]) as (bench, reference, sides):
        folder = Path(reference.side.settings["model"])
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        ids = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")["input_ids"]
        with bench.pool.fresh(reference.side) as worker:
            theirs = [(worker.step(reference.side.name), plain_loop(model, ids))[1] for _ in range(1 + TURNS)]
            ours = worker.ask(Session.readings, reference.side.name, TURNS)
        uncached = trial(bench, reference, sides[0])
    met = []
    for metric in ("ttft_s", "tpot_s"):
        ratio = statistics.median(
            one[metric] / other[metric] for one, other in zip(ours, theirs[1:], strict=True)
        )
        found = uncached.metrics[metric]
        print(
            f"{name} {metric}: {1e3 * found.baseline:.1f} ms, {ratio:.3f} of a plain loop's. "
            f"Without the cache {found.improvement_pct:+.1f}% "
            f"({found.ci_low_pct:+.1f} to {found.ci_high_pct:+.1f})"
        )
        met += [0.9 <= ratio <= 1.1, (found.verdict == "slower") == (metric == "tpot_s")]
    return all(met) and uncached.accuracy == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, help="for the gate")
    met = [*map(gate, parser.parse_args().models), latencies(MODELS[0])]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
